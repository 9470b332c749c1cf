"""The signatures, and bad arguments: a clear error that names the argument, and nothing written."""

import inspect
import math

import pytest
import torch

import flashinfer_lite
from tests.support.bad_arguments import assert_refused, changed, every_other_column, zeros
from tests.support.calls import CALLS
from tests.support.checking import BF16, E4M3, E5M2, F16, F32, F64, assert_same_bits, bits, describe

ATTENTION_EXTRAS = (
    "*, out=None, lse=None, kv_len=None, sinks=None, window_right=-1, alibi_slopes=None, "
)
ATTENTION_EXTRAS += "enable_pdl=None, batch_invariant=False"
ROPE_FAMILIES = {
    "rope": "rope_scale=1, rope_theta=10000.0",
    "llama31_rope": "rope_scale=8, rope_theta=500000.0, low_freq_factor=1, high_freq_factor=4, "
    "old_context_len=8192",
}
RANDOMNESS = "deterministic=True, generator=None, check_nan=False, seed=None, offset=None"
BOTH_FILTERS = f"top_k, top_p, indices=None, filter_apply_order='top_k_first', {RANDOMNESS}"
SIGNATURES = {
    "single_decode_with_kv_cache": "q, k, v, kv_layout='NHD', pos_encoding_mode='NONE', "
    "use_tensor_cores=False, q_scale=None, k_scale=None, v_scale=None, window_left=-1, "
    "logits_soft_cap=None, sm_scale=None, rope_scale=None, rope_theta=None, return_lse=False, "
    + ATTENTION_EXTRAS,
    "single_prefill_with_kv_cache": "q, k, v, scale_q=None, scale_k=None, scale_v=None, "
    "o_dtype=None, custom_mask=None, packed_custom_mask=None, causal=False, kv_layout='NHD', "
    "pos_encoding_mode='NONE', use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, "
    "logits_soft_cap=None, rope_scale=None, rope_theta=None, backend='auto', return_lse=False, "
    "kv_cache_sf=None, k_scale=None, v_scale=None, " + ATTENTION_EXTRAS,
    "rmsnorm": "input, weight, eps=1e-06, out=None, enable_pdl=None, *, backend='auto'",
    "gemma_rmsnorm": "input, weight, eps=1e-06, out=None, enable_pdl=None",
    "fused_add_rmsnorm": "input, residual, weight, eps=1e-06, enable_pdl=None",
    "gemma_fused_add_rmsnorm": "input, residual, weight, eps=1e-06, enable_pdl=None",
    "rmsnorm_quant": "out, input, weight, scale, eps=1e-06, enable_pdl=None",
    "fused_add_rmsnorm_quant": "out, input, residual, weight, scale, eps=1e-06, enable_pdl=None",
    "layernorm": "input, gemma, beta, eps=1e-06",
    "layernorm_quant": "out, input, gemma, beta, scale, eps=1e-06, enable_pdl=None",
    "merge_state": "v_a, s_a, v_b, s_b",
    "merge_state_in_place": "v, s, v_other, s_other, mask=None",
    "merge_states": "v, s",
    **{
        f"apply_{family}{form}{place}": f"q, k, {positions}, rotary_dim=None, "
        f"interleave=False, {rest}"
        for family, rest in ROPE_FAMILIES.items()
        for form, positions in {"": "indptr, offsets", "_pos_ids": "pos_ids"}.items()
        for place in ("", "_inplace")
    },
    **dict.fromkeys(
        ["apply_rope_with_cos_sin_cache", "apply_rope_with_cos_sin_cache_inplace"],
        "positions, query, key, head_size, cos_sin_cache, is_neox=True",
    ),
    "append_paged_kv_cache": "append_key, append_value, batch_indices, positions, paged_kv_cache, "
    "kv_indices, kv_indptr, kv_last_page_len, kv_layout='NHD'",
    "append_paged_mla_kv_cache": "append_ckv, append_kpe, batch_indices, positions, ckv_cache, "
    "kpe_cache, kv_indices, kv_indptr, kv_last_page_len",
    "get_batch_indices_positions": "append_indptr, seq_lens, nnz, batch_indices=None, "
    "positions=None",
    "get_seq_lens": "kv_indptr, kv_last_page_len, page_size",
    **dict.fromkeys(
        ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"], "input, out=None, enable_pdl=None"
    ),
    "packbits": "x, bitorder='big'",
    "segment_packbits": "x, indptr, bitorder='big'",
    "softmax": "logits, temperature=None, enable_pdl=None, *, batch_invariant=False, "
    "out_dtype=None, out=None",
    **{
        f"{name and name + '_'}sampling_from_probs": f"probs, {name and name + ', '}indices=None, "
        f"{RANDOMNESS}, return_valid=False, *, batch_invariant=False, out=None"
        for name in ("", "top_k", "top_p", "min_p")
    },
    "top_k_top_p_sampling_from_probs": f"probs, {BOTH_FILTERS}, return_valid=False, "
    "top_k_max=None, *, batch_invariant=False, out=None",
    "sampling_from_logits": f"logits, indices=None, {RANDOMNESS}, *, batch_invariant=False, "
    "temperature=None, return_logprob=False, out=None, logprob_out=None",
    "top_k_top_p_sampling_from_logits": f"logits, {BOTH_FILTERS}, top_k_max=None, *, "
    "batch_invariant=False, temperature=None, return_logprob=False, return_kept_logprob=False, "
    "out=None, logprob_out=None, kept_logprob_out=None",
    "top_k_renorm_probs": "probs, top_k, is_deterministic=False",
    "top_p_renorm_probs": "probs, top_p, is_deterministic=False",
    "top_k_mask_logits": "logits, top_k",
    "chain_speculative_sampling": "draft_probs, draft_token_ids, target_probs, "
    "maybe_output_accepted_token_num=None, maybe_output_emitted_draft_token_num=None, "
    "deterministic=True, generator=None, seed=None, offset=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flashinfers(name):
    function = getattr(flashinfer_lite, name)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"
    assert function.__doc__ and all(p.annotation is not p.empty for p in parameters)


# For each call: (argument, its bad value or a function of the arguments, what the error shows).
# The attention calls have q [150, 8, 128] or [8, 128], and 2 KV heads of 600 or 1000 keys.
BAD_ARGUMENTS = {
    "decode cluster": [
        (*changed("q", lambda q: q[None]), "[1, 8, 128]"),
        (*changed("q", lambda q: q.to(E4M3)), "float8_e4m3fn"),
        ("q_scale", zeros(8), "[8]"),
        ("out", zeros(1, 8, 128, dtype=F16), "[1, 8, 128]"),
        ("lse", zeros(1, 8), "[1, 8]"),
        ("kv_len", lambda given: given["kv_len"].float(), "float32"),
    ],
    "prefill warp": [
        (*changed("q", lambda q: q[0]), "[8, 128]"),
        (*changed("q", lambda q: q[:, :7]), "7"),
        (*changed("q", lambda q: q.float()), "float32"),
        (*changed("q", every_other_column), "2"),
        (*changed("q", lambda q: q.to_sparse()), "sparse"),
        (*changed("k", lambda k: k.to(BF16)), "bfloat16"),
        (*changed("k", lambda k: k[..., :64]), "64"),
        (*changed("k", lambda k: k[:, 0]), "[600, 128]"),
        (*changed("k", every_other_column), "2"),
        (*changed("v", lambda v: v.to(E5M2)), "float8_e5m2"),
        (*changed("v", lambda v: v[:599]), "599"),
        (*changed("v", lambda v: v[:, :1]), "1"),
        (*changed("v", lambda v: v[..., :64]), "64"),
        (*changed("v", every_other_column), "2"),
        ("kv_layout", "NDH", "NDH"),
        ("kv_layout", 0, "0"),
        ("pos_encoding_mode", "ROPE", "ROPE"),
        ("window_left", -2, "-2"),
        ("window_left", 1.5, "1.5"),
        ("logits_soft_cap", -1.0, "-1"),
        ("logits_soft_cap", math.nan, "nan"),
        ("logits_soft_cap", zeros(), "tensor"),
        ("rope_scale", 0, "0"),
        ("rope_theta", -5.0, "-5"),
        ("causal", "no", "no"),
        ("sm_scale", math.inf, "inf"),
        ("sm_scale", "0.1", "0.1"),
        ("sm_scale", zeros(dtype=F16), "float16"),
        ("k_scale", zeros(2), "[2]"),
        ("v_scale", zeros(dtype=F64), "float64"),
        ("scale_q", zeros(2), "[2]"),
        ("scale_k", zeros(8), "[8]"),
        ("scale_v", zeros(3), "[3]"),
        ("custom_mask", zeros(150, 600), "float32"),
        ("custom_mask", zeros(600, 150, dtype=torch.bool), "[600, 150]"),
        ("packed_custom_mask", zeros(11249, dtype=torch.uint8), "[11249]"),
        ("packed_custom_mask", zeros(11250, dtype=torch.bool), "bool"),
        ("kv_len", 5, "5"),
        ("kv_len", zeros(2, dtype=torch.int32), "[2]"),
        ("sinks", zeros(2), "[2]"),
        ("sinks", zeros(8, dtype=torch.int32), "int32"),
        ("o_dtype", F32, "float32"),
        ("kv_cache_sf", (1, 2), "tuple"),
        (*changed("out", lambda out: out[:149]), "149"),
        (*changed("out", lambda out: out.float()), "float32"),
        (*changed("out", lambda out: out.repeat(1, 2, 1)[:, :8]), "2048"),
        ("out", lambda given: given["q"], "q"),
        ("lse", zeros(150, 8, dtype=F16), "float16"),
        ("lse", lambda given: zeros(8, 150)(given).T, "contiguous"),
        ("lse", lambda given: given["out"].view(F32).flatten()[:1200].view(150, 8), "out"),
    ],
    "prefill fp8": [
        (*changed("k", lambda k: k.to(F16)), "float16"),
        (*changed("k", lambda k: k.to(E5M2)), "float8_e5m2"),
        (*changed("v", lambda v: v.to(F16)), "float16"),
        ("o_dtype", E4M3, "float8_e4m3fn"),
        ("out", zeros(150, 8, 128, dtype=E4M3), "float8_e4m3fn"),
    ],
    "rmsnorm": [
        (*changed("input", lambda x: x.double()), "float64"),
        (*changed("input", lambda x: x[0, 0]), "[]"),
        (*changed("weight", lambda w: w[:100]), "[100]"),
        (*changed("weight", lambda w: w.to(BF16)), "bfloat16"),
        (*changed("out", lambda out: out[:8]), "[8, 4096]"),
        (*changed("out", lambda out: out.to(E4M3)), "float8_e4m3fn"),
        (*changed("out", lambda out: out[:1].expand(9, -1)), "overlap"),
        ("out", lambda given: given["input"].view(4096, 9).T, "input"),
        ("eps", -1.0, "-1"),
        ("eps", None, "None"),
    ],
    "fused_add_rmsnorm": [
        (*changed("input", lambda x: x[:1].expand(9, -1)), "overlap"),
        (*changed("residual", lambda r: r[:8]), "[8, 4096]"),
        (*changed("residual", lambda r: r.float()), "float32"),
        ("residual", lambda given: given["input"], "input"),
    ],
    "fused_add_rmsnorm_quant": [
        ("out", zeros(9, 4096, dtype=F16), "float16"),
        ("scale", None, "None"),
        ("scale", 0.0, "0"),
        ("scale", zeros(9), "[9]"),
        ("scale", zeros(dtype=F16), "float16"),
    ],
    "layernorm": [
        (*changed("gemma", lambda w: w[:100]), "[100]"),
        (*changed("beta", lambda b: b[:100]), "[100]"),
        (*changed("beta", lambda b: b.float()), "float32"),
    ],
    "merge_state": [
        (*changed("v_a", lambda v: v.double()), "float64"),
        (*changed("s_a", lambda s: s[:8]), "[8, 4]"),
        (*changed("v_b", lambda v: v.to(BF16)), "bfloat16"),
        (*changed("v_b", lambda v: v[..., :64]), "64"),
        (*changed("s_b", lambda s: s.half()), "float16"),
    ],
    "merge_state_in_place": [
        (*changed("s", lambda s: s[:1].expand(9, -1)), "overlap"),
        (*changed("mask", lambda mask: mask[:8]), "[8]"),
        (*changed("mask", lambda mask: mask.int()), "int32"),
    ],
    "merge_states": [
        (*changed("v", lambda v: v[0]), "[2, 4, 128]"),
        (*changed("s", lambda s: s[:, :1]), "[9, 1, 4]"),
    ],
    "apply_llama31_rope_inplace": [
        (*changed("q", lambda q: q.to(E4M3)), "float8_e4m3fn"),
        (*changed("q", lambda q: q[:, :1].expand(-1, 4, -1)), "overlap"),
        (*changed("k", lambda k: k[:12]), "[12, 2, 128]"),
        (*changed("k", lambda k: k[..., :64]), "[13, 2, 64]"),
        (*changed("k", lambda k: k.to(BF16)), "bfloat16"),
        ("k", lambda given: given["q"][:, :2], "q"),
        (*changed("offsets", lambda offsets: offsets[:3]), "[3]"),
        (*changed("indptr", lambda indptr: indptr[:0]), "[0]"),
        *(("rotary_dim", dim, str(dim)) for dim in (130, 63, 0)),
        ("rope_scale", 0, "0"),
        ("rope_theta", math.nan, "nan"),
        ("high_freq_factor", 0.5, "0.5"),
        ("old_context_len", 0, "0"),
    ],
    "apply_rope_pos_ids": [(*changed("pos_ids", lambda ids: ids[:12]), "[12]")],
    "apply_rope_with_cos_sin_cache": [
        *(("head_size", size, str(size)) for size in (0, 96)),
        (*changed("positions", lambda positions: positions.float()), "float32"),
        ("cos_sin_cache", zeros(50, 130), "130"),
        ("cos_sin_cache", zeros(0, 128), "[0, 128]"),
        ("cos_sin_cache", zeros(50, 128, dtype=BF16), "bfloat16"),
    ],
    "rope_append": [
        ("q", None, "q_weight"),
        ("positions", None, "cos_sin_cache"),
        (*changed("v", lambda v: v[:12]), "[12, 2, 128]"),
        (*changed("slots", lambda slots: slots[:12]), "[12]"),
        (*changed("q_weight", lambda w: w[:64]), "[64]"),
        (*changed("k_weight", lambda w: w.float()), "float32"),
        (*changed("k_cache", lambda cache: cache[:, :, :1]), "[3, 16, 1, 128]"),
        (*changed("k_cache", lambda cache: cache.to(BF16)), "bfloat16"),
        (*changed("v_cache", lambda cache: cache[:2]), "[2, 16, 2, 128]"),
        (*changed("v_cache", lambda cache: cache.to(E4M3)), "float8_e4m3fn"),
        ("v_cache", lambda given: given["k_cache"], "k_cache"),
        ("k_scale", 0.5, "fp8"),
        ("eps", -1.0, "-1"),
        ("kv_layout", "NDH", "NDH"),
    ],
    "rope_append fp8": [("k_scale", 0.0, "0"), ("v_scale", zeros(3), "[3]")],
    "append_paged_kv_cache": [
        (*changed("append_value", lambda v: v.float()), "float32"),
        (*changed("paged_kv_cache", lambda cache: cache[:, :1]), "[7, 1, 16, 2, 128]"),
        (*changed("paged_kv_cache", lambda cache: (cache[:, 0],)), "pair"),
        (*changed("batch_indices", lambda indices: indices[:3]), "[3]"),
        (*changed("kv_last_page_len", lambda lengths: lengths[:3]), "[3]"),
    ],
    "append_paged_mla_kv_cache": [(*changed("kpe_cache", lambda c: c[..., :32]), "[7, 16, 32]")],
    "get_batch_indices_positions outputs": [
        ("nnz", -1, "-1"),
        (*changed("seq_lens", lambda lengths: lengths[:3]), "[3]"),
        (*changed("positions", lambda positions: positions[:3]), "[3]"),
    ],
    "get_seq_lens": [("page_size", 0, "0")],
    "gelu_and_mul": [
        (*changed("input", lambda x: x[:, 1:]), "[9, 2047]"),
        (*changed("input", lambda x: x[0, 0]), "[]"),
        (*changed("out", lambda out: out[:8]), "[8, 1024]"),
        (*changed("out", lambda out: out.float()), "float32"),
        ("out", lambda given: given["input"][:, 1:1025], "input"),
    ],
    "segment_packbits": [
        ("bitorder", "middle", "middle"),
        (*changed("x", lambda x: x[None]), "[1, 4097]"),
    ],
    "softmax": [
        (*changed("logits", lambda x: x[:, :0]), "[3, 0]"),
        (*changed("logits", lambda x: x.double()), "float64"),
        (*changed("out", lambda out: out.to(BF16)), "bfloat16"),
        ("out_dtype", F16, "torch.float16"),
        ("temperature", -1.0, "-1"),
        ("temperature", math.inf, "inf"),
    ],
    "top_k_top_p_sampling_from_logits": [
        (*changed("logits", lambda x: x[None]), "[1, 3, 8192]"),
        (*changed("indices", lambda indices: indices[None]), "[1, 5]"),
        ("top_k", 2.5, "2.5"),
        ("top_k", zeros(5, dtype=torch.int32), "[5]"),
        (*changed("top_k", lambda k: k.float()), "float32"),
        ("top_p", -0.5, "-0.5"),
        ("top_p", math.nan, "nan"),
        ("temperature", zeros(3), "[3]"),
        ("filter_apply_order", "top_p_first", "top_p_first"),
        ("seed", None, "offset"),
        ("seed", zeros(3, dtype=torch.int64), "[3]"),
        ("generator", lambda given: torch.Generator(given["logits"].device), "seed"),
        (*changed("out", lambda out: out[:3]), "[3]"),
        (*changed("logprob_out", lambda out: out.half()), "float16"),
    ],
    "min_p_sampling_from_probs": [("min_p", -0.5, "-0.5")],
    "chain_speculative_sampling": [
        (*changed("target_probs", lambda probs: probs[:, :4]), "[3, 4, 1000]"),
        (*changed("target_probs", lambda probs: probs.half()), "float16"),
        (*changed("draft_token_ids", lambda ids: ids[:, :3]), "[3, 3]"),
        (*changed("maybe_output_accepted_token_num", lambda counts: counts[:2]), "[2]"),
    ],
}


@pytest.mark.parametrize(
    "name, argument, value, shown",
    [
        pytest.param(name, *row, id=f"{name}-{row[0]}-{row[2]}")
        for name, rows in BAD_ARGUMENTS.items()
        for row in rows
    ],
)
def test_bad_argument(device, name, argument, value, shown):
    call = CALLS[name](device)
    value = value(call.arguments) if callable(value) else value
    assert_refused(call, {argument: value}, argument, shown)


@pytest.mark.parametrize(
    "dim, value_dim, kv_dtype",
    [(100, 100, F16), (264, 264, F16), (1024, 1024, F16), (72, 72, E4M3), (256, 128, F16)],
    ids=describe,
)
def test_unsupported_head_dims(dim, value_dim, kv_dtype):
    tensors = {
        "q": torch.zeros(8, dim, dtype=F16),
        "k": torch.zeros(5, 2, dim, dtype=kv_dtype),
        "v": torch.zeros(5, 2, value_dim, dtype=kv_dtype),
    }
    assert_refused(CALLS["decode"]("cpu"), tensors, "head dim", str(value_dim))


@pytest.mark.parametrize("length", [-1, 1001])
def test_kv_len_outside_a_cpu_cache(length):
    call = CALLS["decode cluster"]("cpu")
    assert_refused(call, {"kv_len": torch.tensor(length)}, "kv_len", str(length), "1000")


def test_two_masks():
    mask = torch.ones(150, 300, dtype=torch.bool)
    assert_refused(CALLS["prefill packed"]("cpu"), {"custom_mask": mask}, "custom_mask", "both")


def test_a_freed_storage(device):
    call = CALLS["rmsnorm"](device)
    weight = call.arguments["weight"].clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has had its storage freed"):
        call.function(call.arguments["input"], weight)


@pytest.mark.parametrize("name", CALLS)
def test_autograd_hears_of_every_write(device, name):
    call = CALLS[name](device).copy()
    before = {argument: (x.clone(), x._version) for argument, x in call.tensors.items()}
    call()
    for argument, x in call.tensors.items():
        old, version = before[argument]
        assert (x._version > version) == (not torch.equal(bits(x), bits(old))), argument


def test_o_dtype_must_agree_with_out():
    assert_refused(CALLS["prefill warp"]("cpu"), {"o_dtype": BF16}, "out", "float16", "bfloat16")


@pytest.mark.parametrize("name", CALLS)
def test_every_tensor_is_checked_for_its_kind_and_device(device, name):
    call, elsewhere = CALLS[name](device), "cpu" if device == "cuda" else "meta"
    required = inspect.signature(call.function).parameters
    for argument, x in call.tensors.items():
        if len(call.tensors) > 1 or device == "cpu":  # A lone tensor chooses the call's device.
            assert_refused(call.copy(), {argument: x.to(elsewhere)}, argument, elsewhere)
        annotation = str(required[argument].annotation)
        shown = "int" if "tuple" in annotation else "list"  # A list may stand for a pair.
        assert_refused(call.copy(), {argument: [1, 2]}, argument, shown)
        if required[argument].default is inspect.Parameter.empty and "None" not in annotation:
            assert_refused(call.copy(), {argument: None}, argument, "None")


@pytest.mark.parametrize("name", CALLS)
def test_activations_may_not_require_grad_but_parameters_may(device, name):
    call = CALLS[name](device)
    expected = call.copy()()
    parameters = {"weight", "gemma", "beta", "sinks", "alibi_slopes", "bias", "norm_weight"}
    parameters |= {"q_weight", "k_weight", "cos_sin_cache", "top_p", "min_p", "temperature"}
    for argument, x in call.tensors.items():
        tracked = {argument: x.clone().requires_grad_(x.is_floating_point())}
        if argument in parameters or "scale" in argument:
            copy = call.copy()
            copy.arguments |= tracked
            assert_same_bits(argument, copy(), expected)
        elif x.is_floating_point():
            assert_refused(call.copy(), tracked, argument, "grad")
