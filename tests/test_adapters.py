"""FlashInfer's batch functions and wrappers: their results, plans, graphs and refusals."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from batches import DECODES, MIXED, Batch, Capacity, Mla
from checking import (
    BF16,
    E4M3,
    F16,
    F32,
    POISON,
    assert_no_faults,
    assert_same_bits,
    bits,
    poisoned,
)
from problems import ALIBI, ROPE, Variant, pack_bits
from sweeping import sweep
from test_every_call import capture, no_waits

from flashinfer_lite import decode, mla, prefill

LN2 = math.log(2)
PAGE_LIST = ["kv_indptr", "page_indices", "last_page_len"]
# For each kind of wrapper: its class, and the metadata of its plans in order.
WRAPPERS = {
    "decode": (decode.BatchDecodeWithPagedKVCacheWrapper, PAGE_LIST),
    "paged": (prefill.BatchPrefillWithPagedKVCacheWrapper, ["q_indptr", *PAGE_LIST]),
    "ragged": (prefill.BatchPrefillWithRaggedKVCacheWrapper, ["q_indptr", "kv_indptr"]),
    "mla": (mla.BatchMLAPagedAttentionWrapper, ["q_indptr", *PAGE_LIST[:2], "kv_lens"]),
}
RUN_OPTIONS = {"q_scale", "k_scale", "v_scale", "sinks"}
STEPS = [MIXED[:6], DECODES, [(3, 70), (0, 0), (5, 5), (1, 900), (2, 0), (33, 40)]]

every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)
prefill_wrappers = pytest.mark.parametrize("kind", ["paged", "ragged"])


def workspace(device):
    return torch.empty(0, dtype=torch.uint8, device=device)


def problem_for(kind, device, requests=MIXED, **form):
    if kind == "mla":
        return Mla(device, requests, **{"kv": "list lens", "causal": True} | form)
    if kind == "decode":
        return Batch(device, [(1, n) for _, n in requests], q="uniform", kv="list", **form)
    return Batch(device, requests, **{"kv": "list" if kind == "paged" else "ragged"} | form)


def steps_for(kind, device, **form):
    capacity = Capacity(6 if kind == "decode" else 170, 0, 6400)
    return [problem_for(kind, device, step, capacity=capacity, **form) for step in STEPS]


class Wrapped:
    """One wrapper of any kind, with the same methods for all, which take a problem."""

    def __init__(self, kind, problem, graph=False):
        self.kind, (make, self.names) = kind, WRAPPERS[kind]
        options = {} if kind == "mla" else {"kv_layout": problem.layout}
        self.buffers = {name: torch.zeros_like(problem.metadata[name]) for name in self.names}
        if graph:
            if "page_indices" in self.buffers:
                self.buffers["page_indices"] = F.pad(self.buffers["page_indices"], (0, 9))
            buffers = [*self.buffers.values()]
            if kind in ("paged", "ragged"):
                buffers += [torch.zeros(7000, dtype=torch.uint8, device=problem.device)]
                buffers += [torch.zeros_like(buffers[0])]
            names = [*inspect.signature(make).parameters]
            first = names.index("use_cuda_graph") + 1 + (kind == "decode")
            options |= dict(zip(names[first:], buffers, strict=False), use_cuda_graph=True)
        self.wrapper = make(workspace(problem.device), **options)

    def plan(self, p, metadata=None, **options):
        tensors = [(metadata or p.metadata)[name] for name in self.names]
        given = {name: x for name, x in p.options.items() if name not in RUN_OPTIONS}
        given |= {"q_data_type": p.q.dtype, "kv_data_type": p.k.dtype}
        page_size = [] if self.kind == "ragged" else [p.k.shape[p.layout.index("N") - 3]]
        sizes = [p.heads, 512, 64] if self.kind == "mla" else [p.heads, p.kv_heads, p.q.shape[-1]]
        self.wrapper.plan(*tensors, *sizes, *page_size, **given | options)
        return self

    def run(self, p, **options):
        inputs = [*p.inputs.values()]
        if self.kind in ("decode", "paged"):
            inputs = [p.q, p.k if p.v is None else (p.k, p.v)]
        given = {name: x for name, x in p.options.items() if name in RUN_OPTIONS}
        return self.wrapper.run(*inputs, **given | {"return_lse": True} | options)

    def check(self, p, **options):
        __tracebackhide__ = True
        check(p, self.run(p, **options))


def check(problem, results):
    __tracebackhide__ = True
    assert_no_faults(problem, *problem.faults(results, *problem.expectation()))


def on_host(problem, pinned=False):
    copies = {name: x.to("cpu", copy=True) for name, x in tensors_of(problem.metadata).items()}
    return {name: x.pin_memory() if pinned else x for name, x in copies.items()}


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def mask_of(problem, packed=False):
    """The problem's masks as an argument of a plan."""
    if packed:
        return {"packed_custom_mask": torch.cat([*map(pack_bits, problem.masks)])}
    return {"custom_mask": torch.cat([mask.flatten() for mask in problem.masks])}


