"""The forward functions of flash-attn 2.8, with its names, argument order and defaults.

With M queries and N keys in a request, query i is at position p = i + N - M, and j is a key's
index. The log-sum-exp is natural. A query that sees no key gets an output of 0 and a log-sum-exp of
-inf.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native
from ._arguments import Scale, check_count, check_flag, check_tensor, refuse, shown
from .rope import apply_rope_with_cos_sin_cache, rope_append

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

Window = tuple[int, int]

_PADDED = "batch", "tokens", "heads", "head_dim"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: Scale | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of B requests that all have M queries and N keys.

    Args:
        q: `[B, M, Hq, D]`, fp16 or bf16. Hq is a multiple of Hkv.
        k: `[B, N, Hkv, D]`. Only the last stride must be 1, as for q and v.
        v: Like k.
        dropout_p: Must be 0.
        softmax_scale: Multiplies the logits. Defaults to `1 / sqrt(D)`.
        causal: Attend to keys j <= p only.
        window_size: Attend to keys `p - left <= j <= p + right` only. -1 turns a side off.
        softcap: c in `c * tanh(logit / c)`. 0 is off.
        alibi_slopes: Float32 `[Hq]` or `[B, Hq]`. Adds `-slope * |j - p|` to the capped logits.
        deterministic: Has no effect, since it concerns the backward pass.
        return_attn_probs: Return the log-sum-exp too.
        batch_invariant: As in `batch_attention`. flash-attn has no such argument.

    Returns:
        The output `[B, M, Hq, D]`. With `return_attn_probs`, that, the float32 log-sum-exp
        `[B, Hq, M]`, and the empty tensor that flash-attn gives for probabilities without dropout.
    """
    refuse(dropout_p=dropout_p)
    _check_axes("q", q, _PADDED)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    result = _attend(q, k, v, *options, batch_invariant=batch_invariant)
    return (result[0], result[1], q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: Scale | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of B requests of any lengths. `flash_attn_func` describes the other arguments.

    Args:
        q: `[T, Hq, D]`, the queries of one request after another.
        k: `[total keys, Hkv, D]`, or with `block_table` `[pages, page_size, Hkv, D]`.
        v: Like k.
        cu_seqlens_q: `[B + 1]`, the running sums of the requests' M.
        cu_seqlens_k: `[B + 1]`, the running sums of their N.
        max_seqlen_q: The largest M, a hint. A wrong one costs time and leaves the result right.
        max_seqlen_k: Has no effect.
        block_table: `[B, most pages]`, each request's pages. Entries past its length are ignored.

    Returns:
        The output `[T, Hq, D]`. With `return_attn_probs`, that, the float32 log-sum-exp `[Hq, T]`,
        and an empty tensor.
    """
    refuse(dropout_p=dropout_p)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k)
    result = _attend(
        q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs,
        q_indptr=cu_seqlens_q, max_q_len=max_seqlen_q, kv_indptr=cu_seqlens_k,
        block_tables=block_table, batch_invariant=batch_invariant,
    )  # fmt: skip
    return (result[0], result[1], q.new_empty(0)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: Scale | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a KV cache, after appending k and v to it if they are given.

    `flash_attn_func` describes the other arguments.

    Args:
        q: `[B, M, Hq, D]`.
        k_cache: `[B or more, slots, Hkv, D]`, or with `block_table` `[pages, page_size, Hkv, D]`.
        v_cache: Like k_cache.
        k: `[B, new, Hkv, D]`, which is stored from slot `cache_seqlens` on.
        v: Like k.
        rotary_cos: `[positions, rotary_dim / 2]`. Each new key is rotated by the row of its slot.
            Query i takes row `cache_seqlens + i` under `causal` or a window, and otherwise row
            `cache_seqlens`. q and k themselves are left alone.
        rotary_sin: Like rotary_cos.
        cache_seqlens: An int or `[B]`, the slot at which each request's keys end before the append.
            None means that the cache is full.
        cache_batch_idx: `[B]`, each request's row of a cache that is not paged.
        cache_leftpad: `[B]`, the slot at which each request's keys start. It excludes
            `cache_batch_idx` and `block_table`.
        block_table: `[B, most pages]`, each request's pages. Entries past its length are ignored.
        rotary_interleaved: Rotation pairs adjacent dimensions, or else the two halves.
        num_splits: 1 turns `batch_invariant` on. Otherwise the planner chooses the splits.
        return_softmax_lse: Return the log-sum-exp too.

    Returns:
        The output `[B, M, Hq, D]`; with `return_softmax_lse`, that and the float32 log-sum-exp
        `[B, Hq, M]`.
    """
    _check_axes("q", q, _PADDED)
    _check_axes("k_cache", k_cache, _PADDED)
    _check_axes("v_cache", v_cache, _PADDED)
    table = block_table
    if cache_batch_idx is not None:
        _exclude("cache_batch_idx", block_table=block_table, cache_leftpad=cache_leftpad)
        _check_axes("cache_batch_idx", cache_batch_idx, ("batch",))
        table = cache_batch_idx[:, None]  # Each row of the cache is then one long page.
    elif block_table is not None:
        _exclude("block_table", cache_leftpad=cache_leftpad)
        _check_axes("block_table", block_table, ("batch", "pages"))
    elif k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]

    ends = cache_seqlens
    if ends is not None and not isinstance(ends, Tensor):
        check_count("cache_seqlens", ends)
        if ends < 0:
            raise ValueError(f"cache_seqlens is {ends}; expected 0 or more")
    if k is not None or v is not None:
        ends = _ends_after_append(q, k, v, cache_seqlens)
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError("k and v are None; expected new keys, with rotary_cos and rotary_sin")
    elif ends is None:
        ends = k_cache.shape[1] * (1 if table is None else table.shape[1])
    form = "kv_ends" if table is None else "kv_lens"
    keys: dict[str, Any] = {"block_tables": table, "kv_starts": cache_leftpad}
    keys[form if isinstance(ends, Tensor) else "common_kv_end"] = ends
    keys["batch_invariant"] = batch_invariant or num_splits == 1
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse

    if k is not None and v is not None:
        # Without queries this launches nothing, and finds a bad argument before the cache changes.
        _attend(q[:, :0], k_cache, v_cache, *options, **keys)
        if rotary_cos is not None or rotary_sin is not None:
            queries_advance = causal or window_size[0] >= 0 or window_size[1] >= 0
            rotary = rotary_cos, rotary_sin, rotary_interleaved
            q, k = _rotated(q, k, cache_seqlens, queries_advance, *rotary)
        _append(k, v, k_cache, v_cache, cache_seqlens, table)
    return _attend(q, k_cache, v_cache, *options, **keys)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: Scale | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    **requests: Any,
) -> Any:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {shown(window_size)}; expected a pair, (left, right)")
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.batch_attention(
        q, k, v, sm_scale=softmax_scale, causal=causal, window_left=window_size[0],
        window_right=window_size[1], logits_soft_cap=softcap, alibi_slopes=alibi_slopes,
        return_lse=return_lse, natural_transposed_lse=True, symmetric_alibi=True,
        kv_indptr_counts_keys=True, **requests,
    )  # fmt: skip


