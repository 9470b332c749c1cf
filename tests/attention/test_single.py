"""Decode and prefill against the reference: every option, type, head dim and layout."""

import math

import pytest
import torch

import flashinfer_lite
from tests.attention.problems import (
    ALIBI,
    DECODE,
    DEFAULT,
    ROPE,
    ROW_CLASSES,
    Attention,
    Variant,
    pack_bits,
)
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

# Each takes the problem, which has 8 query heads and 2 KV heads, and gives its options.
OPTIONS = {
    "window": lambda p: {"window_left": 100},
    "window of one": lambda p: {"window_left": 0},
    "soft cap": lambda p: {"logits_soft_cap": 1.5},
    "wide soft cap": lambda p: {"logits_soft_cap": 30.0, "sm_scale": 0.5},
    "alibi": lambda p: ALIBI,
    "alibi after cap": lambda p: ALIBI | {"logits_soft_cap": 2, "k_scale": 2, "window_left": 200},
    "slopes": lambda p: {"alibi_slopes": p.tensor(torch.rand(8) / 16)},
    "rope": lambda p: ROPE,
    "rope theta and scale": lambda p: ROPE | {"rope_theta": 5e5, "rope_scale": 8.0},
    "rope cap and window": lambda p: ROPE | {"logits_soft_cap": 2.0, "window_left": 77},
    "sinks": lambda p: {"sinks": p.tensor(SINKS), "sm_scale": 0.05, "v_scale": 2.0},
    "16-bit sinks": lambda p: {"sinks": p.tensor(SINKS, F16)},
    "uncapped sinks": lambda p: {"sinks": p.tensor(SINKS, BF16), "logits_soft_cap": 2.0},
    "float scales": lambda p: {"sm_scale": 0.3, "k_scale": 0.25, "v_scale": 0.5},
    "tensor scales": lambda p: {
        "sm_scale": p.tensor(0.3),
        "k_scale": p.tensor([0.25]),
        "v_scale": p.tensor([[3.0]]),
    },
    "zero scale": lambda p: {"sm_scale": 0.0, "window_left": 100},
    "zero tensor scale": lambda p: {"k_scale": p.tensor(0.0), "window_left": 100},
    "zero v scale": lambda p: {"v_scale": 0.0},
    "negative scales": lambda p: {"sm_scale": -0.1, "v_scale": -2.0, "window_left": 100},
    "negative tensor scale": lambda p: {"k_scale": p.tensor(-1.5), "window_left": 100},
    "negative scale and alibi": lambda p: ALIBI | {"k_scale": -1.0, "logits_soft_cap": 3.0},
    "zero scale and alibi": lambda p: ALIBI | {"sm_scale": 0.0},
}
PREFILL_OPTIONS = {
    "causal": lambda p: {"causal": True},
    "causal window": lambda p: {"causal": True, "window_left": 64},
    "right window": lambda p: {"window_right": 1 if p.queries > 2 else 0},
    "mask and right window": lambda p: {"custom_mask": p.mask(), "causal": True, "window_right": 1},
    "causal alibi": lambda p: ALIBI | {"causal": True},
    "causal rope": lambda p: ROPE | {"causal": True},
    "mask": lambda p: {"custom_mask": p.mask()},
    "sparse mask": lambda p: {"custom_mask": p.mask(0.003)},
    "mask replaces causal": lambda p: {"custom_mask": p.mask(), "causal": True, "window_left": 50},
    "mask and rope": lambda p: ROPE | {"custom_mask": p.mask(), "sinks": p.tensor(SINKS)},
    "mask and negative scale": lambda p: {"custom_mask": p.mask(), "sm_scale": -0.1},
    "transposed mask": lambda p: {"custom_mask": placed(p.mask(), (1, p.queries + 1), 1)},
    "expanded mask": lambda p: {"custom_mask": p.mask()[:1].expand(p.queries, -1)},
    "packed mask": lambda p: {"packed_custom_mask": placed(pack_bits(p.mask()), offset=1)},
    "float head scales": lambda p: {"scale_q": 0.5, "scale_k": 3.0, "scale_v": 0.7},
    "per-head scales": lambda p: {
        "scale_q": p.tensor([0.5, -1, 0, 2, 1.5, 0.1, -0.3, 1]),
        "scale_k": p.tensor([1.25, -0.5]),
        "scale_v": p.tensor([0.5, -3]),
        "causal": True,
    },
    "all scales multiply": lambda p: {
        "sm_scale": p.tensor(0.2),
        "scale_q": p.tensor([0.5]),
        "scale_k": p.tensor([2, 3]),
        "k_scale": p.tensor(0.4),
        "scale_v": p.tensor([2, 0.5]),
        "v_scale": p.tensor(0.7),
    },
    "output type": lambda p: {"o_dtype": BF16},
}


