"""Attention's reference against PyTorch's own operators, with each rule spelled out anew."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from flashinfer_lite import reference
from tests.support.checking import F64, assert_no_faults, mismatch

HEADS, KV_HEADS, DIM = 6, 2, 16
LENGTHS = pytest.mark.parametrize("queries, keys", [(1, 9), (5, 13), (7, 7), (9, 4)])


@pytest.fixture(autouse=True)
def seeded_and_chunked(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(reference._attention, "_LOGITS_PER_CHUNK", 200)


def randn(*shape):
    return torch.randn(shape, dtype=F64)


def qkv(queries, keys):
    return randn(queries, HEADS, DIM), randn(keys, KV_HEADS, DIM), randn(keys, KV_HEADS, DIM)


def attend(*tensors, **options):
    return reference.attention(*tensors, **options, dtype=F64)


def sdpa(q, k, v, mask=None, scale=None):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out.transpose(0, 1)


def logits(q, k):
    return torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(HEADS // KV_HEADS, 1)) / DIM**0.5


def table(rule, queries, keys):
    """`rule(position, key)` for each query and key."""
    return torch.tensor([[rule(p, j) for j in range(keys)] for p in range(keys - queries, keys)])


@LENGTHS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [-1, 0, 3])
def test_ranges_and_lse(queries, keys, causal, window):
    q, k, v = qkv(queries, keys)
    mask = table(
        lambda p, j: (j <= p or not causal) and (j >= p - window or window < 0), queries, keys
    )
    out, lse = attend(q, k, v, causal=causal, window_left=window)
    assert_close(out, sdpa(q, k, v, mask))
    assert_close(lse, logits(q, k).masked_fill(~mask, -math.inf).logsumexp(-1).T / math.log(2))


@LENGTHS
@pytest.mark.parametrize("right", [0, 2, 2**31 - 1])
def test_a_right_window_narrows_causal_and_masks(queries, keys, right):
    q, k, v = qkv(queries, keys)
    window = table(lambda p, j: j <= p + right, queries, keys)
    causal, mask = table(lambda p, j: j <= p, queries, keys), torch.rand(queries, keys) < 0.6
    for options, visible in ({}, True), ({"causal": True}, causal), ({"custom_mask": mask}, mask):
        out, _ = attend(q, k, v, window_right=right, **options)
        assert_close(out, sdpa(q, k, v, window & visible))


@LENGTHS
@pytest.mark.parametrize("mode", ["NONE", "ALIBI"])
def test_given_slopes_replace_the_computed_ones(queries, keys, mode):
    (q, k, v), slopes = qkv(queries, keys), randn(HEADS)
    bias = slopes[:, None, None] * table(lambda p, j: j - p, queries, keys)
    out, _ = attend(q, k, v, alibi_slopes=slopes, pos_encoding_mode=mode)
    assert_close(out, sdpa(q, k, v, bias))


@LENGTHS
def test_masks_replace_causal_and_keep_the_window(queries, keys):
    q, k, v = qkv(queries, keys)
    mask = torch.rand(queries, keys) < 0.6
    number = sum(bit << place for place, bit in enumerate(mask.flatten().tolist()))
    packed = torch.tensor(list(number.to_bytes(-(-mask.numel() // 8), "little")), dtype=torch.uint8)
    expected = sdpa(q, k, v, mask & table(lambda p, j: j >= p - 4, queries, keys))
    for masks in [{"custom_mask": mask}, {"packed_custom_mask": packed}]:
        assert_close(attend(q, k, v, causal=True, window_left=4, **masks)[0], expected)


def test_decode_in_head_major_layout():
    q, k, v = qkv(1, 9)
    out, lse = attend(q[0], k.transpose(0, 1), v.transpose(0, 1), kv_layout="HND")
    assert_close(out, sdpa(q, k, v)[0])
    assert lse.shape == (HEADS,)


def test_all_scales_multiply():
    q, k, v = qkv(5, 13)
    per_q, per_k, per_v = randn(HEADS), randn(KV_HEADS), randn(KV_HEADS)
    scalars = {"sm_scale": 0.3, "q_scale": -2.0, "k_scale": torch.tensor(0.25), "v_scale": 3.0}
    out, _ = attend(q, k, v, scale_q=per_q, scale_k=per_k, scale_v=per_v, **scalars)
    scaled = q * per_q[:, None] * -2, k * per_k[:, None] / 4, v * per_v[:, None] * 3
    assert_close(out, sdpa(*scaled, scale=0.3))


@LENGTHS
def test_alibi_is_added_after_the_soft_cap(queries, keys):
    q, k, v = qkv(queries, keys)
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])
    alibi = slopes[:, None, None] * table(lambda p, j: j - p, queries, keys)
    expected = 1.5 * torch.tanh(logits(q, k) / 1.5) + alibi
    out, lse = attend(q, k, v, logits_soft_cap=1.5, pos_encoding_mode="ALIBI")
    assert_close(out, sdpa(q * 0, k, v, expected))
    assert_close(lse, expected.logsumexp(-1).T / math.log(2))


@LENGTHS
@pytest.mark.parametrize("theta, scale", [(None, None), (5e5, 4.0)])
def test_rope_is_a_complex_rotation(queries, keys, theta, scale):
    def rotate(x, first):
        rates = [(theta or 1e4) ** (-2 * d / DIM) / (scale or 1) for d in range(DIM // 2)]
        angles = torch.outer(torch.arange(first, keys), torch.tensor(rates, dtype=F64))
        rotated = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[:, None])
        return torch.cat([rotated.real, rotated.imag], -1)

    q, k, v = qkv(queries, keys)
    out, _ = attend(q, k, v, pos_encoding_mode="ROPE_LLAMA", rope_theta=theta, rope_scale=scale)
    assert_close(out, sdpa(rotate(q, keys - queries), rotate(k, 0), v))


def test_a_sink_is_a_key_without_a_value():
    q, k, v = qkv(5, 13)
    sinks = randn(HEADS)
    expected = torch.cat([logits(q, k), sinks[:, None, None].expand(-1, 5, 1)], -1)
    one_more = (0, 0, 0, 0, 0, 1)
    out, lse = attend(q, k, v, sinks=sinks)
    assert_close(out, sdpa(q * 0, F.pad(k, one_more), F.pad(v, one_more), expected))
    assert_close(lse, expected.logsumexp(-1).T / math.log(2))


@pytest.mark.parametrize("length", [0, 3, 13])
def test_kv_len_is_a_slice(length):
    q, k, v = qkv(5, 13)
    k[length:] = v[length:] = math.nan
    out, lse = attend(q, k, v, causal=True, kv_len=torch.tensor(length))
    assert_close((out, lse), attend(q, k[:length], v[:length], causal=True))
    blind = max(0, 5 - length)
    assert (out[:blind] == 0).all() and lse[:blind].isneginf().all()


def test_merged_parts_are_the_attention_over_all_keys():
    q, k, v = qkv(5, 13)
    states = [attend(q, k[a:b], v[a:b]) for a, b in itertools.pairwise([0, 4, 4, 13])]
    outs, lses = (torch.stack(parts, 1) for parts in zip(*states, strict=True))
    outs[:, 1] = math.nan
    assert_close(reference.merge_states(outs, lses, dtype=F64), attend(q, k, v))


def test_the_absorbed_reference_is_attention_over_expanded_keys():
    q, q_pe = torch.randn(3, 4, 128, dtype=F64), torch.randn(3, 4, 64, dtype=F64)
    ckv, kpe = torch.randn(50, 512, dtype=F64), torch.randn(50, 64, dtype=F64)
    up_k, up_v = torch.randn(2, 4, 128, 512, dtype=F64) / 512**0.5
    k, v = (torch.einsum("nc,hdc->nhd", ckv, up) for up in (up_k, up_v))
    k = torch.cat([k, kpe[:, None].expand(-1, 4, -1)], -1)
    expanded = reference.attention(torch.cat([q, q_pe], -1), k, v, causal=True, dtype=F64)

    latent, lse = reference.mla_attention(
        *(torch.einsum("mhd,hdc->mhc", q, up_k), q_pe, ckv[None], kpe[None]),
        block_tables=torch.tensor([[0]]),
        kv_lens=torch.tensor([50]),
        sm_scale=192**-0.5,
        causal=True,
        dtype=F64,
    )
    absorbed = torch.einsum("mhc,hdc->mhd", latent, up_v), lse
    assert_no_faults("MLA", *map(mismatch, ("out", "lse"), absorbed, expanded, (1e-12, 1e-12)))
