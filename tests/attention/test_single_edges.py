"""Where attention kernels break: tile edges, splits, empty rows, lengths and extreme values."""

import math

import pytest
import torch

from tests.attention.problems import (
    ALIBI,
    DECODE,
    DEFAULT,
    ROPE,
    ROW_CLASSES,
    Attention,
    Variant,
    pack_bits,
    split_plans,
)
from tests.support.checking import (
    BF16,
    E4M3,
    E5M2,
    F16,
    POISON,
    assert_same_bits,
    bits,
    poisoned_scratch,
)
from tests.support.running import planned

row_classes = pytest.mark.parametrize("queries", ROW_CLASSES)
FEW_PLANS = [{"splits": 1}, *split_plans(2)]


@pytest.mark.on_cpu(queries=[3])
@row_classes
def test_very_negative_logits_are_not_masked_ones(target, queries):
    problem = Attention(target, queries, 2, (32, 4) if queries is DECODE else (8, 2))
    problem.q.fill_(64), problem.k.fill_(-64), problem.v.fill_(1)
    out, _ = problem.check()
    assert (out == 1).all()


@pytest.mark.on_cpu(queries=[3])
@row_classes
def test_rope_turns_the_largest_queries(target, queries):
    """Turned by a radian, 60000 would pass fp16's range. Powers of two leave the logits alone."""
    problem = Attention(target, queries, 200, **ROPE)
    problem.q.fill_(60000 / 2**16)
    expectation = problem.using(sm_scale=2**-3).expectation()
    problem.q.mul_(2**8).mul_(2**8)
    problem.using(sm_scale=2**-19).check(expectation=expectation)


@pytest.mark.on_cpu(queries=[3])
@row_classes
def test_the_largest_soft_cap_leaves_the_logits_alone(target, queries):
    problem = Attention(target, queries, 200)
    expectation = problem.expectation()
    problem.using(logits_soft_cap=torch.finfo(torch.float32).max).check(expectation=expectation)


@pytest.mark.gpu
def test_a_zero_query_with_a_tiny_scale(target):
    problem = Attention(target, 12, 100, variant=Variant(BF16, E4M3), causal=True, k_scale=1e-12)
    problem.q[5] = 0
    problem.check()


@pytest.mark.gpu
@row_classes
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_logits_keep_their_weights_across_splits(target, queries, sign):
    problem = Attention(target, queries, 1000)
    problem.q.fill_(256), problem.k.fill_(256 * sign)
    truth, (_, lse_bound) = problem.using(sm_scale=2**-3).expectation()
    # PyTorch overflows here, but the output is the mean of V, as it is with logits of 0.
    _, (out_bound, _) = problem.using(sm_scale=0.0).expectation()
    problem.using(sm_scale=2**-3).check(expectation=(truth, (out_bound, lse_bound)))


@pytest.mark.gpu
@row_classes
@pytest.mark.parametrize("first, last", [(-60, 60), (60, -60), (0, 6)])
def test_a_maximum_that_keeps_moving(target, queries, first, last):
    problem = Attention(target, queries, 1500)
    problem.q[..., 0] = 128**0.5
    problem.k[..., 0] = torch.linspace(first, last, 1500, device=problem.device)[:, None]
    problem.check()


@pytest.mark.on_cpu(queries=[34])
@pytest.mark.parametrize("queries, keys", [(34, 1), (3, 1), (300, 130), (700, 3)])
@pytest.mark.parametrize("options", [{}, ROPE, ALIBI], ids=["plain", "rope", "alibi"])
def test_causal_with_more_queries_than_keys(target, queries, keys, options):
    problem = Attention(target, queries, keys, causal=True, **options)
    out, lse = problem.check()
    blind = queries - keys
    assert (out[:blind] == 0).all() and lse[:blind].isneginf().all()
    assert torch.equal(out[blind], problem.v[0].repeat_interleave(4, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(1, 1), (8, 1), (32, 1)], ids=str)
def test_a_row_that_sees_nothing_of_the_last_split(target, heads):
    Attention(target, 2, 129, heads, causal=True).check(split_plans(2, 3, 5, 9, 16))


@pytest.mark.on_cpu(queries=[DECODE, 3])
@row_classes
def test_no_keys(target, queries):
    for problem in Attention(target, queries, 0), Attention(target, queries, 300).limited_to(0):
        out, lse = problem.check()
        assert (out == 0).all() and lse.isneginf().all()
        problem.using(sinks=problem.tensor([-math.inf, -200, -1, 0, 1, 2, 3, 200])).check()


def test_no_queries(target):
    out, lse = Attention(target, 0, 100, causal=True).run()
    assert out.shape == (0, 8, 128) and lse.shape == (0, 8)


