"""The cascade wrapper gives plain attention over the keys of all of a request's levels."""

import pytest
import torch
import torch.nn.functional as F

from flashinfer_lite import MultiLevelCascadeAttentionWrapper, _native, reference
from tests.attention import draws
from tests.attention.batches import Batch, Capacity, offsets
from tests.attention.problems import DEFAULT, NOT_FOR_THE_TRUTH, Variant
from tests.every_operator.test_every_argument import check_wrapper_method
from tests.support.checking import BF16, E4M3, F16, F64, assert_same_bits, bits, poisoned, roundoff
from tests.support.running import capture, no_waits
from tests.support.sweeping import sweep
from tests.support.wrappers import RUN_OPTIONS, check, workspace

# Each level's groups, as (rows, keys).
DECODES = [[(20, 300)], [(1, 1 + 7 * b) for b in range(20)]]
TREE = [[(45, 100)], [(5, 37), (40, 64)], [(1, 20), (4, 9), (0, 3), (1, 0), (39, 50)]]
SHAPES = {
    "a prefix that ends inside a page": DECODES,
    "a prefix of 0": [[(3, 0)], [(1, 40), (2, 17)]],
    "suffixes of 0": [[(3, 50)], [(1, 0), (1, 0), (1, 0)]],
    "rows with no keys": [[(1, 0), (2, 32)], [(1, 0), (2, 5)]],
    "no keys at all": [[(2, 0)], [(1, 0), (1, 0)]],
    "a level with no groups": [[], [(1, 40), (2, 17)]],
    "one level": [[(1, 40), (2, 17)]],
    "three levels": TREE,
}
FP8_KV = Variant(F16, E4M3)


class Cascade(Batch):
    """Stores the groups of all levels as one batch, in which only the last level's have queries."""

    default_plans = [{}]

    def __init__(self, target, levels, *arguments, **options):
        shared = [(0, keys) for groups in levels[:-1] for _, keys in groups]
        super().__init__(target, shared + levels[-1], *arguments, kv="list", **options)
        self.levels, self.first_groups = levels, offsets(map(len, levels))
        self.page_size = self.k.shape[self.layout.index("N") - 3]

    def lists(self, device=None):
        """The first four arguments of a plan."""
        starts, levels = self.metadata["kv_indptr"].tolist(), []
        for first, groups in zip(self.first_groups, self.levels, strict=False):
            own = starts[first : first + len(groups) + 1]
            tensors = (
                torch.tensor(offsets(rows for rows, _ in groups)),
                torch.tensor(own) - own[0],
                self.metadata["page_indices"][own[0] : own[-1]],
                self.metadata["last_page_len"][first : first + len(groups)],
            )
            levels.append([x.to(device or self.device, self.index, copy=True) for x in tensors])
        return [[*tensors] for tensors in zip(*levels, strict=True)]

    def wrapper(self, graph=False):
        buffers = [[torch.zeros_like(x) for x in tensors] for tensors in self.lists()]
        buffers[2] = [F.pad(x, (0, 40)) for x in buffers[2]]
        return MultiLevelCascadeAttentionWrapper(
            len(self.levels), workspace(self.device), self.layout, graph, *buffers
        )

    def plan(self, wrapper, lists=None, **changes):
        options = {name: x for name, x in self.options.items() if name not in RUN_OPTIONS}
        options["o_data_type"] = options.pop("o_dtype", None)
        options |= {"q_data_type": self.q.dtype, "kv_data_type": self.k.dtype}
        sizes = self.heads, self.kv_heads, self.q.shape[-1], self.page_size
        wrapper.plan(*lists or self.lists(), *sizes, **options | changes)
        return wrapper

    def run(self, wrapper=None, **changes):
        options = {name: x for name, x in self.options.items() if name in RUN_OPTIONS}
        cache = self.k if self.v is None else (self.k, self.v)
        wrapper = wrapper or self.plan(self.wrapper())
        return wrapper.run(self.q, cache, **options | {"return_lse": True} | changes)

    def reference(self, dtype, change_values=lambda v: v):
        options = {name: x for name, x in self.options.items() if name not in NOT_FOR_THE_TRUTH}
        stored, results, row = self.sequences(), [], 0
        for request, (rows, _) in enumerate(self.levels[-1]):
            groups = []
            for first, level in zip(self.first_groups, self.levels[:-1], strict=False):
                edges = offsets(rows for rows, _ in level)
                groups += [first + g for g in range(len(level)) if edges[g] <= row < edges[g + 1]]
            groups.append(self.first_groups[-2] + request)
            k, v = (torch.cat([stored[g][part].float() for g in groups]) for part in (1, 2))
            q, row = self.q[row : row + rows], row + rows
            results.append(reference.attention(q, k, change_values(v), dtype=dtype, **options))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def expectation(self):
        """Each level's output is rounded before the merge, which plain attention has no part for.

        Weighted as in the merge, those outputs are at most the attention over the magnitudes of V.
        """
        truth, (out_bound, lse_bound) = super().expectation()
        levels = self.reference(F64, torch.abs)[0].abs()
        return truth, (out_bound + roundoff(self.out_dtype) * levels, lse_bound)