@every_wrapper
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
@pytest.mark.parametrize("host", [False, True], ids=["device metadata", "host metadata"])
def test_each_plan_replaces_the_last(device, kind, graph, host):
    problems = steps_for(kind, device)
    problems[0].using(sm_scale=0.05, **{} if kind == "mla" else {"window_left": 30})
    wrapped = Wrapped(kind, problems[0], graph)
    for problem in problems:
        wrapped.plan(problem, on_host(problem) if host else None).check(problem)


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged"])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "HND", "index": torch.int64, "sm_scale": 0.05, "window_left": 40},
        ALIBI | {"logits_soft_cap": 2.0},
        ROPE | {"rope_scale": 4.0, "rope_theta": 5e5},
        {"variant": Variant(F16, E4M3), "q_scale": 2.0, "k_scale": 0.25, "v_scale": 0.5},
    ],
    ids=["layout", "alibi", "rope", "fp8"],
)
def test_options_of_plans_and_runs(device, kind, options):
    problem = problem_for(kind, device, **options, **{} if kind == "decode" else {"causal": True})
    if kind != "ragged":
        problem.using(sinks=problem.tensor(range(8)))
    Wrapped(kind, problem).plan(problem).check(problem)


@every_wrapper
def test_outputs_that_are_given(device, kind):
    problem = problem_for(kind, device)
    wrapped = Wrapped(kind, problem).plan(problem)
    expected = wrapped.run(problem)
    out, lse = (poisoned(x.shape, x.dtype, device) for x in expected)
    assert wrapped.run(problem, out=out, lse=lse, return_lse=False) is out
    assert_same_bits(kind, (out, lse), expected)


@prefill_wrappers
def test_head_dims_and_types_of_a_plan(device, kind):
    problem = problem_for(kind, device, variant=Variant(BF16, BF16, 192))
    types = {"q_data_type": "bfloat16", "kv_data_type": None, "o_data_type": "float16"}
    wrapped = Wrapped(kind, problem).plan(problem, head_dim_vo=128, **types)
    results = wrapped.run(problem)
    assert results[0].dtype == F16
    check(problem.using(o_dtype=F16), results)


