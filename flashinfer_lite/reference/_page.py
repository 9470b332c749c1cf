"""Writes to a paged cache. An index that would stop a kernel raises `ValueError` here."""

from typing import Any

import torch
from torch import Tensor

from ._common import Forms, Scale, check_range, cpu_path
from ._norm import saturate
from ._requests import spans


def batch_indices_positions(indptr: Tensor, first: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's request, and its position if request b starts at `first[b]`; or -1 and 0."""
    indptr, token = indptr.long().contiguous(), torch.arange(tokens, device=indptr.device)
    request = torch.searchsorted(indptr, token, right=True) - 1
    request[request == len(first)] = -1
    shifts = torch.cat([first - indptr[:-1], indptr.new_zeros(1)])
    return request, (token + shifts[request]) * (request >= 0)


def page_table_slots(
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    pages: int,
    page_size: int,
) -> Tensor:
    """Each token's `page * page_size + offset`, or -1 where its request is negative."""
    spans("kv_indptr", kv_indptr, len(kv_indices), "the length of kv_indices")
    (tokens,) = torch.where(batch_indices >= 0)
    request, position = batch_indices[tokens].long(), positions[tokens].long()
    check_range("batch_indices", request, -1, len(kv_indptr) - 2, tokens)
    check_range("positions", position, 0, kv_indptr.long().diff()[request] * page_size - 1, tokens)
    entries = kv_indptr[request] + position // page_size
    check_range("kv_indices", kv_indices[entries], 0, pages - 1, entries)
    slots = torch.full(batch_indices.shape, -1, device=batch_indices.device)
    slots[tokens] = kv_indices[entries].long() * page_size + position % page_size
    return slots


def as_nhd(cache: Tensor, kv_layout: str) -> Tensor:
    """A view as `[pages, page_size, heads, D]`."""
    if cache.dim() == 3:
        return cache[:, None]
    return cache if kv_layout == "NHD" else cache.transpose(1, 2)


def store(cache: Tensor, slots: Tensor, x: Tensor, scale: Scale = 1.0) -> None:
    """Writes `[tokens, heads, D]` to an NHD cache. fp8 gets `x / scale`, unless x is fp8 too."""
    if x.dtype != cache.dtype:
        x = saturate(x.float() / torch.as_tensor(scale).reshape(-1, 1), cache.dtype)
    if cache.itemsize == 1:  # PyTorch cannot index fp8.
        cache, x = cache.view(torch.uint8), x.view(torch.uint8)
    stored, page_size = slots[slots >= 0].long(), cache.shape[1]
    cache[stored // page_size, stored % page_size] = x[slots >= 0]


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, table: dict) -> None:
    del table["kv_last_page_len"]
    slots = page_table_slots(**table, pages=len(k_cache), page_size=k_cache.shape[1])
    store(k_cache, slots, k)
    store(v_cache, slots, v)


@cpu_path("append_paged_kv_cache")
def _append_on_cpu(
    append_key: Tensor,
    append_value: Tensor,
    paged_kv_cache: Tensor,
    v_cache: Tensor | None = None,
    kv_layout: str = "NHD",
    **table: Tensor,
) -> None:
    k_cache, v_cache = paged_kv_cache.unbind(1) if v_cache is None else (paged_kv_cache, v_cache)
    _append(append_key, append_value, as_nhd(k_cache, kv_layout), as_nhd(v_cache, kv_layout), table)


@cpu_path("append_paged_mla_kv_cache")
def _append_mla_on_cpu(
    append_ckv: Tensor, append_kpe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, **table: Tensor
) -> None:
    k, v, k_cache, v_cache = (
        x.unsqueeze(-2) for x in (append_ckv, append_kpe, ckv_cache, kpe_cache)
    )
    _append(k, v, k_cache, v_cache, table)


def _for_each_token(nnz: int, **_: Any) -> Forms:
    return dict.fromkeys(["batch_indices", "positions"], ((nnz,), torch.int32))


@cpu_path("get_batch_indices_positions", results=_for_each_token)
def _positions_on_cpu(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int, batch_indices: Tensor, positions: Tensor
) -> None:
    request, position = batch_indices_positions(append_indptr, seq_lens - append_indptr.diff(), nnz)
    batch_indices.copy_(request)
    positions.copy_(position)


def _for_each_request(kv_indptr: Tensor, kv_last_page_len: Tensor, **_: Any) -> Forms:
    dtype = torch.promote_types(kv_indptr.dtype, kv_last_page_len.dtype)
    return {"seq_lens": (kv_last_page_len.shape, dtype)}


@cpu_path("get_seq_lens", results=_for_each_request)
def _seq_lens_on_cpu(
    kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int, seq_lens: Tensor
) -> None:
    seq_lens.copy_((kv_indptr.long().diff() - 1).clamp(min=0) * page_size + kv_last_page_len)