@pytest.mark.parametrize("shape", SHAPES)
def test_levels_of_any_length(device, shape):
    for window in -1, 45:
        p = Cascade(device, SHAPES[shape], causal=True, window_left=window)
        p.check()
        p.using(sinks=p.tensor(3 * torch.randn(p.heads))).check()
        p.using(batch_invariant=True).check()


@pytest.mark.parametrize("window", [-1, 0, 70, 2**31 - 1])
def test_sinks_and_fp8_scales_under_a_window_across_levels(device, window):
    p = Cascade(device, TREE, variant=FP8_KV, causal=True, window_left=window)
    scales = {"q_scale": 0.5, "k_scale": p.tensor([0.5, 1.5]), "v_scale": p.tensor(0.25)}
    p.using(**scales, sinks=p.tensor(3 + torch.randn(p.heads))).check()


@pytest.mark.parametrize("window", [-1, 45, 200])
def test_an_invariant_request_has_the_same_bits_beside_others(device, window):
    """Alone, its first level is empty and the widest window exceeds all the pages in the plan."""
    levels = [[(2, 0), (40, 300)], [(3, 100), (39, 64)], [(2, 20), (1, 700), (39, 50)]]
    p = Cascade(device, levels, causal=True, window_left=window, batch_invariant=True)
    together = p.check()
    _, indptr, pages, last = ([*tensors] for tensors in p.lists())
    pages = [x[: edges[1]] for x, edges in zip(pages, indptr, strict=True)]
    rows = [p.tensor([0, 2], p.index)] * 3
    p.q = p.q[:2]
    alone = p.run(
        p.plan(p.wrapper(), [rows, [x[:2] for x in indptr], pages, [x[:1] for x in last]])
    )
    assert_same_bits(window, alone, [x[:2] for x in together])


def test_a_run_replaces_the_window_of_its_plan():
    p = Cascade("cpu", TREE, window_left=3)
    wrapper = p.plan(p.wrapper())
    for window in -1, 80:
        check(p.using(window_left=window), p.run(wrapper, window_left=window))


def test_nothing_before_every_window_is_read(device):
    p = Cascade(device, [[(2, 100)], [(1, 10), (1, 30)]], window_left=29)
    lists = p.lists()
    lists[2][0][:5] = -1
    check(p, p.run(p.plan(p.wrapper(), lists)))


def random_levels(draw, causal):
    requests = draws.requests(draw, many_rows=draw.flip())
    # The keys of a causal request's own tokens are in its last level.
    levels = [[(m, max(n, m - 1) if causal else n) for m, n in [*requests, (1, 5)]]]
    for _ in range(draw.randint(1, 3)):
        rows = [levels[0][0][0]]
        for m, _ in levels[0][1:]:
            rows += [m if draw.random() < 0.3 else rows.pop() + m]
        levels.insert(0, [(m, draw.length() * (draw.random() < 0.8)) for m in rows])
    return levels


@pytest.mark.parametrize(
    "variant, soft_cap", [(DEFAULT, None), (DEFAULT, 5.0), (FP8_KV, None)], ids=str
)
@sweep
def test_sweep(draw, device, variant, soft_cap):
    causal = draw.flip()
    p = Cascade(
        *(device, random_levels(draw, causal), draws.heads(draw), variant),
        page_size=draws.page_size(draw),
        layout=draw.choice(draws.LAYOUTS),
        stacked=draw.flip(),
        index=draw.index_type(),
        causal=causal,
        logits_soft_cap=soft_cap,
    )
    p.q = draw.scattered(p.q)
    if p.v is None:
        p.k = draw.scattered(p.k)
    per_head = {"q_scale": p.heads, "k_scale": p.kv_heads, "v_scale": p.kv_heads}
    scales = {name: draws.scale(draw, p, count) for name, count in per_head.items()}
    p.using(**draw.some_of(**scales, sinks=draws.sinks(draw, p), o_dtype=BF16))
    p.using(batch_invariant=draw.random() < 0.2)
    p.using(**draws.logit_options(draw, p, {}, False))
    lists = [[*map(draw.strided, tensors)] for tensors in p.lists(draw.one_of("cpu", device))]
    check(p, p.run(p.plan(p.wrapper(graph=draw.flip()), lists)))


@pytest.mark.parametrize("window", [-1, 40])
def test_one_graph_serves_steps_with_and_without_a_prefix(device, window):
    own = [(1, 30), (1, 0), (1, 77)]
    steps = [[[(3, 0)], own], [[(3, 333)], own[::-1]], [[(2, 16)], own], [[(3, 0)], own]]
    form = {"capacity": Capacity(3, 0, 800), "window_left": window}
    first, *later = (Cascade(device, levels, **form) for levels in steps)
    wrapper = first.plan(first.wrapper(graph=True))
    results = first.run(wrapper)
    if device == "cuda":
        graph, results = capture(lambda: first.run(wrapper))
    for p in later:
        p.plan(wrapper, p.lists("cpu"))
        for name, x in p.inputs.items():
            bits(first.inputs[name]).copy_(bits(x))
        if device == "cuda":
            graph.replay()
        check(p, results if device == "cuda" else first.run(wrapper))
    if device == "cuda":
        with pytest.raises(ValueError, match="window_left is 7"):
            first.plan(wrapper, window_left=7)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [-1, 70])
