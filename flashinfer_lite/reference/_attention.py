"""Attention for one request, for a batch, and for MLA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _requests
from ._common import Forms, Scale, at_least_float32, cpu_path, softmax
from ._merge import merge_states

_LOGITS_PER_CHUNK = 1 << 24
# The arguments that a shared level has in common with the requests. Sinks count with those alone.
_OF_EVERY_LEVEL = {
    *("q", "k", "v", "kv_layout", "logits_soft_cap"),
    *("sm_scale", "q_scale", "k_scale", "v_scale", "o_scale"),
}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    alibi_slopes: Tensor | None = None,
    symmetric_alibi: bool = False,
    logits_soft_cap: float | None = None,
    sm_scale: Scale | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_q: Scale | None = None,
    scale_k: Scale | None = None,
    scale_v: Scale | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    kv_len: Tensor | None = None,
    sinks: Tensor | None = None,
    is_padding: Tensor | None = None,
    batch_invariant: bool = False,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Decode (q `[Hq, D]`) or prefill (q `[M, Hq, D]`), with the public functions' options.

    No query sees a key at which the bool `is_padding` `[N]` is True. With `symmetric_alibi` the
    bias is flash-attn's, `-slope * |j - p|`. With `batch_invariant` each row is computed alone,
    from just the keys that it sees. Returns the output in `dtype` and the base-2 LSE in at least
    float32.
    """
    wide, device, leading = at_least_float32(dtype), q.device, q.shape[:-1]
    q = (q[None] if q.dim() == 2 else q).transpose(0, 1)
    if kv_layout == "NHD":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    heads, queries, head_dim = q.shape
    _, capacity, value_dim = v.shape
    keys = capacity if kv_len is None else int(kv_len)
    # Dense, since cuBLAS takes no stride beyond 32 bits.
    k, v = k[:, :keys].to(dtype).contiguous(), v[:, :keys].to(dtype).contiguous()
    if unseen := _requests.first_visible_key(queries, keys, window_left):
        # These get a weight of 0, which would not cancel a NaN.
        v = torch.nn.functional.pad(v[:, unseen:], (0, 0, unseen, 0))

    sm_scale = head_dim**-0.5 if sm_scale is None else sm_scale
    logit_scale = _head_product(q, sm_scale, q_scale, k_scale, scale_q, scale_k).to(wide)
    value_scale = _head_product(q, v_scale, scale_v).to(wide)
    q = (q.to(wide) * logit_scale).to(dtype)

    rows, columns = torch.arange(queries, device=device), torch.arange(keys, device=device)
    positions = rows + (keys - queries)
    if pos_encoding_mode == "ROPE_LLAMA":
        q = _rotate(q, positions, rope_theta, rope_scale)
        k = _rotate(k, columns, rope_theta, rope_scale)
    if pos_encoding_mode == "ALIBI" and alibi_slopes is None:
        alibi_slopes = _computed_slopes(heads)
    if sinks is None:
        sinks = torch.full((heads,), -math.inf, device=device)

    out = torch.empty(queries, heads, value_dim, dtype=dtype, device=device)
    lse = torch.empty(queries, heads, dtype=wide, device=device)
    chunk_rows = 1 if batch_invariant else max(1, _LOGITS_PER_CHUNK // max(1, heads * keys))
    for start in range(0, queries, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        offsets = columns - positions[chunk, None]
        if packed_custom_mask is not None:
            bits = rows[chunk, None] * capacity + columns
            visible = (packed_custom_mask.flatten()[bits // 8] >> bits % 8) % 2 == 1
        elif custom_mask is not None:
            visible = custom_mask.reshape(queries, capacity)[chunk, :keys]
        else:
            visible = offsets <= (0 if causal else queries)
        if window_left >= 0:
            visible = visible & (offsets >= -window_left)
        if 0 <= window_right < queries:
            visible = visible & (offsets <= window_right)
        if is_padding is not None:
            visible = visible & ~is_padding
        chunk_q, chunk_k, chunk_v = q[:, chunk], k, v
        if batch_invariant:  # A matmul's order of sums depends on shapes, strides and alignment.
            seen = visible[0].nonzero()[:, 0]
            chunk_q = chunk_q.clone(memory_format=torch.contiguous_format)
            chunk_k, chunk_v, offsets, visible = (
                x.index_select(1, seen) for x in (k, v, offsets, visible)
            )

        logits = _grouped_matmul(chunk_q, chunk_k.mT).to(wide)
        if logits_soft_cap:
            logits = logits_soft_cap * torch.tanh(logits / logits_soft_cap)
        if alibi_slopes is not None:
            distances = -offsets.abs() if symmetric_alibi else offsets
            logits = logits + alibi_slopes.to(logits).reshape(heads, 1, 1) * distances
        logits = logits.masked_fill(~visible, -math.inf)
        sink_column = sinks.to(wide)[:, None, None].expand(heads, len(offsets), 1)
        weights, chunk_lse = softmax(torch.cat([logits, sink_column], -1), -1, math.e)
        values = _grouped_matmul(weights[..., :-1].to(dtype), chunk_v)
        out[chunk] = (values * value_scale).transpose(0, 1)
        lse[chunk] = chunk_lse.T
    return out.view(*leading, value_dim), lse.view(leading)


def batch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    q_indptr: Tensor | None = None,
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
    o_scale: Scale | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    mask_indptr: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_indptr_counts_keys: bool = False,
    common_kv_end: int | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`attention` of each request with `options`, given a batch as the public function takes it."""
    if v is None:
        k, v = k.unbind(1)
    if kv_layout == "HND":
        k, v = k.transpose(-3, -2), v.transpose(-3, -2)
    if common_kv_end is not None and block_tables is not None:
        kv_lens = torch.full([len(block_tables)], common_kv_end)
    elif common_kv_end is not None:
        k, v = k[:, :common_kv_end], v[:, :common_kv_end]
    elif kv_indptr_counts_keys and block_tables is not None and kv_indptr is not None:
        kv_lens = _requests.summed_lengths(kv_indptr, block_tables.shape[1] * k.shape[1])
    gathers = _requests.key_gathers(
        k, block_tables, kv_indptr, page_indices, kv_lens, last_page_len, kv_starts, kv_ends
    )
    # Under a window the hint has no effect, and the first pages may be anything.
    if shared_prefix_len is not None and gathers and options.get("window_left", -1) < 0:
        spans = _requests.query_rows(q.shape[:-2].numel(), len(gathers), q_indptr)
        _requests.check_shared_prefix(int(shared_prefix_len), k, gathers, spans)
    masks = custom_mask if packed_custom_mask is None else packed_custom_mask
    mask_starts = [] if mask_indptr is None else mask_indptr.tolist()

    def attend(b: int, rows: slice, queries: Tensor) -> tuple[Tensor, Tensor]:
        seen_by = len(queries), options.get("window_left", -1)
        keys, values, mask = gathers[b](k, *seen_by), gathers[b](v, *seen_by), None
        is_padding = None
        if kv_pad_counts is not None:
            is_padding = gathers[b](kv_pad_counts.diff() != 0, *seen_by)
        if masks is not None:
            mask = _requests.flat_mask(masks, b, mask_starts[b], len(queries), len(keys))
        elif tree_mask is not None:
            mask = _requests.tree_mask(tree_mask.flatten(0, -2)[rows], b, len(keys))
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(gathers), -1)[b]
        return attention(
            queries, keys, values, custom_mask=mask, is_padding=is_padding, scale_v=o_scale,
            alibi_slopes=slopes, dtype=dtype, **options,
        )  # fmt: skip

    return _each_request(attend, q, q_indptr, len(gathers), v.shape[-1], dtype)


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    *,
    q_indptr: Tensor | None = None,
    block_tables: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    kv_lens: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`attention` of each request with `options`, over one KV head: K is ckv and kpe, V is ckv."""
    gathers = _requests.key_gathers(ckv, block_tables, kv_indptr, page_indices, kv_lens)
    q, value_dim = torch.cat([q_nope, q_pe], -1), ckv.shape[-1]

    def attend(b: int, rows: slice, queries: Tensor) -> tuple[Tensor, Tensor]:
        keys = torch.cat([gathers[b](x, len(queries), -1) for x in (ckv, kpe)], -1)[:, None]
        return attention(queries, keys, keys[..., :value_dim], dtype=dtype, **options)

    return _each_request(attend, q, q_indptr, len(gathers), value_dim, dtype)


def alibi_slopes(heads: int) -> Tensor:
    """The ALiBi slope of each query head, in float64."""
    n = 1 << (heads.bit_length() - 1)
    exponents = [8 * (h + 1) / n for h in range(n)]
    exponents += [4 * (2 * t + 1) / n for t in range(heads - n)]
    return torch.tensor([2**-exponent for exponent in exponents], dtype=torch.float64)


_computed_slopes = alibi_slopes  # For `attention`, whose parameter hides that name.


def _results(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    o_dtype: Any = None,
    natural_transposed_lse: bool | None = None,
    **_: Any,
) -> Forms:
    dtype = o_dtype or (torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype)
    shape = q.shape[:-1] + (k if v is None else v).shape[-1:]
    rows = (*q.shape[:-3], *q.shape[-3:-1][::-1]) if natural_transposed_lse else q.shape[:-1]
    return {"out": (shape, dtype), "lse": (rows, torch.float32)}


def _mla_results(q_nope: Tensor, ckv: Tensor, **_: Any) -> Forms:
    return _results(q_nope, ckv, None)


def _write(
    function: Callable[..., tuple[Tensor, Tensor]],
    out: Tensor,
    lse: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    max_q_len: int | None = None,
    natural_transposed_lse: bool = False,
    **arguments: Any,
) -> None:
    """The type is that of `out` by now, and a hint changes no result."""
    results = function(**arguments)
    out.copy_(results[0])
    if lse is not None:
        lse.copy_(results[1].mT * math.log(2) if natural_transposed_lse else results[1])


@cpu_path("decode", "prefill", results=_results)
def _single_on_cpu(k: Tensor, kv_len: Tensor | None = None, **arguments: Any) -> None:
    capacity = k.shape[arguments.get("kv_layout", "NHD").index("N")]
    if kv_len is not None and not 0 <= int(kv_len) <= capacity:
        raise ValueError(f"kv_len is {int(kv_len)}; expected 0 to {capacity}, the length of k")
    _write(attention, k=k, kv_len=kv_len, **arguments)


def _with_shared_level(
    prefix_q_indptr: Tensor | None = None,
    prefix_kv_indptr: Tensor | None = None,
    prefix_page_indices: Tensor | None = None,
    prefix_last_page_len: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor]:
    """`batch_attention`, in which groups of rows may also see the keys of a cascade's level."""
    own = batch_attention(**arguments)
    if prefix_q_indptr is None:
        return own
    shared = batch_attention(
        q_indptr=prefix_q_indptr, kv_indptr=prefix_kv_indptr, page_indices=prefix_page_indices,
        last_page_len=prefix_last_page_len,
        **{name: x for name, x in arguments.items() if name in _OF_EVERY_LEVEL},
    )  # fmt: skip
    return merge_states(*(torch.stack(parts, 1) for parts in zip(shared, own, strict=True)))


cpu_path("batch_attention", results=_results)(functools.partial(_write, _with_shared_level))
cpu_path("mla_attention", results=_mla_results)(functools.partial(_write, mla_attention))


def _each_request(
    attend: Callable[[int, slice, Tensor], tuple[Tensor, Tensor]],
    q: Tensor,
    q_indptr: Tensor | None,
    batch: int,
    value_dim: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The results of `attend(request, rows, queries)`, with 0 and -inf in the rows of none."""
    out = q.new_zeros((*q.shape[:-1], value_dim), dtype=dtype)
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=at_least_float32(dtype))
    q, flat_out, flat_lse = q.flatten(0, -3), out.flatten(0, -3), lse.flatten(0, -2)
    for b, rows in enumerate(_requests.query_rows(len(q), batch, q_indptr)):
        if rows.stop > rows.start:
            flat_out[rows], flat_lse[rows] = attend(b, rows, q[rows])
    return out, lse


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`[Hq, rows, n] @ [Hkv, n, m]`, without repeating `b` for each head of a group."""
    heads, rows, inner = a.shape
    product = a.reshape(len(b), heads // len(b) * rows, inner) @ b
    return product.reshape(heads, rows, b.shape[-1])


def _head_product(q: Tensor, *scales: Scale | None) -> Tensor:
    """The product, as `[Hq, 1, 1]`, of scales given for all heads, per KV head or per head."""
    product = torch.ones(len(q), dtype=torch.float64, device=q.device)
    for scale in scales:
        if isinstance(scale, Tensor):
            product *= scale.flatten().repeat_interleave(len(q) // scale.numel())
        elif scale is not None:
            product *= scale
    return product[:, None, None]


def _rotate(x: Tensor, positions: Tensor, theta: float | None, scale: float | None) -> Tensor:
    """RoPE on `[heads, tokens, D]`. Angles are float64: float32 is 0.003 off at position 65536."""
    half = x.shape[-1] // 2
    exponents = torch.arange(half, dtype=torch.float64, device=x.device) / half
    angles = positions[:, None] * (theta or 1e4) ** -exponents / (scale or 1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    low, high = x[..., :half], x[..., half:]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