def check_takes_effect(problem, options):
    __tracebackhide__ = True
    plain, _ = problem.run()
    out, _ = problem.using(**options(problem)).check()
    assert not torch.equal(bits(out), bits(plain))


@pytest.mark.on_cpu(queries=[DECODE, 3])
@pytest.mark.parametrize("queries", ROW_CLASSES)
@pytest.mark.parametrize("option", OPTIONS)
def test_option(target, option, queries):
    check_takes_effect(Attention(target, queries, 333), OPTIONS[option])


@pytest.mark.on_cpu(queries=[4])
@pytest.mark.parametrize("queries", [2, 4, 150])
@pytest.mark.parametrize("option", PREFILL_OPTIONS)
def test_prefill_option(target, option, queries):
    check_takes_effect(Attention(target, queries, 333), PREFILL_OPTIONS[option])


def test_decode_q_scale(target):
    for options in (lambda p: {"q_scale": 2.5}), (lambda p: {"q_scale": p.tensor(-2.5)}):
        check_takes_effect(Attention(target, DECODE, 333), options)


@pytest.mark.on_cpu(heads=[(6, 1)])
@pytest.mark.parametrize(
    "heads",
    [(1, 1), (32, 32), (6, 1), (28, 4), (16, 2), (18, 2), (64, 4), (17, 1), (71, 1), (260, 2)],
    ids=str,
)
def test_groups(target, heads):
    for options in {}, ALIBI:
        Attention(target, DECODE, 200, heads, **options).check()
        for queries in 1, 2, 19:
            Attention(target, queries, 129, heads, causal=True, **options).check()


def variants(*rows):
    """Parametrises over rows of a variant, its numbers of queries, and any for the full cross."""
    cases = []
    for variant, counts, *others in rows:
        cases += [(variant, queries) for queries in counts]
        cases += [pytest.param(variant, n, marks=pytest.mark.full_cross) for n in others]
    return pytest.mark.parametrize("variant, queries", cases, ids=str)


FEW_AND_MANY = [DECODE, 150]


def check_variant(target, variant, queries, **options):
    __tracebackhide__ = True
    if variant.kv_dtype.itemsize == 1:
        options |= {"k_scale": 0.25, "v_scale": 0.5, "sm_scale": 4 * variant.dim**-0.5}
    Attention(target, queries, 5, variant=variant, **options).check()
    options |= {"kv_layout": "HND"} | ({} if queries is DECODE else {"causal": True})
    Attention(target, queries, 700, variant=variant, **options).limited_to(601).check()


@pytest.mark.on_cpu(queries=[DECODE])
@variants(
    (DEFAULT, ROW_CLASSES),
    (Variant(BF16, BF16), ROW_CLASSES),
    (Variant(F16, E4M3), ROW_CLASSES),
    (Variant(F16, E5M2), FEW_AND_MANY),
    (Variant(BF16, E4M3), ROW_CLASSES),
    (Variant(BF16, E5M2), [], DECODE, 150),
    (Variant(dim=8), FEW_AND_MANY),
    (Variant(dim=64), ROW_CLASSES),
    (Variant(dim=72), FEW_AND_MANY),
    (Variant(BF16, BF16, 96), [DECODE], 150),
    (Variant(dim=136), [3, 150]),
    (Variant(BF16, BF16, 192), FEW_AND_MANY),
    (Variant(dim=256), ROW_CLASSES),
    (Variant(dim=512), ROW_CLASSES),
    (Variant(F16, E5M2, 16), [DECODE], 150),
    (Variant(BF16, E4M3, 64), [], DECODE),
    (Variant(F16, E4M3, 80), [3, 150]),
    (Variant(F16, E4M3, 192), [DECODE], 150),
    (Variant(BF16, E4M3, 256), [DECODE], 150),
    (Variant(F16, E5M2, 512), [DECODE]),
)
def test_types_and_head_dims(target, variant, queries):
    check_variant(target, variant, queries)


@pytest.mark.on_cpu(queries=[3])
@variants(
    (DEFAULT, ROW_CLASSES),
    (Variant(BF16, BF16), [DECODE], 150),
    (Variant(F16, E4M3), [DECODE], 150),
    (Variant(BF16, E5M2), [3, 150]),
    (Variant(dim=8), [DECODE]),
    (Variant(BF16, BF16, 64), [], DECODE),
    (Variant(dim=72), FEW_AND_MANY),
    (Variant(dim=80), [], 3),
    (Variant(F16, E4M3, 80), [DECODE], 150),
    (Variant(dim=192), [DECODE]),
    (Variant(dim=256), [DECODE], 150),
    (Variant(dim=512), [DECODE]),
)
def test_rope_types_and_head_dims(target, variant, queries):
    check_variant(target, variant, queries, **ROPE)


@pytest.mark.gpu
@variants((Variant(BF16, E4M3), [DECODE], 150), (Variant(BF16, BF16, 256), [150]))
def test_modifier_types_and_head_dims(target, variant, queries):
    check_variant(target, variant, queries, logits_soft_cap=2.0, **ALIBI)


