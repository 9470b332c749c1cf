"""Rotary position embedding, alone and fused with the norms and the cache write."""

import math
from typing import Any

import torch
from torch import Tensor

from ._common import Forms, Scale, check_range, cpu_path
from ._norm import norm
from ._page import as_nhd, batch_indices_positions, store


def cos_sin_table(
    positions: Tensor,
    rotary_dim: int,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    is_llama31: bool = False,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: float = 8192,
) -> Tensor:
    """float64 `[positions, rotary_dim]`: the cosines of a position's angles, then their sines."""
    pairs = torch.arange(rotary_dim // 2, dtype=torch.float64, device=positions.device)
    frequencies = rope_theta ** (-2 * pairs / rotary_dim)
    spared = torch.zeros_like(frequencies)
    if is_llama31:
        turns = frequencies * old_context_len / (2 * math.pi)
        spared = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    angles = positions[:, None] * (frequencies * (spared + (1 - spared) / rope_scale))
    return torch.cat([angles.cos(), angles.sin()], 1)


def rope(
    x: Tensor, cos_sin: Tensor, interleave: bool = False, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Rotates the first dimensions of `[tokens, heads, D]` by a row of `cos_sin` for each token."""
    cos, sin = cos_sin.to(dtype)[:, None].tensor_split(2, -1)
    pairs, out = cos.shape[-1], x.to(dtype, copy=True)
    if interleave:
        first, second = out[..., 0 : 2 * pairs : 2], out[..., 1 : 2 * pairs : 2]
    else:
        first, second = out[..., :pairs], out[..., pairs : 2 * pairs]
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return out


def _rotate_into(out: Tensor, cos_sin: Tensor, interleave: bool) -> None:
    rotated = out[..., : cos_sin.shape[1]]  # The other dimensions keep their bits.
    rotated.copy_(rope(rotated, cos_sin, interleave))


def _rows(cos_sin_cache: Tensor, positions: Tensor) -> Tensor:
    check_range("positions", positions, 0, len(cos_sin_cache) - 1)
    return cos_sin_cache[positions]


def _like_inputs(**given: Any) -> Forms:
    names = ["q", "k"] if "q" in given else ["query", "key"]
    return {f"{name}_rope": (given[name].shape, given[name].dtype) for name in names}


@cpu_path("apply_rope", "apply_rope_pos_ids", results=_like_inputs)
@cpu_path("apply_rope_inplace", "apply_rope_pos_ids_inplace")
def _rope_on_cpu(
    q: Tensor,
    k: Tensor,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    rotary_dim: int | None = None,
    interleave: bool = False,
    **others: Any,
) -> None:
    tokens = slice(None)
    if "indptr" in others:
        indptr = others.pop("indptr")
        positions = batch_indices_positions(indptr, others.pop("offsets"), len(q))[1]
        tokens = slice(*indptr[[0, -1]].clamp(min=0).tolist())
    else:
        positions = others.pop("pos_ids")
    cos_sin = cos_sin_table(positions[tokens], rotary_dim or q.shape[-1], **others)
    for x, out in (q, q_rope), (k, k_rope):
        _rotate_into((x if out is None else out.copy_(x))[tokens], cos_sin, interleave)


@cpu_path("apply_rope_with_table", results=_like_inputs)
@cpu_path("apply_rope_with_table_inplace")
def _rope_by_table_on_cpu(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
) -> None:
    cos_sin = _rows(cos_sin_cache, positions)
    for x, out in (query, query_rope), (key, key_rope):
        out = x if out is None else out.copy_(x)
        if out.dim() == 2:
            out = out.unflatten(1, (out.shape[1] // head_size, head_size))
        _rotate_into(out, cos_sin, not is_neox)


@cpu_path("rope_append", "append_to_slots")
def _rope_append_on_cpu(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    q: Tensor | None = None,
    positions: Tensor | None = None,
    cos_sin_cache: Tensor | None = None,
    is_neox: bool = True,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    kv_layout: str = "NHD",
) -> None:
    k_cache, v_cache = as_nhd(k_cache, kv_layout), as_nhd(v_cache, kv_layout)
    check_range("slots", slots.clamp(min=-1), -1, k_cache.shape[0] * k_cache.shape[1] - 1)
    cos_sin = (
        None if cos_sin_cache is None or positions is None else _rows(cos_sin_cache, positions)
    )

    def update(x: Tensor, weight: Tensor | None) -> Tensor:
        """Returns the new values before they are rounded."""
        if weight is None and cos_sin is None:
            return x
        wide = x.float() if weight is None else norm(x, weight, eps=eps)
        wide = wide if cos_sin is None else rope(wide, cos_sin, not is_neox)
        changed = cos_sin.shape[1] if cos_sin is not None and weight is None else None
        x[..., :changed] = wide[..., :changed]
        return wide

    if q is not None:
        update(q, q_weight)
    unrounded = update(k, k_weight)
    store(k_cache, slots, k if k.dtype == k_cache.dtype else unrounded, k_scale)
    store(v_cache, slots, v, v_scale)