@pytest.mark.on_cpu(queries=[3])
@row_classes
@pytest.mark.parametrize("variant", [DEFAULT, Variant(F16, E4M3)], ids=str)
def test_nan_in_a_value_stays_in_its_column(target, queries, variant):
    problem = Attention(target, queries, 400, variant=variant)
    columns = torch.arange(128, device=problem.v.device)
    is_hit = (columns == 5) | (columns == 74)
    bits(problem.v)[33, :, is_hit] = POISON
    out, _ = problem.run()
    assert (out.isnan() == is_hit).all()


@pytest.mark.on_cpu(queries=[3])
@row_classes
@pytest.mark.parametrize("options", [{}, ROPE, ALIBI], ids=["plain", "rope", "alibi"])
def test_nan_past_kv_len_has_no_effect(target, queries, options):
    for length, dtype in (
        (1, torch.int64),
        (13, torch.int32),
        (257, torch.int64),
        (400, torch.int32),
    ):
        Attention(target, queries, 400, **options).limited_to(length, dtype).check()
    Attention(target, queries, 400, window_left=40, **options).limited_to(257).check()


@pytest.mark.on_cpu(queries=[2])
@pytest.mark.parametrize("queries", [2, 150])
def test_a_mask_keeps_its_width_under_kv_len(target, queries):
    for name, form in ("custom_mask", torch.clone), ("packed_custom_mask", pack_bits):
        problem = Attention(target, queries, 401).limited_to(203)
        problem.using(**{name: form(problem.mask())}).check()


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 150])
def test_a_mask_that_hides_whole_tiles(target, queries):
    problem = Attention(target, queries, 900)
    mask = problem.mask()
    mask[:, :400] = mask[:, 600:] = mask[1] = False
    problem.using(custom_mask=mask).check()
    problem.check_visible_keys()


@pytest.mark.gpu
@row_classes
def test_a_window_longer_than_an_fp8_cache(target, queries):
    Attention(target, queries, 257, variant=Variant(F16, E4M3), window_left=511).check()


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(1, 385, 32))
def test_no_key_is_lost_at_any_length(target, first):
    for keys in range(first, first + 32):
        Attention(target, 19, keys, (28, 4), causal=True).check_visible_keys(FEW_PLANS)
        if target == "warp":
            Attention(target, DECODE, keys).check_visible_keys(FEW_PLANS)


@pytest.mark.gpu
@row_classes
@pytest.mark.parametrize("edge", [8, 16, 32, 64, 128, 176, 256])
def test_no_key_is_lost_at_a_window_edge(target, queries, edge):
    for window in edge - 2, edge - 1, edge:
        for keys in 512, 523:
            causal = {} if queries is DECODE else {"causal": keys == 512}
            problem = Attention(target, queries, keys, window_left=window, **causal)
            problem.check_visible_keys(FEW_PLANS)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 16, 32, 64, 128, 192, 256])
def test_no_row_is_lost_at_a_tile_edge(target, rows):
    for queries in rows - 1, rows, rows + 1:
        problem = Attention(target, queries, queries + 5, (2, 2), causal=True)
        problem.check(FEW_PLANS)
        problem.check_visible_keys(FEW_PLANS)


@pytest.mark.gpu
def test_a_window_without_causal_at_every_split_count(target):
    problem = Attention(target, 300, 4096, window_left=333)
    problem.check(split_plans(*range(1, 18), 40))
    problem.check_visible_keys(split_plans(*range(1, 18), 40))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [DECODE, 3, 40])
@pytest.mark.parametrize("keys, length", [(20011, 20011), (20011, 700), (100, 100)])
def test_every_split_count(target, queries, keys, length):
    plans = split_plans(*range(2, 17))
    plans += [{"splits": n, "merge": "kernel"} for n in (31, 32, 33, 65, 132, 264, 1000)]
    problem = Attention(target, queries, keys, (4, 1))
    if length < keys:
        problem.limited_to(length)
    problem.check_visible_keys(plans)
    problem = Attention(target, queries, keys, (4, 1), v_scale=0.5)
    problem.using(sinks=problem.tensor([-math.inf, 0, 8, 12])).limited_to(length).check(plans)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("queries", [DECODE, 40])
@pytest.mark.parametrize("dim", [8, 72, 256, 512])
def test_combining_many_splits_at_other_head_dims(target, queries, dim):
    Attention(target, queries, 5000, variant=Variant(dim=dim)).check(split_plans(2, 7, 16, 50))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("queries", [DECODE, 150])
