"""Takes a batch apart on the host, for the reference: each request's rows, keys and mask.

A value that points outside its tensor raises `ValueError` here, where a kernel would assert.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

# Gives one request's keys in order, from a cache whose keys come before its heads. It is told the
# request's queries and window too, since the table's entries before the window may be anything.
Gather = Callable[[Tensor, int, int], Tensor]


def first_visible_key(queries: int, keys: int, window_left: int) -> int:
    return 0 if window_left < 0 else max(keys - queries - window_left, 0)


def query_rows(tokens: int, batch: int, q_indptr: Tensor | None) -> list[slice]:
    if q_indptr is not None:
        return spans("q_indptr", q_indptr, tokens, "the rows of q")
    return [slice(b * tokens // batch, (b + 1) * tokens // batch) for b in range(batch)]


def summed_lengths(kv_indptr: Tensor, room: int) -> Tensor:
    """The lengths whose running sums are `kv_indptr`, for requests with `room` slots each."""
    for b, span in enumerate(spans("kv_indptr", kv_indptr, 2**31 - 1, "as offsets never fall")):
        limit = "the slots of the request's pages"
        _within("kv_indptr", b + 1, span.stop, span.start, span.start + room, limit)
    return kv_indptr.diff()


def key_gathers(
    k: Tensor,
    block_tables: Tensor | None,
    kv_indptr: Tensor | None,
    page_indices: Tensor | None,
    kv_lens: Tensor | None,
    last_page_len: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
) -> list[Gather]:
    if block_tables is not None:
        return _paged(k, "block_tables", list(block_tables), kv_lens, None)
    if kv_indptr is None:
        return _padded(k, kv_starts, kv_ends, kv_lens)
    if page_indices is None:
        return _ragged(k, kv_indptr, kv_lens)
    rows = spans("kv_indptr", kv_indptr, len(page_indices), "the length of page_indices")
    return _paged(k, "page_indices", [page_indices[row] for row in rows], kv_lens, last_page_len)


def check_shared_prefix(length: int, k: Tensor, gathers: list[Gather], rows: list[slice]) -> None:
    """Raises where a kernel would give a request the first one's keys in place of its own."""
    page_count, page_size = k.shape[:2]
    page_of_slot = torch.arange(page_count, device=k.device)[:, None].expand(-1, page_size)
    first = gathers[0](page_of_slot, 0, -1)
    shared = min(max(length, 0), len(first)) // page_size * page_size
    for b, (gather, span) in enumerate(zip(gathers, rows, strict=True)):
        if queries := span.stop - span.start:
            own = gather(page_of_slot, queries, -1)
            if len(own) - queries >= shared and not torch.equal(own[:shared], first[:shared]):
                common = int((own[:shared] != first[:shared]).nonzero()[0])
                raise ValueError(
                    f"shared_prefix_len is {length}; expected at most {common}, the keys that "
                    f"request {b} has in the first request's pages"
                )


def flat_mask(mask: Tensor, request: int, start: int, queries: int, keys: int) -> Tensor:
    """A request's bool `[M, N]` mask, from element `start` of a bool or a packed one."""
    size = queries * keys if mask.dtype == torch.bool else -(-queries * keys // 8)
    if size and not 0 <= start <= len(mask) - size:
        raise ValueError(
            f"mask_indptr[{request}] is {start}; expected room from there for the request's "
            f"{size} elements, in a mask of {len(mask)}"
        )
    return _as_bool(mask[start : start + size])[: queries * keys].reshape(queries, keys)


def tree_mask(rows: Tensor, request: int, keys: int) -> Tensor:
    """A request's bool `[M, N]` mask, from its rows of a tree mask."""
    rows, queries = _as_bool(rows), len(rows)
    if rows.shape[1] < queries:
        raise ValueError(
            f"tree_mask has {rows.shape[1]} columns; expected one for each of the {queries} "
            f"queries of request {request}"
        )
    return torch.cat([rows.new_ones(queries, keys), rows[:, :queries]], 1)[:, queries:]


def _as_bool(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    return ((mask[..., None] >> torch.arange(8, device=mask.device)) % 2 == 1).flatten(-2)


def _within(name: str, index: int, value: int, low: int, high: int, limit: str) -> int:
    if not low <= value <= high:
        raise ValueError(f"{name}[{index}] is {value}; expected {low} to {high}, {limit}")
    return value


def spans(name: str, indptr: Tensor, total: int, limit: str) -> list[slice]:
    offsets = indptr.tolist()
    for index, (previous, offset) in enumerate(itertools.pairwise([0, *offsets])):
        _within(name, index, offset, previous, total, limit)
    return [slice(*pair) for pair in itertools.pairwise(offsets)]


def _limited(name: str, given: Tensor | None, rooms: list[int], limit: str) -> list[int]:
    """The `given` lengths, which default to all the room that each request has."""
    if given is None:
        return rooms
    return [_within(name, b, n, 0, rooms[b], limit) for b, n in enumerate(given.tolist())]


def _paged(
    k: Tensor, name: str, tables: list[Tensor], kv_lens: Tensor | None, last_page_len: Tensor | None
) -> list[Gather]:
    page_count, page_size = k.shape[:2]
    rooms = [len(pages) * page_size for pages in tables]
    lengths = _limited("kv_lens", kv_lens, rooms, "the slots of the request's pages")
    for b, last in enumerate([] if last_page_len is None else last_page_len.tolist()):
        if lengths[b]:
            last = _within("last_page_len", b, last, 0, page_size, "the page size")
            lengths[b] -= page_size - last

    def gather(request: int, cache: Tensor, queries: int, window_left: int) -> Tensor:
        length = lengths[request]
        pages = tables[request][: -(-length // page_size)].clone()
        pages[: first_visible_key(queries, length, window_left) // page_size] = 0
        for page in pages[(pages < 0) | (pages >= page_count)][:1].tolist():
            raise ValueError(
                f"{name} holds page {page} for request {request}; expected 0 to {page_count - 1}"
            )
        return cache[pages].flatten(0, 1)[:length]

    return [functools.partial(gather, request) for request in range(len(tables))]


def _ragged(k: Tensor, kv_indptr: Tensor, kv_lens: Tensor | None) -> list[Gather]:
    rows = spans("kv_indptr", kv_indptr, len(k), "the length of k")
    lengths = _limited("kv_lens", kv_lens, [s.stop - s.start for s in rows], "its span of k")
    return [_at(slice(s.start, s.start + n)) for s, n in zip(rows, lengths, strict=True)]


def _padded(
    k: Tensor, kv_starts: Tensor | None, kv_ends: Tensor | None, kv_lens: Tensor | None
) -> list[Gather]:
    batch, slots = k.shape[:2]
    starts = [0] * batch
    if kv_starts is not None:
        starts = _limited("kv_starts", kv_starts, [slots] * batch, "the length of k")
    lengths = _limited("kv_lens", kv_lens, [slots - start for start in starts], "the rest of k")
    for b, end in enumerate([] if kv_ends is None else kv_ends.tolist()):
        lengths[b] = _within("kv_ends", b, end, starts[b], slots, "the length of k") - starts[b]
    return [_at((b, slice(start, start + lengths[b]))) for b, start in enumerate(starts)]


def _at(index: slice | tuple[int, slice]) -> Gather:
    return lambda cache, *_: cache[index]
