"""Attention for a batch of requests whose lengths and pages are on the device."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def batch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    q_indptr: Tensor | None = None,
    max_q_len: int | None = None,
    block_tables: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    last_page_len: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
    kv_pad_counts: Tensor | None = None,
    shared_prefix_len: Tensor | None = None,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    alibi_slopes: Tensor | None = None,
    logits_soft_cap: float | None = None,
    sm_scale: float | Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    o_scale: float | Tensor | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    mask_indptr: Tensor | None = None,
    tree_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of B requests, each with its own M queries and N keys, with no planning step.

    Prefill, decode, speculative and empty requests may be mixed. A request's query i is at
    position p = i + N - M. Lengths, offsets and tables are int32 or int64 tensors on q's device,
    with any strides. Only the kernels read them, so one captured graph serves any later lengths.

    The arguments that are given choose the form of k and v, shown here for NHD:

    - Block table: `[pages, page_size, Hkv, D]`, with `block_tables` and `kv_lens`.
    - Page list: the same, with `kv_indptr`, `page_indices`, and `last_page_len` or `kv_lens`.
    - Ragged: `[total, Hkv, D]`, with `kv_indptr` and optionally `kv_lens`.
    - Padded: `[B, N, Hkv, D]`, optionally with `kv_starts`, and `kv_ends` or `kv_lens`.

    Each scale is a float, or a float32 tensor that the kernel reads on the device. A query that
    sees no key, or belongs to no request, gets an output of 0 and a log-sum-exp of -inf.

    Args:
        q: `[T, Hq, D]` or `[B, M, Hq, D]`, fp16, bf16 or fp8. Hq is a multiple of Hkv.
        k: As above, of q's type, or fp8 under a 16-bit q. Only the last stride must be 1.
        v: Like k, with strides of its own. Its head dim is D, or 128 when D is 192. None means that
            a paged or padded k holds both, as `[pages or B, 2, ...]`.
        q_indptr: `[B + 1]`. Request b has the rows `q_indptr[b]:q_indptr[b + 1]` of a 3-D q.
            Without it each request has T / B rows.
        max_q_len: The largest M, a hint that saves launches when every request is short. A wrong
            one costs time and leaves the result right. One below T / B is ignored.
        block_tables: `[B, most pages]`, each request's pages. Entries past its length are ignored.
        kv_indptr: `[B + 1]` offsets into `page_indices`, or else into a ragged k.
        page_indices: The pages of all requests, one request after another.
        last_page_len: `[B]`, the number of keys in each request's last page.
        kv_lens: `[B]`, each request's N.
        kv_starts: `[B]`, each request's first key in a padded k, which is at position 0.
        kv_ends: `[B]`, one past each request's last key in a padded k.
        kv_pad_counts: `[B, N + 1]`, for a padded k with padding between real keys: entry j counts
            the padding in the slots before j. No query sees such a key, but it keeps its position.
        shared_prefix_len: One element, for a paged k. It promises that so many leading keys of
            every request lie in the first request's pages, which are then read once for all. The
            tables and lengths still describe every key, so this is a hint, and 0 means none.
        kv_layout: "NHD", or "HND" if the heads of k and v come before their keys.
        pos_encoding_mode: "NONE", "ROPE_LLAMA" (rotates q and k on the fly) or "ALIBI".
        causal: Attend to keys j <= p only.
        window_left: Attend to keys j >= p - window_left only. -1 is off. It does not imply causal.
        window_right: Attend to keys j <= p + window_right only. -1 is off.
        alibi_slopes: Float32 `[Hq]` or `[B, Hq]`. It turns ALiBi on, with these slopes.
        logits_soft_cap: c in `c * tanh(logit / c)`. None or 0 is off.
        sm_scale: Multiplies the logits. Defaults to `1 / sqrt(D)`.
        q_scale: Multiplies the logits. One value, or `[Hq]`.
        k_scale: Multiplies the logits. One value, or `[Hkv]`.
        v_scale: Multiplies the output before it is rounded. One value, or `[Hkv]`.
        o_scale: Multiplies the output before it is rounded. One value.
        rope_scale: Divides the RoPE angles. Defaults to 1.
        rope_theta: The base of the RoPE frequencies. Defaults to 1e4.
        custom_mask: Bool and 1-D, holding each request's row-major `[M, N]` mask, where True keeps
            a key. Give one mask at most. Each kind replaces `causal`, and a window still applies.
        packed_custom_mask: The same as uint8, with a request's bit `i * N + j` in little bit order.
        mask_indptr: `[B]` or `[B + 1]`, the element of either mask at which each request's starts.
        tree_mask: For speculation: q's leading axes and then `[W]`, with W at least every M. Column
            j stands for key N - M + j, and all earlier keys are visible. Bool, or uint8 with 8
            columns to a byte in little bit order.
        sinks: `[Hq]` unscaled natural-log logits that join the softmax and have no value.
        o_dtype: The output's type, fp16 or bf16. Defaults to that of `out`, or else of q, or to
            bf16 for an fp8 q.
        return_lse: Return the log-sum-exp too.
        out: A contiguous tensor to receive the output.
        lse: A contiguous tensor to receive the log-sum-exp, whatever `return_lse` says.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
        batch_invariant: Make a row's bits depend on its own q, keys and options only: not on the
            batch, the form of k and v, or whether the row is prefilled or decoded. Keys are then
            never split, which slows long decodes in small batches.

    Returns:
        The output `[..., Hq, Dv]`, with q's leading axes; with `return_lse`, that and the base-2
        float32 log-sum-exp `[..., Hq]`.
    """
    # CPython takes three times as long over a call with more than 30 arguments as over two tuples.
    requests = (
        q, k, v, sinks, return_lse, out, lse, enable_pdl, batch_invariant, q_indptr, max_q_len,
        block_tables, kv_lens, causal, kv_indptr, page_indices, last_page_len, kv_starts, kv_ends,
        kv_pad_counts,
    )  # fmt: skip
    options = (
        kv_layout, pos_encoding_mode, window_left, window_right, alibi_slopes, logits_soft_cap,
        sm_scale, rope_scale, rope_theta, q_scale, k_scale, v_scale, o_scale, custom_mask,
        packed_custom_mask, mask_indptr, tree_mask, o_dtype, shared_prefix_len,
    )  # fmt: skip
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.batch_attention(*requests + options)