@pytest.mark.parametrize("kind", ["decode", "paged"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [False, True])
def test_forms_of_a_cache(device, kind, layout, stacked):
    problem = problem_for(kind, device, page_size=1, layout=layout, stacked=stacked)
    wrapped = Wrapped(kind, problem).plan(problem)
    expected = wrapped.run(problem)
    check(problem, expected)
    axis = layout.index("N") - 3
    cache = (
        problem.k.squeeze(axis) if stacked else [x.squeeze(axis) for x in (problem.k, problem.v)]
    )
    assert_same_bits("no axis of keys", wrapped.wrapper.run_return_lse(problem.q, cache), expected)


@pytest.mark.parametrize("causal", [None, False])
def test_several_tokens_in_decode(device, causal):
    problem = Batch(device, [(3, 100), (3, 2), (3, 47)], q="uniform", kv="list")
    wrapped = Wrapped("decode", problem).plan(problem, q_len_per_req=3, is_causal=causal)
    results = wrapped.run(problem, q_len_per_req=3, window_left=20)
    check(problem.using(causal=causal is None, window_left=20), results)


@pytest.mark.parametrize("kind", ["decode", "paged"])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
def test_seq_lens_and_block_tables_replace_the_page_list(device, kind, graph):
    problem = problem_for(kind, device)
    wrapped, given = Wrapped(kind, problem, graph), problem.metadata
    seq_lens = torch.tensor(problem.keys, dtype=torch.int32).view(torch.uint32)
    no_lengths = given | {"last_page_len": torch.ones_like(given["last_page_len"])}
    wrapped.plan(problem, no_lengths, seq_lens=seq_lens).check(problem)

    pages = given["page_indices"].tensor_split(given["kv_indptr"].tolist())[1:-1]
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
    no_pages = given | {"page_indices": torch.zeros_like(given["page_indices"])}
    wrapped.plan(problem, no_pages, block_tables=table).check(problem)
    if graph:
        with pytest.raises(ValueError, match="block_tables .* the same tensor"):
            wrapped.plan(problem, block_tables=table.clone())
    wrapped.plan(problem).check(problem)


def test_lengths_and_the_output_scale_of_ragged_keys(device):
    problem = problem_for("ragged", device, kv="ragged lens")
    hints = {"qo_indptr_cpu": problem.metadata["q_indptr"].cpu(), "max_sequence_kv": 700}
    wrapped = Wrapped("ragged", problem)
    wrapped.plan(problem, seq_lens=problem.metadata["kv_lens"], **hints)
    for o_scale in 4.0, problem.tensor(4.0):
        wrapped.check(problem.using(o_scale=0.25), o_scale=o_scale)


@prefill_wrappers
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
def test_planning_with_a_mask_then_without(device, kind, graph):
    problems = steps_for(kind, device, causal=True)
    wrapped = Wrapped(kind, problems[0], graph)
    for problem in problems:
        for packed in False, True:
            mask = mask_of(problem.masked("flat"), packed)
            wrapped.plan(problem, **mask)
            if not packed:
                mask["custom_mask"].fill_(False)
            wrapped.check(problem)
        problem.masks = None
        wrapped.plan(problem).check(problem)


@sweep
def test_masks_of_any_sizes_are_packed_for_a_graph(draw, device):
    requests = [(draw.randint(0, 9), draw.randint(0, 20)) for _ in range(draw.randint(1, 6))]
    problem = problem_for("ragged", device, requests).masked("flat")
    Wrapped("ragged", problem, graph=True).plan(problem, **mask_of(problem)).check(problem)


@prefill_wrappers
def test_other_forms_of_the_lse(device, kind):
    problem = problem_for(kind, device)
    wrapped = Wrapped(kind, problem).plan(problem)
    out, lse = wrapped.run(problem)
    forms = {("ln", "NH"): lse * LN2, ("log2", "HN"): lse.T, ("ln", "HN"): lse.T * LN2}
    for (base, layout), expected in forms.items():
        form, given = (
            {"lse_base": base, "lse_layout": layout},
            poisoned(expected.shape, F32, device),
        )
        results = wrapped.run(problem, **form)
        assert results[1].is_contiguous()
        assert_same_bits(form, results, [out, expected])
        results = wrapped.run(problem, lse=given, return_lse=False, **form), given
        assert_same_bits(form, results, [out, expected])
        assert_same_bits(form, [wrapped.run(problem, return_lse=False, **form)], [out])


@pytest.mark.parametrize("kv", ["list lens", "table"])
def test_mla_metadata_objects_and_whole_tensors(device, kv):
    p = Mla(device, MIXED[2:], kv=kv, causal=True, v_scale=0.5)
    p.using(sinks=p.tensor(range(16)))
    form, names = mla.MLAPlanMetadata.csr, WRAPPERS["mla"][1]
    if kv == "table":
        form, names = mla.MLAPlanMetadata.dense, ["q_indptr", "block_tables", "kv_lens"]
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(device))
    wrapper.plan(
        metadata=form(*map(p.metadata.get, names)),
        **dict(num_heads=16, head_dim_ckv=512, head_dim_kpe=64, page_size=64, causal=True),
        **dict(sm_scale=1.0, q_data_type=F16, kv_data_type=F16, lse_mode="basee", use_sinks=True),
    )
    options = {"bmm1_scale": p.tensor(p.options["sm_scale"]), "bmm2_scale": 0.5}
    options |= {"sinks": p.options["sinks"], "return_lse": True}
    parts = (*p.inputs.values(),)
    for query, kv_cache in (p.q, p.k[:, :, 0]), (parts[:2], parts[2:]):
        out, lse = wrapper.run(query=query, kv_cache=kv_cache, return_lse_base_on_e=True, **options)
        check(p, (out, lse / LN2))
    with pytest.raises(ValueError, match="return_lse_base_on_e"):
        wrapper.run(*parts, **options)


