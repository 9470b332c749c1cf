"""Attention for many query tokens: a prompt, or a chunk appended to a cache."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _native, _ops
from .adapters.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    fmha_v2_prefill_deepseek,
    trtllm_batch_context_with_kv_cache,
)

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "fmha_v2_prefill_deepseek",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
]


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: float | Tensor | None = None,
    scale_k: float | Tensor | None = None,
    scale_v: float | Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | Tensor | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    kv_len: Tensor | None = None,
    sinks: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of M query tokens over N keys. Query i is at position p = i + N - M.

    Each scale is a float, or a float32 tensor that the kernel reads on the device, and all that
    are given apply. A query that sees no key gets an output of 0 and a log-sum-exp of -inf.

    Args:
        q: `[M, Hq, D]`, fp16, bf16 or fp8 (e4m3 or e5m2). Hq is a multiple of Hkv.
        k: `[N, Hkv, D]` or `[Hkv, N, D]`, of q's type, or fp8 under a 16-bit q. Only the last
            stride must be 1.
        v: Like k, with strides of its own. Its head dim is D, or 128 when D is 192.
        scale_q: Multiplies the logits. One value, or `[Hq]`.
        scale_k: Multiplies the logits. One value, or `[Hkv]`.
        scale_v: Multiplies the output before it is rounded. One value, or `[Hkv]`.
        o_dtype: The output's type, fp16 or bf16. Defaults to that of `out`, or else of q. An fp8
            q needs this or `out`.
        custom_mask: Bool `[M, N]`, where True keeps a key. It replaces `causal`.
        packed_custom_mask: The mask as uint8, with bit `i * N + j` in little bit order. Give
            one mask at most. With `kv_len`, a mask still spans all of k.
        causal: Attend to keys j <= p only.
        kv_layout: "NHD" or "HND", the order of the axes of k and v.
        pos_encoding_mode: "NONE", "ROPE_LLAMA" (rotates q and k on the fly) or "ALIBI".
        use_fp16_qk_reduction: Accepted for compatibility, with no effect.
        sm_scale: Multiplies the logits. Defaults to `1 / sqrt(D)`.
        window_left: Attend to keys j >= p - window_left only. -1 is off. It does not imply causal.
        logits_soft_cap: c in `c * tanh(logit / c)`. None or 0 is off.
        rope_scale: Divides the RoPE angles. Defaults to 1.
        rope_theta: The base of the RoPE frequencies. Defaults to 1e4.
        backend: Accepted for compatibility. The planner chooses the kernel.
        return_lse: Return the log-sum-exp too.
        kv_cache_sf: Must be None: block-scaled caches are not supported.
        k_scale: Multiplies the logits. One value.
        v_scale: Multiplies the output before it is rounded. One value.
        out: A contiguous tensor to receive the output.
        lse: A contiguous tensor to receive the log-sum-exp, whatever `return_lse` says.
        kv_len: An int32 or int64 device scalar. Only that many leading keys count, and it is the
            N in p. A mask keeps a column for every key of k.
        sinks: `[Hq]` unscaled natural-log logits that join the softmax and have no value.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.

    Returns:
        The output `[M, Hq, Dv]`; with `return_lse`, that and the base-2 float32 log-sum-exp
        `[M, Hq]`.
    """
    if kv_cache_sf is not None:
        raise ValueError(
            f"kv_cache_sf is a {type(kv_cache_sf).__name__}; expected None, as block-scaled caches "
            "are not supported (scale_k and scale_v take a scale per head)"
        )
    binding = _ops if is_dynamo_compiling() or is_exporting() else _native
    return binding.attention(
        False, q, k, v, kv_layout, pos_encoding_mode, causal, window_left, logits_soft_cap,
        sm_scale, None, k_scale, v_scale, scale_q, scale_k, scale_v, rope_scale, rope_theta,
        custom_mask, packed_custom_mask, kv_len, sinks, o_dtype, return_lse, out, lse, enable_pdl,
    )  # fmt: skip


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)
single_prefill_with_kv_cache_return_lse.__doc__ = (
    "`single_prefill_with_kv_cache` with `return_lse=True`: returns the output and the log-sum-exp."
)