def _ends_after_append(q: Tensor, k: Any, v: Any, cache_seqlens: int | Tensor | None) -> Any:
    for name, x in ("k", k), ("v", v):
        _check_axes(name, x, _PADDED)
        if x.shape[:2] != (q.shape[0], k.shape[1]) or x.dtype != q.dtype:
            raise ValueError(
                f"{name} is {shown(x)}; expected {q.dtype} [{q.shape[0]}, {k.shape[1]}, ...], with "
                "the type and batch of q and the tokens of k"
            )
    if cache_seqlens is None:
        raise ValueError("cache_seqlens is None; expected the slots at which to append k and v")
    return cache_seqlens + k.shape[1]


def _positions(first: Any, count: int, like: Tensor) -> Tensor:
    """`[B, count]`, counting up from each request's `first`, which is an int or `[B]`."""
    steps = torch.arange(count, device=like.device).expand(like.shape[0], count)
    return steps + (first[:, None] if isinstance(first, Tensor) else first)


def _rotated(
    q: Tensor, k: Tensor, first: Any, queries_advance: bool, cos: Any, sin: Any, interleaved: bool
) -> tuple[Tensor, Tensor]:
    check_flag("rotary_interleaved", interleaved)
    for name, x in ("rotary_cos", cos), ("rotary_sin", sin):
        _check_axes(name, x, ("positions", "rotary_dim / 2"))
        if x.shape != cos.shape or x.device != q.device or not x.is_floating_point():
            raise ValueError(
                f"{name} is {shown(x)}; expected floats {list(cos.shape)} on {q.device}"
            )
    batch, queries = q.shape[:2]
    count = max(k.shape[1], queries if queries_advance else 1)
    positions = _positions(first, count, q).flatten()
    # The kernel reads cosines and sines from one table, so only the rows in use are joined.
    table = torch.cat([x.index_select(0, positions) for x in (cos, sin)], 1).float()
    rows = torch.arange(batch * count, device=q.device).view(batch, count)

    def rotate(x: Tensor, rows: Tensor) -> Tensor:
        # The operator rotates two tensors by the same rows, so one head stands in for the second.
        heads = x.flatten(0, 1)
        rotated, _ = apply_rope_with_cos_sin_cache(
            rows.flatten(), heads, heads[:, :1], x.shape[-1], table, is_neox=not interleaved
        )
        return rotated.view(x.shape)

    q_rows = rows[:, :queries] if queries_advance else rows[:, :1].expand(batch, queries)
    return rotate(q, q_rows), rotate(k, rows[:, : k.shape[1]])


def _append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, first: Any, table: Tensor | None
) -> None:
    if table is None:
        table = torch.arange(k.shape[0], device=k.device)[:, None]
    positions, page_size = _positions(first, k.shape[1], k), k_cache.shape[1]
    # A position past a request's room stops the gather, and so cannot reach another's slots.
    slots = torch.add(
        positions % page_size, table.gather(1, positions // page_size), alpha=page_size
    )
    rope_append(None, k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())


def _check_axes(name: str, x: Any, axes: tuple[str, ...]) -> None:
    if not isinstance(x, Tensor) or x.ndim != len(axes):
        check_tensor(name, x)
        raise ValueError(f"{name} is {shown(x)}; expected the axes [{', '.join(axes)}]")


def _exclude(given: str, **others: Any) -> None:
    for name, x in others.items():
        if x is not None:
            raise ValueError(f"{name} is {shown(x)}; expected None, with {given}")
