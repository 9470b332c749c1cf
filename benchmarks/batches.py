"""Attention for a batch of requests, and the contenders for it."""

import functools
import itertools
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashinfer_lite

from . import attention, flashinfer_peer, ours
from .attention import Attention
from .harness.spec import Call, Contender

RAGGED = 0  # As a page size.
Metadata = dict[str, Tensor]
# XQA is compiled for each head dim, page size and group size. These are the ones that we build.
_XQA_SHAPES = {(128, 16, 4), (128, 16, 8)}
_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)


@dataclass(frozen=True)
class Requests:
    """Causal requests of these lengths, whose pages are shuffled."""

    keys: tuple[int, ...]
    queries: tuple[int, ...]
    page_size: int = 16
    capacity: int = 0  # The block table has room for this many keys a request, if that is more.
    page_list: bool = False  # We get that in place of the block table.

    @property
    def decode(self) -> bool:
        return max(self.queries) == 1

    @property
    def uniform(self) -> bool:
        return len(set(self.keys)) == len(set(self.queries)) == 1

    @functools.cached_property
    def spans(self) -> list[int]:
        """Each request's number of pages, or of ragged keys."""
        return [-(-keys // (self.page_size or 1)) for keys in self.keys]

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
        pages = torch.randperm(sum(self.spans), generator=seeded, dtype=torch.int32)
        width = max(*self.spans, self.capacity // self.page_size)
        table = torch.zeros(len(self.keys), width, dtype=torch.int32)
        for row, own in zip(table, pages.split(self.spans), strict=True):
            row[: len(own)] = own
        last = (found["kv_lens"] - 1) % self.page_size + 1
        return found | {"page_indices": pages, "last_page_len": last, "block_tables": table}

    def metadata(self, device: torch.device) -> Metadata:
        """A copy for one call, so that it is as cold in L2 as that call's K and V."""
        return {name: tensor.clone() for name, tensor in _uploaded(self, device).items()}

    def our_options(self, metadata: Metadata) -> dict[str, Any]:
        """As an engine would write them, which knows its longest query."""
        names = ["kv_indptr", "page_indices"] if self.page_list else ["block_tables"]
        names = ["kv_indptr"] if self.page_size == RAGGED else [*names, "kv_lens"]
        prefill = {"q_indptr": metadata["q_indptr"], "max_q_len": max(self.queries), "causal": True}
        return {name: metadata[name] for name in names} | ({} if self.decode else prefill)

    def keys_of(self, request: int, cache: Tensor, metadata: Metadata) -> Tensor:
        """One request's part of an NHD cache, as `[keys, ...]`."""
        span = slice(*self.host_metadata["kv_indptr"][request : request + 2].tolist())
        if self.page_size == RAGGED:
            return cache[span]
        pages = cache.view(torch.uint8)[metadata["page_indices"][span]].view(cache.dtype)
        return pages.flatten(0, 1)[: self.keys[request]]

    def rows_of(self, request: int) -> slice:
        return slice(*self.host_metadata["q_indptr"][request : request + 2].tolist())


@functools.lru_cache(maxsize=1)
def _uploaded(requests: Requests, device: torch.device) -> Metadata:
    return {name: tensor.to(device) for name, tensor in requests.host_metadata.items()}


def decoding(*keys: int, tokens: int = 1, **options: Any) -> Requests:
    return Requests(keys, (tokens,) * len(keys), **options)


@dataclass(frozen=True)
class Batch:
    """Inputs are q, K, V and the metadata. `form` gives the heads, types and layout."""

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
        pages = [sum(requests.spans)] if requests.page_size else []
        page = (requests.page_size or sum(requests.keys), form.kv_heads)
        page = page if form.layout == "NHD" else page[::-1]
        k, v = (pool.take((*pages, *page, dim), form.dtypes[1]) for dim in form.head_dims)
        return q, k, v, requests.metadata(pool.device)

    def request_inputs(self, index: int, q, k, v, metadata) -> tuple:
        """The inputs of `self.request(index)`."""

        def swap(cache: Tensor) -> Tensor:
            return cache if self.form.layout == "NHD" else cache.transpose(-3, -2)

        k, v = (swap(self.requests.keys_of(index, swap(cache), metadata)) for cache in (k, v))
        return q[self.requests.rows_of(index)], k, v, {}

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


def our_call(problem: Batch, name: str = "ours") -> Contender:
    form = problem.form

    def bind(q, k, v, metadata) -> Call:
        options = problem.requests.our_options(metadata) | form.options
        return functools.partial(flashinfer_lite.batch_attention, q, k, v, **options)

    variant = (*form.dtypes, *form.head_dims, False, False)
    return Contender(name, problem, bind, needs=ours.needs("batch", *variant))


def dense_prefill(problem: Batch) -> Contender:
    """Uniform requests as more heads of one single-request call, and others as a call each."""
    count, first = len(problem.requests.keys), problem.request(0)
    if problem.requests.uniform:
        wide = replace(first, heads=count * first.heads, kv_heads=count * first.kv_heads)
        return attention.our_call(wide, "regular")
    ragged = replace(problem, requests=replace(problem.requests, page_size=RAGGED))
    singles = [attention.our_call(ragged.request(index)) for index in range(count)]

    def bind(*inputs) -> Call:
        calls = [each.bind(*ragged.request_inputs(i, *inputs)) for i, each in enumerate(singles)]
        return lambda: [call() for call in calls]

    return Contender("regular", ragged, bind, needs=singles[0].needs, as_ours=torch.cat)


def two_halves(problem: Batch) -> Contender:
    """One call for the decoding requests, which come first, and another for the rest."""
    requests, split = problem.requests, problem.requests.queries.count(1)

    def bind(q, k, v, metadata) -> Call:
        def half(part: slice, **options: Any) -> Call:
            options |= {name: metadata[name][part] for name in ("block_tables", "kv_lens")}
            return functools.partial(flashinfer_lite.batch_attention, q[part], k, v, **options)

        prefill = {"q_indptr": metadata["q_indptr"][split:] - split, "causal": True}
        decode = half(slice(split))
        rest = half(slice(split, None), max_q_len=max(requests.queries), **prefill)
        return lambda: [decode(), rest()]

    return replace(our_call(problem, "regular"), bind=bind, as_ours=torch.cat)


@functools.cache
def workspace(device: torch.device, user: str = "wrappers") -> Tensor:
    """XQA has its own, because its first 8 MiB hold counters that must start at zero."""
    buffer = torch.empty(512 << 20, dtype=torch.uint8, device=device)
    buffer[: 8 << 20].zero_()
    return buffer


def wrapper_and_plan(
    library: ModuleType, problem: Batch, metadata: Metadata, device: torch.device, **choice: Any
) -> tuple[Any, Call]:
    """The wrapper for this problem, of FlashInfer or of our package, and a call that plans it."""
    requests, form = problem.requests, problem.form
    sizes = (form.heads, form.kv_heads, form.head_dims[0])
    options = {"q_data_type": form.dtypes[0], "kv_data_type": form.dtypes[1]}
    names = ["kv_indptr"]
    if requests.page_size != RAGGED:
        names, sizes = [*names, "page_indices", "last_page_len"], (*sizes, requests.page_size)
    if requests.page_size != RAGGED and requests.decode:
        kind = "DecodeWithPaged"
    else:
        kind = "PrefillWithPaged" if requests.page_size else "PrefillWithRagged"
        names = ["q_indptr", *names]
        options |= {"causal": True, "head_dim_vo": form.head_dims[1]}
    make = getattr(library, f"Batch{kind}KVCacheWrapper")
    wrapper = make(workspace(device), form.layout, **choice)
    return wrapper, functools.partial(wrapper.plan, *map(metadata.get, names), *sizes, **options)


def wrapper_run(library: ModuleType, problem: Batch, q, k, v, metadata, **choice: Any) -> Call:
    wrapper, plan = wrapper_and_plan(library, problem, metadata, q.device, **choice)
    plan()
    cache = [(k, v)] if problem.requests.page_size else [k, v]
    return functools.partial(wrapper.run, q, *cache)


def block_table_decode(library: ModuleType, problem: Batch, q, k, v, metadata) -> Call:
    tables = (metadata["block_tables"], metadata["kv_lens"], max(problem.requests.keys))
    return functools.partial(
        library.decode.trtllm_batch_decode_with_kv_cache,
        *(q, (k, v), workspace(q.device, "xqa"), *tables),
        bmm1_scale=q.shape[-1] ** -0.5,
        kv_layout=problem.form.layout,
    )


def flashinfer_paths(problem: Batch) -> list[Contender]:
    """Every path that it has for this problem. Plans are made beforehand, and are not timed."""
    requests, form = problem.requests, problem.form
    group = form.heads // form.kv_heads

    def path(name: str, kind: str, skip_reason=None, make=wrapper_run, **choice) -> Contender:
        def bind(*inputs) -> Call:
            return make(flashinfer_peer.load(), problem, *inputs, **choice)

        module = flashinfer_peer.Module(kind, *form.dtypes, form.head_dims)
        if kind == "xqa":
            module = replace(module, page_size=requests.page_size, group=group)
        elif not requests.decode:
            ragged = requests.page_size == RAGGED
            module = replace(module, mask_mode=flashinfer_peer.CAUSAL_MASK, ragged=ragged)
        return Contender(name, problem, bind, skip_reason, (flashinfer_peer.build, module))

    if not requests.decode:
        no_fa2 = "not built for these head dims" if form.head_dims != (128, 128) else None
        no_fa3 = "not built for fp8 queries" if form.fp8 else form.beyond_plain_attention
        return [
            path("flashinfer_fa3", "batch_fa3", no_fa3, backend="fa3"),
            path("flashinfer_fa2", "batch_fa2", no_fa2, backend="fa2"),
        ]
    no_cuda_core = None if group in _CUDA_CORE_GROUPS else "it has no such group size"
    has_xqa = (form.head_dims[0], requests.page_size, group) in _XQA_SHAPES
    no_xqa = None if has_xqa else "not built for this page size and group size"
    return [
        path("flashinfer", "batch_decode", no_cuda_core),
        path("flashinfer_tc", "batch_fa2", use_tensor_cores=True),
        path("flashinfer_xqa", "xqa", no_xqa, block_table_decode),
    ]


def flash_attention_3(problem: Batch) -> Contender:
    """Uniform requests go to its dense form, which is the faster."""
    requests = problem.requests

    def bind(q, k, v, metadata) -> Call:
        import fa3_fwd_interface  # noqa: F401 (registers the operator)

        call = functools.partial(torch.ops.fa3_fwd.fwd, is_causal=True, num_splits=0)
        if requests.uniform:
            return functools.partial(call, *problem.as_dense(q, k, v))
        offsets = {"cu_seqlens_q": metadata["q_indptr"], "cu_seqlens_k": metadata["kv_indptr"]}
        longest = {"max_seqlen_q": max(requests.queries), "max_seqlen_k": max(requests.keys)}
        return functools.partial(call, q, k, v, **offsets, **longest)

    skip_reason = replace(problem.form, fp8=False).beyond_plain_attention
    skip_reason = "it has no page tables in this build" if requests.page_size else skip_reason
    return Contender("fa3", problem, bind, skip_reason, as_ours=lambda outs: outs[0].flatten(0, -3))


def cudnn(problem: Batch) -> Contender:
    """For uniform ragged requests with as many queries as keys, and no groups."""

    def bind(q, k, v, _) -> Call:
        head_major = [tensor.transpose(1, 2) for tensor in problem.as_dense(q, k, v)]

        def call() -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return F.scaled_dot_product_attention(*head_major, is_causal=True)

        return call

    def as_ours(out: Tensor) -> Tensor:
        return out.transpose(1, 2).flatten(0, 1)

    skip_reason = problem.form.beyond_plain_attention
    return Contender("torch_cudnn", problem, bind, skip_reason, as_ours=as_ours)