@pytest.mark.on_cpu(queries=[3])
@variants((Variant(BF16, BF16), [3, 150]), (Variant(BF16, E4M3), [3]))
def test_fp16_output_of_bf16_queries(target, variant, queries):
    Attention(target, queries, 333, variant=variant, o_dtype=F16).check()


def fused_qkv(p):
    p.q = placed(p.q, (6144, 128, 1)[-p.q.dim() :])
    p.k, p.v = placed(torch.stack([p.k, p.v], 1)).unbind(1)


def halves_of_a_row(p):
    p.k, p.v = placed(torch.cat([p.k, p.v], -1)).chunk(2, -1)


def different_strides(p):
    p.q = placed(p.q, (136, 136 * (p.queries or 1), 1)[-p.q.dim() :], 8)
    p.k = placed(p.k, (144, 144 * p.keys, 1), 16)
    p.v = placed(p.v, (1024, 160, 1), 48)


def expanded_heads(p):
    p.q = p.q[..., :1, :].expand_as(p.q)
    p.k, p.v = p.k[:, :1].expand_as(p.k), p.v[:, :1].expand_as(p.v)


def expanded_tokens(p):
    p.q, p.k = p.q[:1].expand_as(p.q), p.k[:1].expand_as(p.k)


def expanded_values(p):
    p.v = p.v[:1].expand_as(p.v)


def keys_as_values(p):
    p.v = p.k


@pytest.mark.on_cpu(variant=[DEFAULT], queries=[4])
@variants((DEFAULT, [DECODE, 4, 150]), (Variant(F16, E4M3), FEW_AND_MANY))
@pytest.mark.parametrize(
    "lay_out",
    [
        *(fused_qkv, halves_of_a_row, different_strides),
        *(expanded_heads, expanded_tokens, expanded_values, keys_as_values),
    ],
)
def test_strides(target, lay_out, variant, queries):
    problem = Attention(target, queries, 333, (32, 8) if lay_out is fused_qkv else (8, 2), variant)
    lay_out(problem)
    problem.check()


@pytest.mark.parametrize("queries, keys, heads", [(1, 200, 1), (150, 200, 1), (150, 1, 2)])
def test_strides_of_size_one_axes_mean_nothing(target, queries, keys, heads):
    def odd_strides(x):
        strides = [7 if size == 1 else s for size, s in zip(x.shape, x.stride(), strict=True)]
        return x.as_strided(x.shape, strides)

    problem = Attention(target, queries, keys, (heads, heads))
    problem.q, problem.k, problem.v = map(odd_strides, (problem.q, problem.k, problem.v))
    problem.check()


@pytest.mark.on_cpu(offset=[0, 1])
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("strides, offset", [(None, 1), (None, 3), ((1100, 132, 1), 0)], ids=str)
def test_unaligned_rows_work_or_raise(target, name, strides, offset):
    problem = Attention(target, 40, 100)
    setattr(problem, name, placed(getattr(problem, name), strides, offset))
    try:
        problem.check()
    except ValueError as error:
        assert name in str(error).replace("'", " ").split() and "16" in str(error)


@pytest.mark.parametrize("queries", [DECODE, 150])
def test_what_is_returned(device, queries):
    problem = Attention(device, queries, 333)
    different_strides(problem)
    tensors, expected = (problem.q, problem.k, problem.v), problem.check()
    fresh = problem.run()
    assert all(x.is_contiguous() for x in fresh) and [x.dtype for x in fresh] == [F16, F32]
    assert_same_bits("allocated outputs", fresh, expected)

    out, lse = (poisoned(x.shape, x.dtype, device) for x in expected)
    assert problem.function(*tensors, out=out, lse=lse) is out
    assert_same_bits("an lse that is not returned", (out, lse), expected)
    assert [id(x) for x in problem.run(out=out, lse=lse)] == [id(out), id(lse)]
    assert_same_bits("no lse", [problem.function(*tensors)], expected[:1])


def test_out_sets_the_output_type(device):
    problem = Attention(device, 150, 333)
    out = poisoned(problem.q.shape, BF16, device)
    assert_same_bits("bf16 out", problem.run(out=out), problem.run(o_dtype=BF16))


def test_hints_and_off_values_change_nothing(device):
    shared = {"logits_soft_cap": 0, "window_left": 2**40, "rope_theta": 5.0, "enable_pdl": False}
    shared["window_right"] = 2**40
    decode, prefill = Attention(device, DECODE, 333), Attention(device, 150, 333)
    assert_same_bits("decode", decode.run(use_tensor_cores=True, **shared), decode.run())
    with_hints = flashinfer_lite.single_prefill_with_kv_cache_return_lse(
        prefill.q, prefill.k, prefill.v, backend="fa2", use_fp16_qk_reduction=True, **shared
    )
    assert_same_bits("prefill", with_hints, prefill.run())