def test_neither_plan_nor_run_waits(device, window):
    p = Cascade(device, TREE, window_left=window)
    cases = [(p.wrapper(g), p.lists(where)) for g in (False, True) for where in ("cpu", device)]
    with no_waits():
        results = [p.run(p.plan(*case)) for case in cases]
    for result in results:
        check(p, result)


def test_a_plan_that_the_last_level_refuses_changes_no_level():
    p = Cascade("cpu", TREE)
    wrapper = p.plan(p.wrapper(graph=True))
    expected, lists = p.run(wrapper), p.lists()
    lists[3][0] -= 1
    for level in wrapper._levels:
        level._on_capture(p.q)
    with pytest.raises(ValueError, match="causal is True; expected False"):
        p.plan(wrapper, lists, causal=True)
    lists[3][-1][0] = 17
    with pytest.raises(ValueError, match=r"last_page_len\[0\] is 17"):
        p.plan(wrapper, lists)
    assert_same_bits("after the errors", p.run(wrapper), expected)


@pytest.mark.parametrize(
    "levels, graph, options, hints",
    [
        (DECODES, True, {}, [1]),
        (DECODES, True, {"batch_invariant": True}, [20, 1]),
        (TREE, False, {}, [45, 39]),
        (TREE, True, {}, [45, None]),
        (TREE, True, {"max_token_per_sequence": 39}, [45, 39]),
        ([[(3, 9)], [(3, 5), (0, 0), (0, 0)]], False, {}, [3]),
    ],
)
def test_each_call_is_told_its_longest_group(levels, graph, options, hints, monkeypatch):
    """The last two levels are one call."""
    p, given = Cascade("cpu", levels), []
    wrapper = p.plan(p.wrapper(graph), **options)
    for level in wrapper._levels:
        level._call = type(level)._run
    monkeypatch.setattr(_native, "batch_attention", lambda *_, **o: given.append(o["max_q_len"]))
    p.run(wrapper)
    assert given == hints


@pytest.mark.parametrize("mode", ["ROPE_LLAMA", "ALIBI"])
def test_positions_are_refused_across_levels(mode):
    with pytest.raises(ValueError, match=f"pos_encoding_mode is '{mode}'; expected 'NONE'"):
        Cascade("cpu", TREE, pos_encoding_mode=mode).run()
    Cascade("cpu", SHAPES["one level"], pos_encoding_mode=mode).check()


def test_what_a_window_cannot_serve_is_refused():
    with pytest.raises(RuntimeError, match="divides a request"):
        Cascade("cpu", [[(1, 20), (1, 20)], [(2, 5)]], window_left=9).run()
    p = Cascade("cpu", TREE, window_left=70)
    lists = p.lists()
    lists[2][1][-1] = len(p.k)
    with pytest.raises(ValueError, match="page_indices holds page -1"):
        p.run(p.plan(p.wrapper(), lists))
    p.v = p.v.transpose(1, 2).contiguous().transpose(1, 2)
    with pytest.raises(ValueError, match="proportional strides"):
        p.run()


def test_lists_that_do_not_fit_are_refused():
    p = Cascade("cpu", TREE)
    with pytest.raises(RuntimeError, match="no plan"):
        p.run(p.wrapper())
    with pytest.raises(ValueError, match="qo_indptr_arr has 2 tensors; expected 3"):
        p.plan(p.wrapper(), [tensors[1:] for tensors in p.lists()])
    lists = p.lists()
    with pytest.raises(ValueError, match=r"a level has q_indptr \[6\], kv_indptr \[2\]"):
        p.plan(p.wrapper(), [lists[0][::-1], *lists[1:]])


@pytest.mark.parametrize("window", [-1, 9])
@pytest.mark.parametrize("method", ["__init__", "plan", "run"])
def test_each_argument(method, window):
    p, make = Cascade("cpu", SHAPES["rows with no keys"]), MultiLevelCascadeAttentionWrapper
    out = poisoned(p.q.shape, F16, "cpu")

    def use():
        p.run(p.plan(p.wrapper(graph=True), window_left=window), out=out)

    check_wrapper_method(make, method, use, out)


@pytest.mark.parametrize("window", [-1, 70])
def test_dynamo_traces_a_run(window):
    p = Cascade("cpu", TREE, stacked=True, window_left=window)
    wrapper = p.plan(p.wrapper())
    torch.compiler.reset()
    traced = torch.compile(lambda: p.run(wrapper), backend="aot_eager", fullgraph=window < 0)
    assert_same_bits(window, traced(), p.run(wrapper))
