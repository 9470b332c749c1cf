"""Decode of requests that share a prefix, described both as a plain batch and as two levels."""

import functools
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from ..harness.spec import Call
from .batch import Batch, Metadata, Requests


@dataclass(frozen=True)
class SharingRequests(Requests):
    """Every request starts with the same pages."""

    shared_pages: int = 0

    @property
    def shared_keys(self) -> int:
        return self.shared_pages * self.page_size

    @property
    def stored_spans(self) -> list[int]:
        return [self.shared_pages, *(span - self.shared_pages for span in self.spans)]

    def page_list(self, stored: tuple[Tensor, ...]) -> Tensor:
        shared, *own = stored
        return torch.cat([part for pages in own for part in (shared, pages)])

    def levels(self, metadata: Metadata) -> list[list[Tensor]]:
        """The first four arguments of a cascade's plan."""
        count, pages, table = len(self.keys), self.shared_pages, metadata["block_tables"]
        ints = functools.partial(torch.tensor, dtype=torch.int32, device=table.device)
        own = [row[pages:span] for row, span in zip(table, self.spans, strict=True)]
        return [
            [ints([0, count]), metadata["q_indptr"]],
            [ints([0, pages]), metadata["kv_indptr"] - pages * ints(range(count + 1))],
            [table[0, :pages], torch.cat(own)],
            [ints([self.page_size]), metadata["last_page_len"]],
        ]


@dataclass(frozen=True)
class SharedPrefix(Batch):
    requests: SharingRequests

    @classmethod
    def of(cls, count: int, shared: int, own: int, **fields) -> "SharedPrefix":
        """`shared` is a whole number of pages."""
        lengths = (shared + own,) * count, (1,) * count
        return cls(SharingRequests(*lengths, shared_pages=shared // Requests.page_size), **fields)

    @functools.cached_property
    def bytes(self) -> int:
        """The shared keys count once."""
        requests = self.requests
        shared = replace(self.form, keys=requests.shared_keys)
        return super().bytes - (len(requests.keys) - 1) * (shared.bytes - self.form.bytes)

    def cascade_run(self, library: ModuleType, workspace: Tensor, q, k, v, metadata) -> Call:
        """A planned run of the cascade wrapper, of FlashInfer or of our package."""
        wrapper = library.MultiLevelCascadeAttentionWrapper(2, workspace, self.form.layout)
        sizes = self.form.heads, self.form.kv_heads, q.shape[-1], self.requests.page_size
        types = {"q_data_type": q.dtype, "kv_data_type": k.dtype}
        wrapper.plan(*self.requests.levels(metadata), *sizes, **types)
        return functools.partial(wrapper.run, q, (k, v))
