"""The work in an attention call. Times are milliseconds."""

import torch
from torch import Tensor


def attention_flops(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
    *,
    window_left: int = -1,
) -> int:
    """FLOPs of the two matmuls over the visible part of the logits.

    That part is measured as an area, so that a causal square counts as exactly half of a full
    one, as in FlashInfer's and FlashAttention's figures.
    """

    def twice_area_before(offset: int) -> int:
        """Of the region where key < query position - offset."""
        return max(kv_seqlen - offset, 0) ** 2 - max(kv_seqlen - qo_seqlen - offset, 0) ** 2

    twice_area = twice_area_before(0) if causal else 2 * qo_seqlen * kv_seqlen
    if window_left >= 0:
        twice_area -= twice_area_before(window_left + 1)
    return batch_size * num_qo_heads * twice_area * (head_dim_qk + head_dim_vo)


def attention_bytes(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    num_kv_heads: int,
    q_dtype: torch.dtype = torch.bfloat16,
    k_dtype: torch.dtype = torch.bfloat16,
    v_dtype: torch.dtype = torch.bfloat16,
    o_dtype: torch.dtype = torch.bfloat16,
) -> int:
    """Bytes to read Q, K and V once and write the output once."""
    per_query = num_qo_heads * (head_dim_qk * q_dtype.itemsize + head_dim_vo * o_dtype.itemsize)
    per_key = num_kv_heads * (head_dim_qk * k_dtype.itemsize + head_dim_vo * v_dtype.itemsize)
    return batch_size * (qo_seqlen * per_query + kv_seqlen * per_key)


def attention_flops_with_actual_seq_lens(
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
) -> Tensor:
    """`attention_flops` summed over requests of these lengths, as a float64 scalar."""
    lengths = (actual_seq_lens_q.flatten().tolist(), actual_seq_lens_kv.flatten().tolist())
    total = sum(
        attention_flops(1, queries, keys, head_dim_qk, head_dim_vo, num_qo_heads, causal)
        for queries, keys in zip(*lengths, strict=True)
    )
    return torch.tensor(total, dtype=torch.float64)


def attention_tflops_per_sec(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
    time: float,
) -> float:
    """`attention_flops` over `time`, in TFLOP/s."""
    shape = (batch_size, qo_seqlen, kv_seqlen, head_dim_qk, head_dim_vo, num_qo_heads)
    return _tera_per_second(attention_flops(*shape, causal), time)


def attention_tflops_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    causal: bool,
    ms: float,
) -> float:
    """`attention_flops_with_actual_seq_lens` over `ms`, in TFLOP/s."""
    shape = (actual_seq_lens_q, actual_seq_lens_kv, head_dim_qk, head_dim_vo, num_qo_heads)
    return _tera_per_second(attention_flops_with_actual_seq_lens(*shape, causal).item(), ms)


def attention_tb_per_sec(
    batch_size: int,
    qo_seqlen: int,
    kv_seqlen: int,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    num_kv_heads: int,
    time: float,
    q_dtype: torch.dtype = torch.bfloat16,
    k_dtype: torch.dtype = torch.bfloat16,
    v_dtype: torch.dtype = torch.bfloat16,
    o_dtype: torch.dtype = torch.bfloat16,
) -> float:
    """`attention_bytes` over `time`, in TB/s."""
    shape = (batch_size, qo_seqlen, kv_seqlen, head_dim_qk, head_dim_vo, num_qo_heads, num_kv_heads)
    return _tera_per_second(attention_bytes(*shape, q_dtype, k_dtype, v_dtype, o_dtype), time)


def attention_tb_per_sec_with_actual_seq_lens(
    actual_seq_lens_q: Tensor,
    actual_seq_lens_kv: Tensor,
    head_dim_qk: int,
    head_dim_vo: int,
    num_qo_heads: int,
    num_kv_heads: int,
    time: float,
    q_dtype: torch.dtype = torch.bfloat16,
    k_dtype: torch.dtype = torch.bfloat16,
    v_dtype: torch.dtype = torch.bfloat16,
    o_dtype: torch.dtype = torch.bfloat16,
) -> float:
    """`attention_tb_per_sec` for requests of these lengths."""
    queries, keys = int(actual_seq_lens_q.sum()), int(actual_seq_lens_kv.sum())
    shape = (1, queries, keys, head_dim_qk, head_dim_vo, num_qo_heads, num_kv_heads)
    return attention_tb_per_sec(*shape, time, q_dtype, k_dtype, v_dtype, o_dtype)


def _tera_per_second(count: float, milliseconds: float) -> float:
    return count / milliseconds / 1e9
