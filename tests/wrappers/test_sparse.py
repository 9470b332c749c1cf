"""The block-sparse wrapper gives the attention of one request under the same mask in dense form."""

import pytest
import torch
import torch.nn.functional as F

from flashinfer_lite import BlockSparseAttentionWrapper
from flashinfer_lite.sparse import convert_bsr_mask_layout
from tests.attention import draws
from tests.attention.problems import DEFAULT, Attention, Variant, pack_bits
from tests.every_operator.test_every_argument import check_wrapper_method
from tests.support.checking import BF16, E4M3, F16, assert_same_bits, poisoned
from tests.support.running import capture, no_waits
from tests.support.sweeping import sweep
from tests.support.wrappers import check, workspace

RUN_OPTIONS = ("scale_q", "scale_k", "scale_v", "sinks")


class Sparse(Attention):
    """Each block row lists its blocks in a random order. The truth comes from the dense mask."""

    default_plans = [{}]

    def __init__(self, device, queries, keys, block, *arguments, mask=None, density=0.4, **options):
        super().__init__(device, queries, keys, *arguments, **options)
        self.block, (height, width) = block, block
        is_listed = torch.rand(-(-queries // height), keys // width) < density
        rows = [x[torch.randperm(len(x))] for x in (row.nonzero()[:, 0] for row in is_listed)]
        self.lists = [F.pad(is_listed.sum(1).cumsum(0), (1, 0)), torch.cat(rows)]
        dense = is_listed.repeat_interleave(height, 0).repeat_interleave(width, 1)
        if mask in ("bool", "packed"):
            dense &= torch.rand(dense.shape) < 0.6
        tiles = dense.view(len(rows), height, -1, width)
        listed = [tiles[r][:, columns] for r, columns in enumerate(rows)]  # Each [R, blocks, C].
        self.masking = {}
        if mask == "bool":
            self.masking["mask"] = torch.cat(listed, 1).transpose(0, 1)
        elif mask == "packed":
            self.masking["packed_mask"] = torch.cat([*map(pack_bits, listed)])
        elif mask == "causal":  # The queries are the last of the keys in the listed order.
            self.masking["causal"] = True
            for r, columns in enumerate(rows):
                count, keys = min(height, queries - r * height), len(columns) * width
                visible = torch.ones(height, keys, dtype=torch.bool).tril(keys - count)
                tiles[r][:, columns] = visible.view(height, len(columns), width)
        self.using(custom_mask=dense[:queries].to(device))

    def on(self, device):
        """Moves the description of the blocks."""
        self.lists = [x.to(device) for x in self.lists]
        self.masking = {n: x if n == "causal" else x.to(device) for n, x in self.masking.items()}
        return self

    def plan(self, **changes):
        wrapper = BlockSparseAttentionWrapper(workspace(self.device))
        options = {n: x for n, x in self.options.items() if n not in (*RUN_OPTIONS, "custom_mask")}
        options |= {"q_data_type": self.q.dtype, "kv_data_type": self.k.dtype, "o_data_type": None}
        names = "indptr", "indices", "M", "N", "R", "C", "num_qo_heads", "num_kv_heads"
        sizes = self.queries, self.keys, *self.block, self.heads, self.kv_heads
        options |= dict(zip(names, [*self.lists, *sizes], strict=True), head_dim=128)
        wrapper.plan(**options | self.masking | changes)
        return wrapper

    def run(self, wrapper=None, **changes):
        options = {name: x for name, x in self.options.items() if name in RUN_OPTIONS}
        given = {"q": self.q, "k": self.k, "v": self.v, "return_lse": True}
        return (wrapper or self.plan()).run(**given | options | changes)


MASKS = [None, "bool", "packed", "causal"]


@pytest.mark.on_cpu(block=[(7, 3), (128, 128)])
@pytest.mark.parametrize("block", [(1, 1), (7, 3), (16, 16), (128, 128), (200, 64)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_blocks(device, block, mask):
    p = Sparse(device, 260, 768, block, mask=mask)
    p.check()
    p.check_visible_keys()


@pytest.mark.parametrize("mask", MASKS)
def test_no_blocks_and_all_blocks(device, mask):
    for density in 0, 1:
        Sparse(device, 40, 64, (16, 8), mask=mask, density=density).check()


@sweep
def test_sweep(draw, device):
    block, mask = (draw.randint(1, 150), draws.page_size(draw)), draw.choice(MASKS)
    variants = [DEFAULT] if mask else [DEFAULT, Variant(BF16, BF16), Variant(F16, E4M3)]
    sizes = draw.randint(1, 200), block[1] * -(-draw.length() // block[1])
    p = Sparse(device, *sizes, block, draws.heads(draw), draw.choice(variants), mask=mask)
    p.q, p.k, p.v = map(draw.scattered, (p.q, p.k, p.v))
    p.lists = [
        draw.strided(x.to(draw.index_type())) for x in p.on(draw.one_of("cpu", device)).lists
    ]
    per_head = {"scale_q": p.heads, "scale_k": p.kv_heads, "scale_v": p.kv_heads}
    scales = {name: draws.scale(draw, p, count) for name, count in per_head.items()}
    p.using(**draw.some_of(**scales, sinks=draws.sinks(draw, p), sm_scale=0.05))
    if p.q.dtype == p.k.dtype == F16:
        p.using(**draw.some_of(logits_soft_cap=3.0, batch_invariant=True))
    p.check()


def test_the_layout_of_a_mask():
    mask = torch.arange(12).view(3, 2, 2)
    flat = convert_bsr_mask_layout(mask, torch.tensor([0, 0, 2, 2, 3, 3]))
    assert flat.tolist() == [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 10, 11]


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS[:3])
def test_nothing_waits_and_a_run_can_be_captured(device, mask):
    p = Sparse(device, 100, 256, (32, 16), mask=mask)
    expected = p.check()
    for where in "cpu", device:
        p.on(where)
        with no_waits():
            wrapper = p.plan()
            results = p.run(wrapper)
        assert_same_bits(where, results, expected)
    graph, results = capture(lambda: p.run(wrapper))
    p.q.neg_()
    graph.replay()
    check(p, results)


def test_dynamo_traces_a_run():
    p = Sparse("cpu", 20, 32, (8, 4), mask="bool")
    wrapper = p.plan()
    torch.compiler.reset()
    traced = torch.compile(lambda: p.run(wrapper), backend="aot_eager", fullgraph=True)
    assert_same_bits("traced", traced(), p.run(wrapper))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"N": 33}, "N is 33; expected a multiple of C"),
        ({"M": 30}, r"indptr is .*; expected \[5\]"),
        ({"R": 0}, "R is 0"),
        ({"N": 36}, r"k is .*; expected \[36, heads"),
        ({"M": 21}, r"q is .*; expected torch.float16 \[21, 8, 128\]"),
        ({"mask": torch.ones(24, 8, 3, dtype=torch.bool)}, r"expected torch.bool \[24, 8, 4\]"),
        ({"indices": torch.full([24], 8)}, "page 8"),
        ({"indptr": torch.tensor([0, 8, 7, 24])}, r"indptr\[2\] is 7"),
        ({"block_mask": torch.ones(8, 3, 8)}, "block_mask is .* not supported"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:12],
)
def test_what_does_not_fit_is_refused(changes, words):
    p = Sparse("cpu", 20, 32, (8, 4), density=1)
    with pytest.raises(ValueError, match=words):
        p.run(p.plan(**changes))


@pytest.mark.parametrize("method", ["__init__", "plan", "run"])
def test_each_argument(method):
    p, make = Sparse("cpu", 20, 32, (8, 4)), BlockSparseAttentionWrapper
    out = poisoned(p.q.shape, F16, "cpu")
    check_wrapper_method(make, method, lambda: p.run(out=out), out)