@every_wrapper
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
def test_runs_follow_the_device_metadata_that_the_plan_holds(device, kind, graph):
    first, second, _ = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph)
    held = wrapped.buffers if graph else first.metadata
    wrapped.plan(first)
    for name in wrapped.names:
        held[name][: len(second.metadata[name])] = second.metadata[name]
    wrapped.check(second)
    wrapped.plan(second, {name: held[name][: len(second.metadata[name])] for name in wrapped.names})
    wrapped.check(second)


@pytest.mark.gpu
@every_wrapper
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
def test_host_metadata_may_change_while_plans_are_queued(kind, graph, pinned):
    problems = steps_for(kind, "cuda")
    wrapped, host = Wrapped(kind, problems[0], graph), on_host(problems[0], pinned)
    steps, results = [on_host(problem) for problem in problems], []
    for delay in 0, 10**8:  # The first round builds kernels and fills the allocators.
        results.clear()
        torch.cuda._sleep(delay)
        with no_waits():
            for problem, step in zip(problems, steps, strict=True):
                for name, x in step.items():
                    host[name].copy_(x)
                results.append(wrapped.plan(problem, host).run(problem))
        for x in host.values():
            x.zero_()
        torch.cuda.synchronize()
    for problem, result in zip(problems, results, strict=True):
        check(problem, result)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, masked", [*((kind, False) for kind in WRAPPERS), ("paged", True), ("ragged", True)]
)
def test_a_graph_follows_later_plans(kind, masked):
    problems = steps_for(kind, "cuda")
    masks = [mask_of(p.masked("flat")) if masked else {} for p in problems]
    first = problems[0]
    wrapped = Wrapped(kind, first, graph=True).plan(first, **masks[0])
    wrapped.run(first)
    graph, results = capture(lambda: wrapped.run(first))
    for problem, mask in zip(problems[1:], masks[1:], strict=True):
        with no_waits():
            wrapped.plan(problem, **mask)
        for name, x in problem.inputs.items():
            first.inputs[name].copy_(x)
        graph.replay()
        check(problem, results)


def test_the_cuda_graph_class_fills_its_buffers(device):
    problem = problem_for("decode", device, layout="HND")
    wrapped = Wrapped("decode", problem)
    wrapped.wrapper = decode.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace(device), *wrapped.buffers.values(), "HND"
    )
    wrapped.plan(problem).check(problem)
    assert wrapped.wrapper.is_cuda_graph_enabled
    assert_same_bits("buffers", wrapped.buffers.values(), map(problem.metadata.get, PAGE_LIST))


def trtllm_decode(p, **options):
    tables = p.metadata["block_tables"], p.metadata["kv_lens"]
    options = {"kv_cache": p.k if p.v is None else (p.k, p.v), "return_lse": True} | options
    options |= dict(zip(("block_tables", "seq_lens"), tables, strict=True))
    return decode.trtllm_batch_decode_with_kv_cache(
        p.q, workspace_buffer=None, max_seq_len=max(p.keys), **options
    )


def trtllm_context(p, **options):
    given = p.metadata
    arguments = {"bmm1_scale": 1.0, "bmm2_scale": 1.0, "batch_size": len(p.keys)}
    arguments |= {"cum_seq_lens_q": given["q_indptr"], "cum_seq_lens_kv": None}
    return prefill.trtllm_batch_context_with_kv_cache(
        *(p.q, p.k if p.v is None else (p.k, p.v), None, given["block_tables"], given["kv_lens"]),
        *(max(p.queries), max(p.keys)),
        **arguments | {"return_lse": True} | options,
    )


def deepseek(p, **options):
    _, seq_len, num_heads, head_dim = p.q.shape
    arguments = {"out": poisoned((*p.q.shape[:-1], 128), BF16, p.device), "scale_softmax": 0.0}
    arguments |= {"num_heads": num_heads, "head_dim": head_dim, "seq_len": seq_len}
    return prefill.fmha_v2_prefill_deepseek(p.q, p.k, p.v, **arguments | options)


