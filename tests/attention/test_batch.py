"""`batch_attention` against the reference: every form of q and KV, option, type and layout."""

import math

import pytest
import torch

from tests.attention.batches import (
    DECODES,
    KV_FORMS,
    MASKS,
    MIXED,
    PADDED_FORMS,
    PAGED_FORMS,
    Batch,
)
from tests.attention.problems import ALIBI, DEFAULT, ROPE, Variant
from tests.support.checking import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_same_bits,
    bits,
    placed,
    poisoned,
)

SINKS = [-math.inf, -3, 0, 2, 5, 6, 9, 40]
LENGTHS = [300, 0, 47, 1100, 16]


def uniform(queries):
    return [(queries, keys) for keys in LENGTHS]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("kv", KV_FORMS)
def test_forms_of_kv(target, kv, layout):
    Batch(target, DECODES, q="uniform", kv=kv, layout=layout).check()
    problem = Batch(target, MIXED, kv=kv, layout=layout, causal=True, index=torch.int64)
    problem.check()
    problem.check_visible_keys()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("kv", ["table", "list", "padded ends"])
def test_k_and_v_stacked(target, kv, layout):
    Batch(target, MIXED, kv=kv, layout=layout, stacked=True).check()


@pytest.mark.on_cpu(queries=[2])
@pytest.mark.parametrize("queries", [1, 2, 4, 8, 9, 70])
@pytest.mark.parametrize("q", ["uniform", "4-D"])
def test_forms_of_q(target, q, queries):
    Batch(target, uniform(queries), q=q, causal=True).check()
    Batch(target, [(queries, 200)] * 3, q=q, kv="padded", causal=True).check()


