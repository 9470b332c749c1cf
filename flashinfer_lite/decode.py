"""Attention for one new token."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _native, _ops
from .adapters.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    trtllm_batch_decode_with_kv_cache,
)

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
]


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | Tensor | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    kv_len: Tensor | None = None,
    sinks: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of one query token, at position N - 1, over N cached keys.

    Each scale is a float, or a one-element float32 tensor that the kernel reads on the device.

    Args:
        q: `[Hq, D]`, fp16 or bf16. Hq is a multiple of Hkv.
        k: `[N, Hkv, D]` or `[Hkv, N, D]`, of q's type or fp8. Only the last stride must be 1.
        v: Like k, with strides of its own.
        kv_layout: "NHD" or "HND", the order of the axes of k and v.
        pos_encoding_mode: "NONE", "ROPE_LLAMA" (rotates q and k on the fly) or "ALIBI".
        use_tensor_cores: Accepted for compatibility. Tensor cores are always used.
        q_scale: Multiplies the logits.
        k_scale: Multiplies the logits.
        v_scale: Multiplies the output before it is rounded.
        window_left: Attend to the last `window_left + 1` keys only. -1 is off.
        logits_soft_cap: c in `c * tanh(logit / c)`. None or 0 is off.
        sm_scale: Multiplies the logits. Defaults to `1 / sqrt(D)`.
        rope_scale: Divides the RoPE angles. Defaults to 1.
        rope_theta: The base of the RoPE frequencies. Defaults to 1e4.
        return_lse: Return the log-sum-exp too.
        out: A contiguous tensor to receive the output.
        lse: A contiguous tensor to receive the log-sum-exp, whatever `return_lse` says.
        kv_len: An int32 or int64 device scalar. Only that many leading keys count, and it is N.
        sinks: `[Hq]` unscaled natural-log logits that join the softmax and have no value.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.

    Returns:
        The output `[Hq, D]`; with `return_lse`, that and the base-2 float32 log-sum-exp `[Hq]`.
    """
    binding = _ops if is_dynamo_compiling() or is_exporting() else _native
    return binding.attention(
        True, q, k, v, kv_layout, pos_encoding_mode, False, window_left, logits_soft_cap, sm_scale,
        q_scale, k_scale, v_scale, None, None, None, rope_scale, rope_theta,
        None, None, kv_len, sinks, None, return_lse, out, lse, enable_pdl,
    )  # fmt: skip