def deepseek_problem(device, dtype=BF16):
    form = {"q": "4-D", "kv": "padded", "causal": True, "o_dtype": BF16}
    return Batch(device, [(130, 130)] * 2, (4, 4), Variant(dtype, dtype, 192), **form)


@pytest.mark.parametrize("stacked", [False, True])
def test_trtllm_decode_defaults_to_hnd_and_no_scale(device, stacked):
    problem = Batch(device, DECODES, q="uniform", layout="HND", stacked=stacked, sm_scale=1.0)
    problem.q.mul_(0.1)
    problem.metadata["kv_lens"] = problem.metadata["kv_lens"].view(torch.uint32)
    check(problem, trtllm_decode(problem))


def test_trtllm_decode_options(device):
    p = Batch(device, [(4, n) for n in (300, 2, 47)], q="uniform", causal=True, window_left=99)
    p.using(sm_scale=0.05, v_scale=1.5, sinks=p.tensor(range(8)), o_dtype=BF16)
    options = {"kv_layout": "NHD", "q_len_per_req": 4, "window_left": 99, "out_dtype": BF16}
    options |= {"sinks": p.options["sinks"], "o_scale": 3.0}
    check(p, trtllm_decode(p, bmm1_scale=0.05, bmm2_scale=0.5, **options))
    check(p, trtllm_decode(p, bmm1_scale=p.tensor(0.05), bmm2_scale=p.tensor(0.5), **options))
    options["bmm1_scale_log2"] = p.tensor([0.05 / LN2])
    check(p, trtllm_decode(p, bmm1_scale=7.0, bmm2_scale=0.5, **options))


def test_trtllm_decode_of_ragged_queries_over_keys_that_are_values(device):
    p = Batch(device, MIXED, layout="HND", causal=True, sm_scale=0.1)
    p.dense_v = p.dense_k
    ragged = {"cum_seq_lens_q": p.metadata["q_indptr"], "max_q_len": 150}
    check(p, trtllm_decode(p, kv_cache=p.k[:, None], bmm1_scale=0.1, **ragged))


@pytest.mark.parametrize("queries", [5, 35])
def test_trtllm_decode_with_a_tree_mask(device, queries):
    p = Batch(device, [(queries, 300), (queries, 47)], q="4-D", layout="HND", sm_scale=0.1)
    tree = p.masked("packed tree").metadata["tree_mask"]
    mask = F.pad(tree, (0, -tree.shape[-1] % 4)).view(torch.uint16)
    p.q = p.q.flatten(0, 1)
    check(p, trtllm_decode(p, bmm1_scale=0.1, q_len_per_req=queries, mask=mask))


@pytest.mark.parametrize(
    "options, causal",
    [({}, True), ({"causal": False}, False), ({"causal": False, "window_right": 0}, True)],
    ids=str,
)
def test_trtllm_context(device, options, causal):
    p = Batch(device, MIXED, layout="HND", stacked=causal, causal=causal, window_left=200)
    p.using(sm_scale=0.1, v_scale=0.5, sinks=p.tensor(range(8)))
    scales = {"bmm1_scale": 0.1, "bmm2_scale": p.tensor(0.5)}
    check(p, trtllm_context(p, window_left=200, sinks=p.options["sinks"], **scales, **options))


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_deepseek_prefill(device, dtype):
    p = deepseek_problem(device, dtype).using(sm_scale=0.0625, v_scale=0.5)
    pairs = poisoned((2, 130, 4, 2), F32, device)
    out, lse = deepseek(p, scale_bmm1=0.0625, scale_bmm2=0.5, return_lse=True, lse=pairs)
    assert lse is pairs
    check(p, (out, (lse[..., 0] + lse[..., 1].log()) / LN2))
    on_device = {"scale_bmm1_d": p.tensor([0.0625]), "scale_bmm2_d": p.tensor([0.5])}
    check(p, (deepseek(p, scale_bmm1=3.0, scale_bmm2=3.0, **on_device), lse[..., 0] / LN2))
    assert_same_bits("default scales", [deepseek(p)], [deepseek(p, scale_bmm1=1, scale_bmm2=1)])


