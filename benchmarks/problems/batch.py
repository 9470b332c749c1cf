"""Attention for a batch of requests, over a paged or ragged cache."""

import functools
import itertools
import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..harness.spec import Call
from .attention import Attention

RAGGED = 0  # As a page size.
TABLE_KEYS = 40960  # An engine's table has room for the model's whole context, here Qwen3's.
Metadata = dict[str, Tensor]


@dataclass(frozen=True)
class Requests:
    """Causal requests of these lengths, whose pages are shuffled."""

    keys: tuple[int, ...]
    queries: tuple[int, ...]
    page_size: int = 16
    capacity: int = TABLE_KEYS  # The block table has room for this many keys, or for the longest.

    @property
    def decode(self) -> bool:
        return max(self.queries) == 1

    @property
    def uniform(self) -> bool:
        return len(set(self.keys)) == len(set(self.queries)) == 1

    def padded(self, empty: int) -> "Requests":
        """As in a graph for more requests. Those added have no keys, and a row only in decode."""
        queries = self.queries + (int(self.decode),) * empty
        return replace(self, keys=self.keys + (0,) * empty, queries=queries)

    @functools.cached_property
    def spans(self) -> list[int]:
        """Each request's number of pages, or of ragged keys."""
        return [-(-keys // (self.page_size or 1)) for keys in self.keys]

    @property
    def stored_spans(self) -> list[int]:
        """The runs of pages that the cache holds."""
        return self.spans

    def page_list(self, stored: tuple[Tensor, ...]) -> Tensor:
        """Each request's pages in turn, from those of each stored run."""
        return torch.cat(stored)

    @functools.cached_property
    def host_metadata(self) -> Metadata:
        """In every form that some contender takes, under the names of `batch_attention`."""
        lists = {
            "q_indptr": [0, *itertools.accumulate(self.queries)],
            "kv_indptr": [0, *itertools.accumulate(self.spans)],
            "kv_lens": self.keys,
        }
        found = {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}
        if self.page_size == RAGGED:
            return found
        seeded = torch.Generator().manual_seed(0)
        stored = torch.randperm(sum(self.stored_spans), generator=seeded, dtype=torch.int32)
        pages = self.page_list(stored.split(self.stored_spans))
        width = -(-self.most_keys // self.page_size)
        table = torch.zeros(len(self.keys), width, dtype=torch.int32)
        for row, own in zip(table, pages.split(self.spans), strict=True):
            row[: len(own)] = own
        last = ((found["kv_lens"] - 1) % self.page_size + 1).minimum(found["kv_lens"])
        return found | {"page_indices": pages, "last_page_len": last, "block_tables": table}

    def metadata(self, device: torch.device) -> Metadata:
        """A copy for one call, so that it is as cold in L2 as that call's K and V."""
        return {name: tensor.clone() for name, tensor in _uploaded(self, device).items()}

    @property
    def most_keys(self) -> int:
        """The bound on lengths that the host knows: a table's capacity, as under a CUDA graph."""
        return max(*self.keys, self.capacity if self.page_size else 0)

    def keys_of(self, request: int, cache: Tensor, metadata: Metadata) -> Tensor:
        """One request's part of an NHD cache, as `[keys, ...]`."""
        span = slice(*self.host_metadata["kv_indptr"][request : request + 2].tolist())
        if self.page_size == RAGGED:
            return cache[span]
        pages = cache.view(torch.uint8)[metadata["page_indices"][span]].view(cache.dtype)
        return pages.flatten(0, 1)[: self.keys[request]]

    def paged(self, rows: Tensor, metadata: Metadata) -> Tensor:
        """The NHD cache of a batch of one request, from its `[keys, ...]`."""
        in_order = rows.new_zeros(sum(self.spans), self.page_size, *rows.shape[1:])
        in_order.flatten(0, 1)[: len(rows)] = rows
        return in_order[metadata["page_indices"].argsort()]

    def rows_of(self, request: int) -> slice:
        return slice(*self.host_metadata["q_indptr"][request : request + 2].tolist())


@functools.lru_cache(maxsize=1)
def _uploaded(requests: Requests, device: torch.device) -> Metadata:
    return {name: tensor.to(device) for name, tensor in requests.host_metadata.items()}


def between(seeded: random.Random, least: int, most: int) -> int:
    """Evenly on a logarithmic scale."""
    return round(least * (most / least) ** seeded.random())


def lengths(seeded: random.Random, count: int, longest: int) -> tuple[int, ...]:
    """Nearly equal, uneven or very uneven."""
    least = max(1, longest // seeded.choice([2, 8, 64]))
    return (longest, *(between(seeded, least, longest) for _ in range(count - 1)))


def uneven(count: int, least: int, most: int) -> tuple[int, ...]:
    """Always the same lengths."""
    seeded = random.Random(count)
    return tuple(between(seeded, least, most) for _ in range(count))


def sinks_of(metadata: Metadata) -> Metadata:
    """The sinks as a keyword argument, if there are any."""
    return {"sinks": metadata["sinks"]} if "sinks" in metadata else {}


def decoding(*keys: int, tokens: int = 1, **options: Any) -> Requests:
    return Requests(keys, (tokens,) * len(keys), **options)


@dataclass(frozen=True)
class Batch:
    """Inputs are q, K, V and a dict of the metadata and tensor options.

    `form` gives the heads, types and options, and has no keys of its own.
    """

    requests: Requests
    form: Attention = Attention(0)

    def request(self, index: int) -> Attention:
        keys, queries = self.requests.keys[index], self.requests.queries[index]
        return replace(self.form, keys=keys, queries=queries, causal=not self.requests.decode)

    @functools.cached_property
    def _live(self) -> list[int]:
        return [index for index, keys in enumerate(self.requests.keys) if keys]

    @functools.cached_property
    def flops(self) -> int:
        return sum(self.request(index).flops for index in self._live)

    @functools.cached_property
    def bytes(self) -> int:
        return sum(self.request(index).bytes for index in self._live)

    def inputs(self, pool) -> tuple:
        requests, form = self.requests, self.form
        q = pool.take((sum(requests.queries), form.heads, form.head_dims[0]), form.dtypes[0])
        pages = [sum(requests.stored_spans)] if requests.page_size else []
        page = (requests.page_size or sum(requests.keys), form.kv_heads)
        page = page if form.layout == "NHD" else page[::-1]
        k, v = (pool.take((*pages, *page, dim), form.dtypes[1]) for dim in form.head_dims)
        return q, k, v, requests.metadata(pool.device) | form.tensor_options(pool)

    def request_inputs(self, index: int, q, k, v, metadata) -> tuple:
        """The inputs of `self.request(index)`."""

        def swap(cache: Tensor) -> Tensor:
            return cache if self.form.layout == "NHD" else cache.transpose(-3, -2)

        k, v = (swap(self.requests.keys_of(index, swap(cache), metadata)) for cache in (k, v))
        return q[self.requests.rows_of(index)], k, v, sinks_of(metadata)

    def error(self, inputs: tuple, call: Call) -> float:
        """The largest of the first, middle, last and longest requests'."""
        result, live, errors = call(), self._live, []
        longest = max(live, key=self.requests.keys.__getitem__)
        for index in {live[0], live[len(live) // 2], live[-1], longest}:
            rows = functools.partial(result.__getitem__, self.requests.rows_of(index))
            errors.append(self.request(index).error(self.request_inputs(index, *inputs), rows))
        return torch.tensor(errors).max().item()

    def as_dense(self, *tensors: Tensor) -> list[Tensor]:
        """Views `[B, tokens, heads, D]` of the ragged tensors of uniform requests."""
        return [tensor.unflatten(0, (len(self.requests.keys), -1)) for tensor in tensors]