@pytest.mark.on_cpu(padding_tokens=[1])
@pytest.mark.parametrize("requests", [DECODES, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("padding_tokens", [1, 200])
def test_padding_tokens(target, requests, padding_tokens):
    problem = Batch(target, requests, padding_tokens=padding_tokens)
    out, lse = problem.using(sinks=problem.tensor(SINKS)).check()
    for rows in slice(padding_tokens), slice(-padding_tokens, None):
        assert (out[rows] == 0).all() and lse[rows].isneginf().all()


@pytest.mark.on_cpu(page_size=[1, 3])
@pytest.mark.parametrize("page_size", [1, 2, 3, 4, 5, 8, 16, 24, 32, 48, 64, 100, 128, 136, 256])
def test_page_sizes(target, page_size):
    Batch(target, MIXED, page_size=page_size, causal=True).check()
    Batch(target, MIXED, kv="list", page_size=page_size, layout="HND").check_visible_keys()


@pytest.mark.on_cpu(hint=[0, 2])
@pytest.mark.parametrize("hint", [0, 1, 2, 4, 8, 9, 150, 10**6])
def test_max_q_len_is_only_a_hint(target, hint):
    speculative = [(1, 300), (4, 47), (2, 0), (8, 900), (0, 5), (3, 3)]
    # A hint that leaves tokens to no request is doubted. Among empty requests, even 1 is believed.
    for requests in DECODES, speculative, MIXED, [(20, 300), *[(0, 0)] * 25, (1, 50)]:
        Batch(target, requests, max_q_len=hint, causal=True, padding_tokens=2).check()


# Each takes the problem, which has 8 query heads and 2 KV heads, and gives its options.
OPTIONS = {
    "causal": lambda p: {"causal": True},
    "window": lambda p: {"window_left": 100},
    "causal window": lambda p: {"causal": True, "window_left": 21},
    "window of one": lambda p: {"causal": True, "window_left": 0},
    "both windows": lambda p: {"window_left": 30, "window_right": 2},
    "slopes": lambda p: {"alibi_slopes": p.tensor(torch.rand(len(p.requests), 8) / 16)},
    "soft cap": lambda p: {"logits_soft_cap": 1.5},
    "alibi": lambda p: ALIBI | {"causal": True},
    "alibi after cap": lambda p: ALIBI | {"logits_soft_cap": 2, "k_scale": 2, "window_left": 200},
    "rope": lambda p: ROPE | {"causal": True},
    "rope theta and scale": lambda p: ROPE | {"rope_theta": 5e5, "rope_scale": 8.0},
    "rope and window": lambda p: ROPE | {"window_left": 77},
    "sinks": lambda p: {"sinks": p.tensor(SINKS), "v_scale": 2.0},
    "16-bit sinks": lambda p: {"sinks": p.tensor(SINKS, BF16), "causal": True},
    "float scales": lambda p: dict(sm_scale=0.3, q_scale=2, k_scale=0.25, v_scale=0.5, o_scale=3),
    "tensor scales": lambda p: {
        "sm_scale": p.tensor(0.3),
        "q_scale": p.tensor(2.0),
        "k_scale": p.tensor([0.25]),
        "v_scale": p.tensor([[3.0]]),
        "o_scale": p.tensor(-0.7),
    },
    "per-head scales": lambda p: {
        "q_scale": p.tensor([0.5, -1, 0, 2, 1.5, 0.1, -0.3, 1]),
        "k_scale": p.tensor([1.25, -0.5]),
        "v_scale": p.tensor([0.5, -3]),
    },
    "zero scale": lambda p: {"sm_scale": 0.0, "window_left": 100},
    "negative scale": lambda p: {"sm_scale": -0.1, "causal": True},
    "output type": lambda p: {"o_dtype": BF16},
}


@pytest.mark.on_cpu(kv=["table"])
@pytest.mark.parametrize("kv", ["table", "padded ends"])
@pytest.mark.parametrize("option", OPTIONS)
def test_option(target, option, kv):
    problem = Batch(target, MIXED, kv=kv)
    plain, _ = problem.run()
    out, _ = problem.using(**OPTIONS[option](problem)).check()
    assert not torch.equal(bits(out), bits(plain))


@pytest.mark.on_cpu(kv=["list"])
@pytest.mark.parametrize("kv", ["list", "ragged"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(target, mask, kv):
    requests = [*MIXED, (9, 4), (2, 1500)]
    Batch(target, requests, kv=kv, padding_tokens=1).masked(mask).check()
    Batch(target, requests, kv=kv, causal=True, window_left=50).masked(mask, 0.1).check()
    Batch(target, requests, kv=kv).masked(mask).check_visible_keys()


@pytest.mark.on_cpu(queries=[8])
@pytest.mark.parametrize("queries", [2, 8, 33])
@pytest.mark.parametrize("mask", ["tree", "packed tree"])
def test_a_tree_mask_of_4_d_queries_with_any_strides(target, mask, queries):
    problem = Batch(target, uniform(queries), q="4-D").masked(mask)
    problem.check()
    tree = problem.metadata["tree_mask"]
    problem.metadata["tree_mask"] = placed(tree, (tree.shape[2] + 1, 500, 1), 1)
    problem.check()


def test_mask_indptr_needs_no_last_entry(target):
    problem = Batch(target, MIXED).masked("flat")
    problem.metadata["mask_indptr"] = placed(problem.metadata["mask_indptr"][:-1])
    problem.check()


@pytest.mark.on_cpu(heads=[(6, 1)])
@pytest.mark.parametrize(
    "heads", [(1, 1), (32, 32), (6, 1), (28, 4), (18, 2), (64, 4), (17, 1), (71, 1)], ids=str
)
def test_groups(target, heads):
    Batch(target, uniform(1), heads, q="uniform").check()
    Batch(target, [(1, 300), (19, 129), (2, 47), (16, 16), (5, 0)], heads, causal=True).check()


@pytest.mark.on_cpu(variant=[Variant(BF16, E5M2), Variant(E4M3, E4M3, 192)])
@pytest.mark.parametrize(
    "variant, options",
    [
        (Variant(BF16, BF16), {}),
        (Variant(F16, E4M3), {}),
        pytest.param(Variant(F16, E4M3), ROPE, marks=pytest.mark.full_cross),
        pytest.param(Variant(BF16, E5M2), {}, marks=pytest.mark.full_cross),
        (Variant(dim=64), {}),
        (Variant(dim=72), {}),
        (Variant(BF16, BF16, 192), {}),
        (Variant(dim=256), {}),
        (Variant(dim=512), {}),
        (Variant(E4M3, E4M3, 192), {"o_dtype": BF16}),
    ],
    ids=str,
)
@pytest.mark.full_cross(
    target=["warp"], variant=[Variant(dim=64), Variant(BF16, BF16, 192), Variant(E4M3, E4M3, 192)]
)
def test_types_and_head_dims(target, variant, options):
    if variant.kv_dtype.itemsize == 1:
        options = options | {"k_scale": 0.25, "v_scale": 0.5, "sm_scale": 4 * variant.dim**-0.5}
    Batch(target, MIXED, variant=variant, causal=True, **options).check()
    Batch(target, MIXED, variant=variant, kv="list", page_size=3, layout="HND", **options).check()
    Batch(target, MIXED, variant=variant, kv="ragged", **options).check()
    Batch(target, [(150, 200)] * 2, variant=variant, q="4-D", kv="padded ends", **options).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant, mask",
    [
        (Variant(F16, E4M3, 80), None),
        (Variant(F16, E4M3, 256), None),
        (Variant(F16, E4M3), "flat"),
        (Variant(BF16, E5M2), None),
    ],
    ids=str,
)
def test_each_tile_size_of_a_widened_fp8_cache_on_hopper(variant, mask):
    for options in {"page_size": 64}, {"kv": "list", "page_size": 3}, {"window_left": 150}:
        problem = Batch("hopper", [*MIXED, (300, 700)], variant=variant, causal=True, **options)
        (problem.masked(mask) if mask else problem).on_its_target_alone().check()


def spread(x, order):
    """`x` with gaps, and with its leading axes in memory in `order`, from the innermost."""
    strides, extent = [1] * x.dim(), x.shape[-1]
    for axis in order:
        strides[axis] = extent + 16
        extent = strides[axis] * x.shape[axis]
    return placed(x, strides, 16)


@pytest.mark.on_cpu(queries=[1], variant=[DEFAULT])
@pytest.mark.parametrize("variant", [DEFAULT, Variant(F16, E4M3)], ids=str)
@pytest.mark.parametrize("kv", ["table", "padded ends"])
@pytest.mark.parametrize("queries", [1, 40])
def test_strides(target, queries, kv, variant):
    problem = Batch(target, uniform(queries), variant=variant, q="4-D", kv=kv)
    expectation = problem.expectation()
    for orders in [(1, 2, 0), (0, 1, 2), (2, 1, 0)], [(0, 2, 1), (2, 1, 0), (1, 0, 2)]:
        problem.q, problem.k, problem.v = map(spread, problem.inputs.values(), orders)
        problem.check(expectation=expectation)


def test_slices_of_a_fused_qkv(target):
    requests = [(n, n) for n in (1, 130, 0, 17, 2)]
    problem = Batch(target, requests, kv="ragged", padding_tokens=3, causal=True)
    problem.q, problem.k, problem.v = torch.cat([*problem.inputs.values()], 1).split([8, 2, 2], 1)
    problem.metadata["kv_indptr"] = problem.metadata["q_indptr"]
    problem.check()


@pytest.mark.parametrize("kv", [*PAGED_FORMS, "ragged lens", *PADDED_FORMS[2:]])
def test_metadata_of_mixed_types_and_strides(target, kv):
    problem = Batch(target, MIXED, kv=kv).masked("flat")
    expectation = problem.expectation()
    for wide in 0, 1:
        for i, (name, x) in enumerate(problem.metadata.items()):
            if x.dtype != torch.bool:
                x = x.to(torch.int64 if i % 2 == wide else torch.int32)
                problem.metadata[name] = placed(x, (3, 3 * len(x) + 1)[: x.dim()], 1)
        problem.check(expectation=expectation)


@pytest.mark.on_cpu(queries=[1])
@pytest.mark.parametrize("queries", [1, 40])
def test_expanded_metadata(target, queries):
    problem = Batch(target, [(queries, 100)] * 4, q="4-D")
    problem.dense_k, problem.dense_v = (
        x[:100].repeat(4, 1, 1) for x in (problem.dense_k, problem.dense_v)
    )
    problem.metadata = {name: x[:1].expand_as(x) for name, x in problem.metadata.items()}
    problem.check()


@pytest.mark.parametrize("q", ["ragged", "4-D"])
def test_what_is_returned(device, q):
    problem = Batch(device, uniform(5), q=q)
    problem.q = spread(problem.q, range(problem.q.dim() - 1))
    expected, fresh = problem.check([{}]), problem.run()
    assert all(x.is_contiguous() for x in fresh) and [x.dtype for x in fresh] == [F16, F32]
    assert_same_bits("allocated outputs", fresh, expected)

    out, lse = (poisoned(x.shape, x.dtype, device) for x in expected)
    assert problem.run(out=out, lse=lse, return_lse=False) is out
    assert_same_bits("an lse that is not returned", (out, lse), expected)
    assert_same_bits("no lse", [problem.run(return_lse=False, enable_pdl=False)], expected[:1])