@pytest.mark.gpu
def test_the_functions_neither_wait_nor_copy():
    """Capture fails on either, with scales of both kinds."""
    paged, padded = Batch("cuda", DECODES, layout="HND"), deepseek_problem("cuda")
    scale, pairs = paged.tensor([0.5]), poisoned((2, 130, 4, 2), F32, "cuda")

    def calls():
        return [
            *trtllm_decode(paged, bmm1_scale=0.1, bmm2_scale=scale),
            *trtllm_context(paged, bmm1_scale=scale, bmm2_scale=0.1),
            *deepseek(padded, scale_bmm1=0.1, scale_bmm2_d=scale, return_lse=True, lse=pairs),
        ]

    calls()
    graph, results = capture(calls)
    scale.fill_(0.25)
    expected = [x.clone() for x in calls()]
    pairs.zero_()
    graph.replay()
    assert_same_bits("replay", results, expected)


def entry_point(name):
    """One of the functions or methods, and a right call of it that takes further options."""
    kind, _, method = name.partition(" ")
    if kind == "deepseek":
        p = deepseek_problem("cpu")
        return prefill.fmha_v2_prefill_deepseek, lambda **options: deepseek(p, **options)
    if kind == "trtllm":
        p = Batch("cpu", [(1, 5), (1, 20)], layout="HND")
        if method == "decode":
            return decode.trtllm_batch_decode_with_kv_cache, lambda **o: trtllm_decode(p, **o)
        return prefill.trtllm_batch_context_with_kv_cache, lambda **o: trtllm_context(p, **o)
    make = WRAPPERS[kind][0]
    if method == "init":
        return make, lambda **options: make(workspace("cpu"), **options)
    p = problem_for(kind, "cpu", [(1, 5), (1, 20)])
    wrapped = Wrapped(kind, p).plan(p)
    return getattr(make, method), lambda **options: getattr(wrapped, method)(p, **options)