def test_plans_for_smaller_gpus(target, queries):
    Attention(target, queries, 4096, (32, 32)).check([{"sm_count": 28}, {"sm_count": 1}])
    small = [{"shared_memory": 99 << 10} | plan for plan in [{}, *split_plans(4)]]
    for dim in 128, 256, 512:
        Attention(target, queries, 1000, variant=Variant(dim=dim)).check(small)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant, options",
    [
        (DEFAULT, {}),
        (DEFAULT, {"causal": True}),
        (DEFAULT, {"causal": True, "window_left": 300}),
        (DEFAULT, {"causal": True, **ROPE}),
        (DEFAULT, {"causal": True, "logits_soft_cap": 2.0}),
        (Variant(BF16, BF16), {"causal": True}),
        (Variant(F16, E4M3), {"causal": True}),
        (Variant(dim=64), {"causal": True}),
        (Variant(dim=256), {"causal": True}),
        (Variant(BF16, BF16, 192), {}),
    ],
    ids=str,
)
def test_more_tiles_than_sms(target, variant, options):
    plans = [{}, {"sm_count": 3}, *split_plans(2)]
    Attention(target, 2100, 2200, (28, 4), variant, **options).check(plans)
    # Here many tiles have one block of keys or none, between tiles that have several.
    Attention(target, 1500, 900, (32, 32), variant, **options).limited_to(401).check(plans)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "queries, variant, options",
    [
        *((queries, DEFAULT, options) for queries in ROW_CLASSES for options in ({}, ROPE, ALIBI)),
        (DECODE, DEFAULT, ROPE | {"window_left": 20}),
        (DECODE, DEFAULT, ROPE | {"rope_theta": 1e6, "rope_scale": 0.25}),
        (DECODE, Variant(BF16, BF16), ROPE),
        (DECODE, Variant(F16, E4M3), ROPE),
        (DECODE, Variant(BF16, E4M3), {}),
        (DECODE, Variant(dim=72), ROPE),
    ],
    ids=str,
)
def test_long_contexts(target, queries, variant, options):
    """One split is the longest chain of sums, and of RoPE's rotations by recurrence."""
    Attention(target, queries, 131101, (4, 1), variant, **options).check()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("queries", [DECODE, 150])
@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.full_cross(kv_dtype=[E5M2])
@pytest.mark.parametrize("size", [1e20, 1e-20, 0])
def test_bf16_queries_outside_the_range_of_fp16(target, queries, kv_dtype, size):
    problem = Attention(target, queries, 333, variant=Variant(BF16, kv_dtype))
    problem.q.mul_(size)
    problem.using(sm_scale=0.1 / (size or 1)).check()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("queries, options", [(2, {}), (3, {}), (150, {}), (150, ROPE)], ids=str)
def test_bf16_heads_of_very_different_sizes(target, queries, options):
    variant = Variant(BF16, E5M2 if options else E4M3)
    problem = Attention(target, queries, 333, variant=variant, **options)
    sizes = problem.tensor([1e12, 1e-12, 1, 1e6, 1e-6, 1e5, 1e-20, 1e20])
    problem.q.mul_(sizes[:, None])
    problem.using(scale_q=1 / sizes).check()


@pytest.mark.slow
@pytest.mark.on_cpu(queries=[DECODE])
@pytest.mark.parametrize("queries", [DECODE, 150])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.full_cross(dtype=[BF16], kv_dtype=[E5M2])
def test_every_finite_fp8_value_is_widened_exactly(target, queries, dtype, kv_dtype):
    problem = Attention(target, queries, 1, variant=Variant(dtype, kv_dtype))
    codes = torch.arange(256, dtype=torch.uint8).view(kv_dtype).float().nan_to_num(0, 0, 0)
    problem.v.copy_(codes.to(kv_dtype).view(1, 2, 128))
    out, _ = problem.check()
    assert (out.float() == problem.v[0].float().repeat_interleave(4, 0)).all()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("queries", [DECODE, 150])
@pytest.mark.parametrize("kv_dtype, gain", [(E4M3, 80), (E5M2, 1e4)], ids=str)
@pytest.mark.full_cross(kv_dtype=[E5M2])
def test_fp8_caches_that_use_their_whole_range(target, queries, kv_dtype, gain):
    problem = Attention(target, queries, 333, variant=Variant(BF16, kv_dtype))
    for x in problem.k, problem.v:
        x.copy_(x.float() * gain)
    problem.using(k_scale=1 / gain, v_scale=1 / gain).check()


@pytest.mark.on_cpu(queries=[3])
@row_classes
def test_v_scale_applies_before_the_rounding(target, queries):
    problem = Attention(target, queries, 600)
    problem.v.mul_(16).round_()
    expectation = problem.expectation()
    problem.v.mul_(2.0**-24)  # Exact but subnormal: an output rounded before scaling has no bits.
    problem.using(v_scale=2.0**24).check(expectation=expectation)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [DECODE, 40])
def test_nan_in_scratch_has_no_effect(target, queries):
    problem = Attention(target, queries, 5000).limited_to(130)  # Most splits are empty.
    with planned(kernel=target, splits=20, merge="kernel"):
        expected = problem.run()
        with poisoned_scratch(mebibytes=32):
            assert_same_bits(problem, problem.run(), expected)
