"""Attention for one new token: of one request, or of a batch over a paged cache."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native
from ._arguments import (
    LN2,
    DataType,
    PagedCache,
    Result,
    Scale,
    as_dtype,
    as_indices,
    as_metadata,
    check_count,
    check_flag,
    check_tensor,
    paged_k_and_v,
    products,
    refuse,
    refuse_among,
    shown,
    split_cache,
    table_and_lengths,
)
from ._attention_wrapper import AttentionWrapper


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
    window_right: int = -1,
    alibi_slopes: Tensor | None = None,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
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
        window_right: As in prefill. No key lies to the right of this query, so it hides none.
        alibi_slopes: Float32 `[Hq]`. It turns ALiBi on, with these slopes.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
        batch_invariant: Give each row the bits that it has in any other call with this option.

    Returns:
        The output `[Hq, D]`; with `return_lse`, that and the base-2 float32 log-sum-exp `[Hq]`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.decode(
        q, k, v, sinks, return_lse, out, lse, enable_pdl, batch_invariant, kv_layout,
        pos_encoding_mode, window_left, window_right, alibi_slopes, logits_soft_cap, sm_scale,
        rope_scale, rope_theta, kv_len, k_scale, v_scale, q_scale,
    )  # fmt: skip


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    o_sf_scale: None = None,
    o_sf_vec_size: None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: Scale | None = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    skip_softmax_threshold_scale_factor: None = None,
    kv_cache_sf: None = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: None = None,
    bf16q_fp8kv_transform_mode: str | None = None,
    request_order: Tensor | None = None,
    request_order_plan: Any = None,
    sparse_top_k: int = 0,
    length_aware_schedule: bool = False,
    *,
    batch_invariant: bool = False,
) -> Result:
    """Causal `batch_attention` over a block table, for one or a few new tokens of each request.

    The buffers, `max_seq_len`, `backend` and the hints on order and schedule have no effect. The
    options for FP4, sparsity, context parallelism and separate K and V tables raise.

    Args:
        query: `[T, Hq, D]`, with `q_len_per_req` rows for each request, or those that
            `cum_seq_lens_q` `[B + 1]` gives it.
        kv_cache: A pair of `[pages, Hkv, page_size, D]`, or one `[pages, 2, Hkv, page_size, D]`, in
            the default layout. An axis of 1 in place of the 2 means that K is V.
        block_tables: `[B, most pages]`. Rows past the requests of `query` are ignored.
        seq_lens: `[B]`, each request's keys, with its new tokens. It too may be longer.
        bmm1_scale: The whole scale of the logits: `1 / sqrt(D)` is not implied.
        bmm1_scale_log2: `bmm1_scale * log2(e)`, which replaces it.
        bmm2_scale: Multiplies the output, as does `o_scale`.
        mask: `[B, q_len_per_req, W]` or `[T, W]`, which of its request's new tokens each one sees,
            as bits of uint16 from the lowest. It replaces the causal mask, and is ignored with one
            token for each request.
    """
    if (
        o_sf_scale is not None
        or o_sf_vec_size is not None
        or skip_softmax_threshold_scale_factor is not None
        or kv_cache_sf is not None
        or causal_seqlens_kv_global is not None
        or uses_shared_paged_kv_idx is not True
        or enable_block_sparse_attention
        or cp_world != 1
        or cp_rank
        or sparse_top_k
    ):
        refuse_among(trtllm_batch_decode_with_kv_cache, locals())
    k, v = split_cache(kv_cache)
    shape: tuple[int, ...] = query.shape if isinstance(query, Tensor) else ()
    if cum_seq_lens_q is not None:
        check_tensor("cum_seq_lens_q", cum_seq_lens_q)
        batch, longest = cum_seq_lens_q.numel() - 1, max_q_len
    elif q_len_per_req is None:
        batch = as_indices("seq_lens", seq_lens).numel()
        longest = math.prod(shape[:-2]) // max(batch, 1)
    else:
        if type(q_len_per_req) is not int or q_len_per_req < 1:
            _check_q_len(q_len_per_req)
        if len(shape) != 3 or shape[0] % q_len_per_req:
            raise ValueError(
                f"query is {shown(query)}; expected [requests * {q_len_per_req}, heads, head_dim], "
                "for q_len_per_req"
            )
        batch, longest = shape[0] // q_len_per_req, q_len_per_req
    block_tables, seq_lens = table_and_lengths(block_tables, seq_lens, batch)
    if mask is not None:
        check_tensor("mask", mask)
        if mask.dim() < 2 or mask.is_floating_point():
            raise ValueError(f"mask is {shown(mask)}; expected rows of bits, as uint16")
        mask = (mask if mask.dtype is torch.bool else mask.view(torch.uint8)).flatten(0, -2)
        mask = None if longest == 1 else mask[: math.prod(shape[:-2])]
    sm_scale, q_scale = (bmm1_scale, None) if bmm1_scale_log2 is None else (bmm1_scale_log2, LN2)
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.batch_attention(
        query, k, v, sinks, return_lse, out, lse, enable_pdl, batch_invariant, cum_seq_lens_q,
        max_q_len, block_tables, seq_lens, True, kv_layout=kv_layout, window_left=window_left,
        sm_scale=sm_scale, q_scale=q_scale, v_scale=bmm2_scale, o_scale=o_scale, tree_mask=mask,
        o_dtype=out_dtype,
    )  # fmt: skip


def _check_q_len(q_len_per_req: int) -> None:
    check_count("q_len_per_req", q_len_per_req)
    if q_len_per_req < 1:
        raise ValueError(f"q_len_per_req is {q_len_per_req}; expected 1 or more")


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int = 1,
    o_scale: Scale | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: None = None,
    q_cu_seq_lens: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """`trtllm_batch_decode_with_kv_cache`, with the NHD layout by default.

    Args:
        q_len_per_req: The rows of each request, or with `q_cu_seq_lens` a hint of the most.
        q_cu_seq_lens: `[B + 1]`, the row of `query` at which each request starts.
        out: Has the shape of `query`, or that of the result.

    Returns:
        `out`, or a new tensor. That has the shape of `query`, except that it is
        `[B, q_len_per_req, Hq, D]` for several rows a request and no `q_cu_seq_lens`.
    """
    rows = out
    if isinstance(out, Tensor) and out.dim() == 4 and out.is_contiguous():
        rows = out.flatten(0, 1)
    is_ragged = q_cu_seq_lens is not None
    result: Any = trtllm_batch_decode_with_kv_cache(
        query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale,
        bmm2_scale, window_left, rows, sinks=sinks, kv_layout=kv_layout, enable_pdl=enable_pdl,
        q_len_per_req=q_len_per_req, o_scale=o_scale, mask=mask, kv_cache_sf=kv_cache_sf,
        max_q_len=q_len_per_req if is_ragged else None, cum_seq_lens_q=q_cu_seq_lens,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    if out is not None:
        return out
    return (
        result
        if is_ragged or q_len_per_req in (1, None)
        else result.unflatten(0, (-1, q_len_per_req))
    )


class BatchDecodeWithPagedKVCacheWrapper(AttentionWrapper):
    """Decode over a page list: `plan` once for each step, and `run` for each layer.

    The workspace only names the device, and `use_tensor_cores` and `backend` have no effect. With
    `use_cuda_graph`, each plan is copied to the three buffers, which fix the batch size.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: None = None,
        jit_kwargs: None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            batch_invariant,
            kv_indptr=paged_kv_indptr_buffer,
            page_indices=paged_kv_indices_buffer,
            last_page_len=paged_kv_last_page_len_buffer,
        )
        self._require_buffers("page_indices", "last_page_len")
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType | None = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        data_type: DataType | None = None,
        sm_scale: Scale | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """Replaces the last plan, without reading device memory or waiting for the GPU.

        Metadata on the host is copied. Metadata on the device is read by each later `run`. Options
        are those of `batch_attention`; `run` checks its tensors against the sizes and types.

        Args:
            indptr: `[B + 1]` offsets into `indices`, the pages of all requests.
            last_page_len: `[B]`, the keys in each request's last page.
            data_type: The default of `kv_data_type`, and of a `q_data_type` of None.
            non_blocking: False waits for the upload of host metadata.
            block_tables: `[B, most pages]`, which replaces `indptr` and `indices`.
            seq_lens: `[B]`, each request's keys, which replaces `last_page_len`.
            q_len_per_req: The rows of q for each request, causal unless `is_causal` is False.
            has_sinks: Announces the `sinks` of `run`, which needs no notice of them.
            batch_invariant: As in `batch_attention`. The constructor's argument of that name, a
                positive `fixed_split_size` and `disable_split_kv` each turn it on too.
        """
        if use_token_head_sf or v_sf_swizzled:
            refuse_among(BatchDecodeWithPagedKVCacheWrapper.plan, locals())
        if window_right:
            refuse(window_right=window_right)
        if has_sinks is not None:
            check_flag("has_sinks", has_sinks)
        if data_type is not None:
            as_dtype("data_type", data_type)
        if type(q_len_per_req) is not int or q_len_per_req < 1:
            _check_q_len(q_len_per_req)
        causal = q_len_per_req > 1 if is_causal is None else is_causal
        options = dict(
            pos_encoding_mode=pos_encoding_mode, causal=causal, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale,
            rope_theta=rope_theta,
            batch_invariant=self._is_invariant(batch_invariant, fixed_split_size, disable_split_kv),
        )  # fmt: skip
        self._plan(
            as_metadata(kv_indptr=indptr, page_indices=indices, last_page_len=last_page_len),
            (num_qo_heads, num_kv_heads),
            (head_dim, head_dim),
            page_size,
            (q_data_type or data_type, kv_data_type or data_type, o_data_type),
            options,
            non_blocking,
            seq_lens,
            block_tables,
            rows=last_page_len.numel() * q_len_per_req,
        )
        self._q_len_per_req = q_len_per_req

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        scale_q: Scale | None = None,
        scale_k: Scale | None = None,
        scale_v: Scale | None = None,
        *,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: None = None,
        kv_cache_sf: None = None,
    ) -> Result:
        """Attention of q `[B * q_len_per_req, Hq, D]` over a (K, V) pair or one stacked tensor.

        `window_left` and `q_len_per_req` replace the plan's for this call. `scale_q`, `scale_k` and
        `scale_v` multiply `q_scale`, `k_scale` and `v_scale`. The rest is as in `batch_attention`.
        """
        if skip_softmax_threshold_scale_factor is not None or kv_cache_sf is not None:
            refuse_among(BatchDecodeWithPagedKVCacheWrapper.run, locals())
        if not (scale_q is scale_k is scale_v is None):
            q_scale, k_scale, v_scale = products(
                (scale_q, scale_k, scale_v), (q_scale, k_scale, v_scale)
            )
        is_pair = type(paged_kv_cache) is tuple and len(paged_kv_cache) == 2
        k, v = paged_kv_cache if is_pair else paged_k_and_v(paged_kv_cache)
        run = AttentionWrapper._run if is_dynamo_compiling() else self._call
        if q_len_per_req is not None and q_len_per_req != self._q_len_per_req:
            _check_q_len(q_len_per_req)
            run = functools.partial(AttentionWrapper._run, q_len_per_req=q_len_per_req)
        return run(
            self, q, k, v, sinks=sinks, window_left=window_left, return_lse=return_lse, out=out,
            lse=lse, enable_pdl=enable_pdl, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """`BatchDecodeWithPagedKVCacheWrapper` with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(
            workspace_buffer,
            kv_layout,
            True,
            use_tensor_cores,
            *buffers,
            batch_invariant=batch_invariant,
        )


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DataType | None = None,
    kv_data_type: DataType | None = None,
    data_type: DataType | None = None,
    sm_scale: Scale | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> None:
    """The wrapper's `plan`, with the output type of its last one.

    `plan` already skips the copy of metadata that is in the wrapper's buffers. It reads nothing
    back from the device, so `global_override_indptr_cpu`, a host copy of `indptr`, has no effect.
    """
    if not isinstance(self, BatchDecodeWithPagedKVCacheWrapper):
        raise TypeError(f"self is {shown(self)}; expected a BatchDecodeWithPagedKVCacheWrapper")
    o_data_type = None if self._planned is None else self._planned[0]["o_dtype"]
    # Through the class, since engines put this function in place of a wrapper's own method.
    BatchDecodeWithPagedKVCacheWrapper.plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode, window_left, logits_soft_cap, q_data_type or data_type or "float16",
        kv_data_type, o_data_type, data_type, sm_scale, rope_scale, rope_theta, non_blocking,
        fixed_split_size=fixed_split_size, disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req, batch_invariant=batch_invariant,
    )  # fmt: skip
