"""Attention for many query tokens: of one request, or of a batch in any of FlashInfer's forms."""

import functools
from collections.abc import Callable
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
    as_indices,
    as_metadata,
    check_count,
    check_flag,
    check_lse,
    check_tensor,
    first_requests,
    paged_k_and_v,
    products,
    refuse,
    refuse_among,
    shown,
    split_cache,
    table_and_lengths,
)
from ._attention_wrapper import AttentionWrapper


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
    window_right: int = -1,
    alibi_slopes: Tensor | None = None,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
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
        o_dtype: The output's type, fp16 or bf16. Defaults to that of `out`, or else of q, or to
            bf16 for an fp8 q.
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
        window_right: Attend to keys j <= p + window_right only. -1 is off.
        alibi_slopes: Float32 `[Hq]`. It turns ALiBi on, with these slopes.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
        batch_invariant: Give each row the bits that it has in any other call with this option.

    Returns:
        The output `[M, Hq, Dv]`; with `return_lse`, that and the base-2 float32 log-sum-exp
        `[M, Hq]`.
    """
    if kv_cache_sf is not None:
        raise ValueError(
            f"kv_cache_sf is a {type(kv_cache_sf).__name__}; expected None, as block-scaled caches "
            "are not supported (scale_k and scale_v take a scale per head)"
        )
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.prefill(
        q, k, v, sinks, return_lse, out, lse, enable_pdl, batch_invariant, kv_layout,
        pos_encoding_mode, window_left, window_right, alibi_slopes, logits_soft_cap, sm_scale,
        rope_scale, rope_theta, kv_len, k_scale, v_scale, causal, scale_q, scale_k, scale_v,
        custom_mask, packed_custom_mask, o_dtype,
    )  # fmt: skip


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)
single_prefill_with_kv_cache_return_lse.__doc__ = (
    "`single_prefill_with_kv_cache` with `return_lse=True`: returns the output and the log-sum-exp."
)


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor | None,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    o_sf_scale: None = None,
    o_sf_vec_size: None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    kv_cache_sf: None = None,
    skip_softmax_threshold_scale_factor: None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: None = None,
    variable_window_token_ends: None = None,
    *,
    batch_invariant: bool = False,
) -> Result:
    """`batch_attention` of ragged queries over a block table, causal by default.

    The cache, its table and the scales are those of `trtllm_batch_decode_with_kv_cache`. The
    buffers, `backend` and `use_fp16_softmax` have no effect, nor have `max_kv_len` and
    `cum_seq_lens_kv`, which restate `seq_lens`. The options for FP4, sparsity, variable windows and
    separate K and V tables raise.

    Args:
        query: `[T, Hq, D]`.
        max_q_len: The most rows of a request, a hint.
        batch_size: B. The tensors with an entry for each request may be longer.
        cum_seq_lens_q: `[B + 1]`, the row of `query` at which each request starts.
        window_right: -1, or 0, which means causal.
    """
    if (
        o_sf_scale is not None
        or o_sf_vec_size is not None
        or kv_cache_sf is not None
        or skip_softmax_threshold_scale_factor is not None
        or variable_window_token_starts is not None
        or variable_window_token_ends is not None
        or uses_shared_paged_kv_idx is not True
        or uses_spcompress
    ):
        refuse_among(trtllm_batch_context_with_kv_cache, locals())
    if window_right != -1:
        refuse(window_right=window_right)
        causal = causal or window_right == 0
    k, v = split_cache(kv_cache)
    if type(batch_size) is not int:
        check_count("batch_size", batch_size)
    block_tables, seq_lens = table_and_lengths(block_tables, seq_lens, batch_size)
    if isinstance(cum_seq_lens_q, Tensor) and cum_seq_lens_q.numel() > batch_size + 1:
        cum_seq_lens_q = cum_seq_lens_q[: batch_size + 1]
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.batch_attention(
        query, k, v, sinks, return_lse, out, lse, enable_pdl, batch_invariant, cum_seq_lens_q,
        max_q_len, block_tables, seq_lens, causal, kv_layout=kv_layout, window_left=window_left,
        sm_scale=bmm1_scale, v_scale=bmm2_scale, o_dtype=out_dtype,
    )  # fmt: skip


def fmha_v2_prefill_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    num_heads: int,
    head_dim: int,
    seq_len: int,
    scale_softmax: float | None,
    scale_bmm1: Scale | None = None,
    scale_bmm2: Scale | None = None,
    return_lse: bool = False,
    lse: Tensor | None = None,
    scale_bmm1_d: Tensor | None = None,
    scale_bmm2_d: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> Result:
    """Causal `batch_attention` of equally long requests, for MLA in its expanded form.

    Args:
        query: `[B, seq_len, num_heads, head_dim]`, fp16, bf16 or fp8. DeepSeek's head dim is 192.
        key: `[B, N, Hkv, head_dim]`. The queries are the last of the N tokens.
        value: `[B, N, Hkv, Dv]`, where Dv is 128 for DeepSeek.
        out: `[B, seq_len, num_heads, Dv]`, fp16 or bf16, to receive the output.
        scale_softmax: None, 0 or 1, which all mean no scale. It is not that of the logits.
        scale_bmm1: The whole scale of the logits, 1 by default: `1 / sqrt(D)` is not implied.
        scale_bmm2: Multiplies the output.
        return_lse: Return `(out, lse)`. This needs `lse`.
        lse: Float32 `[B, seq_len, num_heads, 2]`, to receive pairs (m, s) whose natural log-sum-exp
            is `m + log(s)`, or `m + log(s / 256)` for an e4m3 query. Here m is that log-sum-exp.
        scale_bmm1_d: A one-element float32 tensor that replaces `scale_bmm1`.
        scale_bmm2_d: A one-element float32 tensor that replaces `scale_bmm2`.
    """
    check_tensor("query", query)
    check_tensor("out", out)
    if query.shape[1:] != (seq_len, num_heads, head_dim):
        raise ValueError(
            f"query is {shown(query)}; expected [batch, {seq_len}, {num_heads}, {head_dim}], for "
            "seq_len, num_heads and head_dim"
        )
    if scale_softmax not in (None, 0, 1):
        raise ValueError(
            f"scale_softmax is {scale_softmax}; expected None, 0 or 1 (scale_bmm1 scales logits)"
        )
    check_flag("return_lse", return_lse)
    if return_lse or lse is not None:
        check_lse(lse, (*query.shape[:-1], 2), query.device)
    sm_scale = scale_bmm1 if scale_bmm1_d is None else scale_bmm1_d
    v_scale = scale_bmm2 if scale_bmm2_d is None else scale_bmm2_d
    binding = _dispatch if is_dynamo_compiling() else _native
    result = binding.batch_attention(
        query, key, value, out=out, return_lse=lse is not None, causal=True,
        sm_scale=1.0 if sm_scale is None else sm_scale, v_scale=v_scale,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    if lse is None:
        return out
    lse[..., 0] = result[1].mul_(LN2)
    # FlashInfer's kernel multiplies e4m3 weights by 256 to use their range, and sums them so.
    lse[..., 1].fill_(256 if query.dtype is torch.float8_e4m3fn else 1)
    return (out, lse) if return_lse else out


def trtllm_ragged_attention_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    workspace_buffer: Tensor | None,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    o_sf_scale: float | None,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    enable_pdl: bool | None,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Tensor | None = None,
    skip_softmax_threshold_scale_factor: None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    sage_attn_sfs: tuple[None, ...] = (None, None, None, None),
    num_elts_per_sage_attn_blk: tuple[int, ...] = (0, 0, 0, 0),
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Tensor | None = None,
    kv_seq_lens_cpu: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    skip_all_rows_active_check: bool = True,
    *,
    batch_invariant: bool = False,
) -> Result:
    """`batch_attention` of ragged queries and keys, at DeepSeek's head dims or any others.

    Empty requests need no notice, so the host copies of the lengths and the check of rows have no
    effect. Nor have the workspace, `max_kv_len`, `backend` and `use_fp16_softmax`. SageAttention's
    scales and the options for sparsity raise.

    Args:
        query: `[T, Hq, D]`, fp16, bf16 or fp8.
        key: `[total, Hkv, D]`.
        value: `[total, Hkv, Dv]`.
        seq_lens: `[B]`, how many keys of its span each request has.
        max_q_len: The most rows of a request, a hint.
        bmm1_scale: The whole scale of the logits: `1 / sqrt(D)` is not implied.
        bmm2_scale: Multiplies the output.
        o_sf_scale: Any number. It applies to an FP4 output, which this function never has.
        batch_size: B. The tensors with an entry for each request may be longer.
        cum_seq_lens_q: `[B + 1]`, the row of `query` at which each request starts.
        cum_seq_lens_kv: `[B + 1]`, the same for `key` and `value`.
    """
    if skip_softmax_threshold_scale_factor is not None or uses_spcompress:
        refuse_among(trtllm_ragged_attention_deepseek, locals())
    for scale in sage_attn_sfs if isinstance(sage_attn_sfs, tuple | list) else [sage_attn_sfs]:
        if scale is not None:
            refuse(sage_attn_sfs=scale)
    if not isinstance(o_sf_scale, float | int | None):
        raise TypeError(f"o_sf_scale is {shown(o_sf_scale)}; expected a float")
    check_count("batch_size", batch_size)
    seq_lens = first_requests("seq_lens", seq_lens, batch_size)
    if seq_lens.numel() != batch_size:
        raise ValueError(f"seq_lens is {shown(seq_lens)}; expected {batch_size}, for batch_size")
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.batch_attention(
        query, key, value, attention_sinks, return_lse, out, lse, enable_pdl, batch_invariant,
        q_indptr=first_requests("cum_seq_lens_q", cum_seq_lens_q, batch_size + 1),
        kv_indptr=first_requests("cum_seq_lens_kv", cum_seq_lens_kv, batch_size + 1),
        kv_lens=seq_lens, max_q_len=max_q_len, causal=is_causal, window_left=window_left,
        sm_scale=bmm1_scale, v_scale=bmm2_scale,
    )  # fmt: skip


class BatchPrefillWithPagedKVCacheWrapper(AttentionWrapper):
    """Ragged queries over a page list: `plan` once for each step, and `run` for each layer.

    The workspace only names the device, and `backend` and `max_total_num_rows` have no effect. With
    `use_cuda_graph`, each plan is copied to the buffers, which fix the batch size. Only masks need
    the last two; `custom_mask_buf` is uint8, and holds a mask as packed bits.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: None = None,
        jit_kwargs: None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            batch_invariant,
            q_indptr=qo_indptr_buf,
            kv_indptr=paged_kv_indptr_buf,
            page_indices=paged_kv_indices_buf,
            last_page_len=paged_kv_last_page_len_buf,
            packed_custom_mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )
        self._require_buffers("q_indptr", "page_indices", "last_page_len")

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: Scale | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: None = None,
        token_pos_in_items_ptr: None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """Like `BatchDecodeWithPagedKVCacheWrapper.plan`, with queries of any lengths and masks.

        Args:
            qo_indptr: `[B + 1]`, the row of q at which each request starts.
            custom_mask: Bool, each request's row-major `[M, N]` mask, one after another.
            packed_custom_mask: The same as uint8 in little bit order, each request's mask starting
                at a new byte. It replaces `custom_mask`.
            max_token_per_sequence: The `max_q_len` hint, as is `uniform_q_len`.
        """
        if not (
            prefix_len_ptr is token_pos_in_items_ptr is max_item_len_ptr is seq_lens_q is None
            and not (token_pos_in_items_len or use_token_head_sf or v_sf_swizzled)
        ):
            refuse_among(BatchPrefillWithPagedKVCacheWrapper.plan, locals())
        if has_sinks is not None:
            check_flag("has_sinks", has_sinks)
        metadata = as_metadata(
            q_indptr=qo_indptr,
            kv_indptr=paged_kv_indptr,
            page_indices=paged_kv_indices,
            last_page_len=paged_kv_last_page_len,
        )
        hint = max_token_per_sequence or uniform_q_len or self._longest_query(metadata["q_indptr"])
        options = dict(
            pos_encoding_mode=pos_encoding_mode, causal=causal, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale,
            rope_theta=rope_theta, max_q_len=hint,
            batch_invariant=self._is_invariant(batch_invariant, fixed_split_size, disable_split_kv),
        )  # fmt: skip
        self._plan(
            metadata, (num_qo_heads, num_kv_heads), (head_dim_qk, head_dim_vo), page_size,
            (q_data_type, kv_data_type, o_data_type), options, non_blocking, seq_lens, block_tables,
            (custom_mask, packed_custom_mask),
        )  # fmt: skip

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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: None = None,
        skip_softmax_threshold_scale_factor: None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Result:
        """Attention of q `[T, Hq, D]` over a (K, V) pair or one stacked tensor.

        `window_left` replaces the plan's for this call. `lse_base="ln"` gives a natural log-sum-exp
        and `lse_layout="HN"` gives it as `[Hq, T]`. `scale_q`, `scale_k` and `scale_v` multiply
        `q_scale`, `k_scale` and `v_scale`. The rest is as in `batch_attention`.
        """
        if (
            kv_cache_sf is not None
            or skip_softmax_threshold_scale_factor is not None
            or uses_spcompress
        ):
            refuse_among(BatchPrefillWithPagedKVCacheWrapper.run, locals())
        if not (scale_q is scale_k is scale_v is None):
            q_scale, k_scale, v_scale = products(
                (scale_q, scale_k, scale_v), (q_scale, k_scale, v_scale)
            )
        is_pair = type(paged_kv_cache) is tuple and len(paged_kv_cache) == 2
        k, v = paged_kv_cache if is_pair else paged_k_and_v(paged_kv_cache)
        run = AttentionWrapper._run if is_dynamo_compiling() else self._call
        if lse_base != "log2" or lse_layout != "NH":
            run = functools.partial(_run_and_convert_lse, run, lse_base, lse_layout)
        return run(
            self, q, k, v, sinks=sinks, window_left=window_left, return_lse=return_lse, out=out,
            lse=lse, enable_pdl=enable_pdl, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip


class BatchPrefillWithRaggedKVCacheWrapper(AttentionWrapper):
    """`BatchPrefillWithPagedKVCacheWrapper` for keys that lie one request after another."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: None = None,
        jit_kwargs: None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            batch_invariant,
            q_indptr=qo_indptr_buf,
            kv_indptr=kv_indptr_buf,
            packed_custom_mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )
        self._require_buffers("q_indptr")

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: Scale | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: None = None,
        token_pos_in_items_ptr: None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: None = None,
        o_indptr: None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: None = None,
        batch_invariant: bool = False,
    ) -> None:
        """Like `BatchPrefillWithPagedKVCacheWrapper.plan`.

        Args:
            kv_indptr: `[B + 1]`, the key of k and v at which each request starts.
            seq_lens: `[B]`, how many keys of its span each request has. Defaults to all.
            qo_indptr_cpu: A host copy of `qo_indptr`, from which to take the `max_q_len` hint.
        """
        if not (
            prefix_len_ptr is token_pos_in_items_ptr is max_item_len_ptr is None
            and seq_lens_q is v_indptr is o_indptr is has_sinks is None
            and not (token_pos_in_items_len or use_token_head_sf)
        ):
            refuse_among(BatchPrefillWithRaggedKVCacheWrapper.plan, locals())
        metadata = as_metadata(q_indptr=qo_indptr, kv_indptr=kv_indptr)
        offsets = metadata["q_indptr"]
        if qo_indptr_cpu is not None:
            offsets = as_indices("qo_indptr_cpu", qo_indptr_cpu)
        hint = max_token_per_sequence or uniform_q_len or self._longest_query(offsets)
        options = dict(
            pos_encoding_mode=pos_encoding_mode, causal=causal, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale,
            rope_theta=rope_theta, max_q_len=hint,
            batch_invariant=self._is_invariant(batch_invariant, fixed_split_size, disable_split_kv),
        )  # fmt: skip
        self._plan(
            metadata, (num_qo_heads, num_kv_heads), (head_dim_qk, head_dim_vo), None,
            (q_data_type, kv_data_type, o_data_type), options, non_blocking, seq_lens,
            masks=(custom_mask, packed_custom_mask),
        )  # fmt: skip

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale | None = None,
        scale_k: Scale | None = None,
        scale_v: Scale | None = None,
        *,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        o_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: None = None,
    ) -> Result:
        """Attention of q `[T, Hq, D]` over k and v `[total, Hkv, D]`, or `[Hkv, total, D]`.

        `o_scale` is a calibration scale, which divides the output. The rest is as in
        `BatchPrefillWithPagedKVCacheWrapper.run`.
        """
        if kv_cache_sf is not None:
            refuse(kv_cache_sf=kv_cache_sf)
        if o_scale is not None:
            if not isinstance(o_scale, Tensor) and not (hasattr(o_scale, "__float__") and o_scale):
                raise ValueError(
                    f"o_scale is {shown(o_scale)}; expected a scale to divide the output by"
                )
            o_scale = 1 / o_scale
        if not (scale_q is scale_k is scale_v is None):
            q_scale, k_scale, v_scale = products(
                (scale_q, scale_k, scale_v), (q_scale, k_scale, v_scale)
            )
        run = AttentionWrapper._run if is_dynamo_compiling() else self._call
        if lse_base != "log2" or lse_layout != "NH":
            run = functools.partial(_run_and_convert_lse, run, lse_base, lse_layout)
        return run(
            self, q, k, v, o_scale=o_scale, return_lse=return_lse, out=out, lse=lse,
            enable_pdl=enable_pdl, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip


def _run_and_convert_lse(
    run: Callable,
    base: str,
    layout: str,
    wrapper: AttentionWrapper,
    q: Tensor,
    *keys: Any,
    return_lse: bool,
    lse: Tensor | None,
    **options: Any,
) -> Result:
    """The kernels write a base-2 log-sum-exp as `[T, Hq]`, so PyTorch makes the other forms."""
    if base not in ("log2", "ln"):
        raise ValueError(f"lse_base is {shown(base)}; expected 'log2' or 'ln'")
    if layout not in ("NH", "HN"):
        raise ValueError(f"lse_layout is {shown(layout)}; expected 'NH' or 'HN'")
    if lse is None and not return_lse:
        return run(wrapper, q, *keys, **options)
    if lse is not None:
        check_tensor("q", q)
        axes = tuple(q.shape[:2])
        check_lse(lse, axes if layout == "NH" else axes[::-1], q.device)
    out, result = run(wrapper, q, *keys, return_lse=True, **options)
    result = result if layout == "NH" else result.T
    result = result if base == "log2" else result * LN2
    lse = result.contiguous() if lse is None else lse.copy_(result)
    return (out, lse) if return_lse else out