ENTRY_POINTS = [f"{kind} {method}" for kind in WRAPPERS for method in ("init", "plan", "run")]
ENTRY_POINTS += ["trtllm decode", "trtllm context"]
# The unsupported options that are not annotated as None, with a value that turns each on.
UNSUPPORTED = {
    **dict.fromkeys(["batch_invariant", "variant_owns_mask", "disable_split_kv"], True),
    **dict.fromkeys(["use_token_head_sf", "v_sf_swizzled", "use_profiler", "skip_softmax"], True),
    **dict.fromkeys(["cp_world", "cp_rank", "sparse_top_k", "window_right"], 4),
    "token_pos_in_items_len": 4,
    **dict.fromkeys(["enable_block_sparse_attention", "uses_spcompress"], True),
    "uses_shared_paged_kv_idx": False,
    "output_scale": "per-tensor",
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_unsupported_options_raise(name):
    function, call = entry_point(name)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is None or parameter.name in UNSUPPORTED:
            call(**{parameter.name: parameter.default})
            with pytest.raises(ValueError, match=f"^{parameter.name} is .* not supported"):
                call(**{parameter.name: UNSUPPORTED.get(parameter.name, torch.ones(2))})


@pytest.mark.parametrize(
    "name, options, words",
    [
        ("decode init", {"kv_layout": "NDH"}, "kv_layout"),
        ("decode init", {"use_cuda_graph": True}, "buffer for kv_indptr is None"),
        ("mla init", {"use_cuda_graph": True, "kv_indptr": torch.ones(3)}, "float32"),
        ("decode plan", {"q_data_type": "half precision"}, "q_data_type"),
        ("decode plan", {"q_len_per_req": 0}, "q_len_per_req"),
        ("decode plan", {"seq_lens": [5, 20]}, "seq_lens is list"),
        ("decode plan", {"seq_lens": torch.ones(2)}, "seq_lens is torch.float32"),
        ("decode run", {"q_len_per_req": 2}, "q_len_per_req"),
        ("paged plan", {"custom_mask": torch.ones(25)}, "custom_mask"),
        ("paged plan", {"custom_mask": True, "packed_custom_mask": True}, "both"),
        ("paged run", {"lse_base": "e"}, "lse_base"),
        ("paged run", {"lse_layout": "HN", "lse": torch.ones(2, 8)}, "lse is"),
        ("ragged run", {"lse_layout": "N"}, "lse_layout"),
        ("ragged run", {"o_scale": 0}, "o_scale"),
        ("mla plan", {"sm_scale": None}, "sm_scale"),
        ("mla plan", {"kv_data_type": E4M3}, "kv_data_type"),
        ("mla plan", {"output_dtype": BF16}, "output_dtype"),
        ("mla plan", {"lse_mode": "ln"}, "lse_mode"),
        ("mla plan", {"block_tables": torch.ones(2, 1)}, "both"),
        ("mla run", {"query": torch.ones(2, 16, 576)}, "query"),
        ("trtllm decode", {"q_len_per_req": 2}, "q_len_per_req"),
        ("trtllm decode", {"kv_cache": None}, "kv_cache"),
        ("trtllm decode", {"mask": torch.ones(2, 2)}, "mask"),
        ("trtllm context", {"batch_size": 3}, "batch_size"),
        ("deepseek", {"seq_len": 129}, "seq_len"),
        ("deepseek", {"scale_softmax": 0.07}, "scale_softmax"),
        ("deepseek", {"return_lse": True}, "lse is None"),
        ("deepseek", {"lse": torch.ones(2, 130, 4)}, "lse is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(name, options, words):
    with pytest.raises((ValueError, TypeError), match=f"(?=.*; expected ).*{words}"):
        entry_point(name)[1](**options)


@every_wrapper
def test_tensors_must_match_the_plan(kind):
    problem = problem_for(kind, "cpu", DECODES)
    wrapped = Wrapped(kind, problem)
    with pytest.raises(RuntimeError, match="no plan"):
        wrapped.run(problem)
    wrapped.plan(problem)
    forms = [{"heads": 8}, {"dtype": BF16}]
    if kind != "mla":
        forms = [{"heads": (4, 2)}, {"heads": (8, 4)}, {"layout": "HND"}]
        forms += [
            {"variant": v} for v in (Variant(BF16, BF16), Variant(F16, E4M3), Variant(dim=64))
        ]
    forms += [] if kind == "ragged" else [{"page_size": 8}]
    forms += [{"requests": DECODES * 2}] if kind == "decode" else []
    for form in forms:
        other = problem_for(kind, "cpu", **{"requests": DECODES} | form)
        out = poisoned((*other.q.shape[:-1], other.value_dim), other.q.dtype, "cpu")
        with pytest.raises(ValueError, match="expected .* as planned"):
            wrapped.run(other, out=out)
        assert (bits(out) == POISON).all()


@every_wrapper
def test_a_plan_that_does_not_fit_the_buffers_leaves_the_last_one(device, kind):
    first, second, _ = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph=True).plan(first)
    for name in wrapped.names:
        too_long = second.metadata | {name: second.metadata[name].repeat(2)}
        with pytest.raises(ValueError, match=f"{name} has shape .* buffer"):
            wrapped.plan(second, too_long)
    wrapped.check(first)


@prefill_wrappers
def test_masks_that_do_not_fit_in_graph_mode(kind):
    problem = problem_for(kind, "cpu", [(150, 400)]).masked("flat")
    wrapped = Wrapped(kind, problem, graph=True)
    with pytest.raises(ValueError, match="mask has shape .7500.; expected at most .7000."):
        wrapped.plan(problem, **mask_of(problem))
    with pytest.raises(RuntimeError, match="shorter than its requests need"):
        wrapped.plan(problem, custom_mask=mask_of(problem)["custom_mask"][:100])


@pytest.mark.parametrize("kind", [*WRAPPERS, trtllm_decode, trtllm_context])
def test_dynamo_traces_a_whole_call(kind):
    problem, call = Batch("cpu", DECODES, layout="HND"), kind
    if kind in WRAPPERS:
        problem = problem_for(kind, "cpu", DECODES)
        call = Wrapped(kind, problem).plan(problem).run
    torch.compiler.reset()
    traced = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_same_bits(kind, traced(problem), call(problem))


def test_dynamo_traces_deepseek_prefill():
    problem = deepseek_problem("cpu")

    def call():
        out, lse = torch.empty(2, 130, 4, 128, dtype=BF16), torch.empty(2, 130, 4, 2)
        sizes = 4, 192, 130
        return prefill.fmha_v2_prefill_deepseek(
            *problem.inputs.values(), out, *sizes, 0.0, 0.07, return_lse=True, lse=lse
        )

    traced = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_same_bits("deepseek", traced(), call())
