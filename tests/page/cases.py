"""Random writes to a paged cache, and their calls for the tests of every operator."""

import itertools

import torch

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.support.checking import (
    F16,
    assert_no_faults,
    bits,
    changed_bits,
    describe,
    placed,
    randn,
    stray_writes,
)
from tests.support.running import Call

# Each request's new tokens, and its length with them.
REQUESTS = [(5, 21), (0, 3), (1, 16), (0, 0), (7, 7)]


def offsets_of(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def new_cache(pages, page_size, like, dtype, layout="NHD"):
    """A cache for the heads of `like`. With a page size of None, it has no such axis."""
    heads, dim = like.shape[1:]
    page = {"NHD": (page_size, heads), "HND": (heads, page_size)}[layout] if page_size else (heads,)
    return placed(randn((pages, *page, dim), dtype, like.device))


def rows_of(cache, layout):
    """A copy of the cache as `[slots, heads, D]`."""
    words = bits(cache).transpose(1, 2) if cache.dim() == 4 and layout == "HND" else bits(cache)
    return words.flatten(0, -3).clone().view(cache.dtype)


class Append:
    """A call of `append_paged_kv_cache`, or with `heads=None` of its MLA form."""

    def __init__(
        self, device, requests=REQUESTS, heads=2, dims=(128, 128), types=(F16, F16), page_size=16,
        layout="NHD", stacked=True, padding=3, index=torch.int32,
    ):  # fmt: skip
        counts = [-(-length // (page_size or 1)) for _, length in requests]
        order, size = torch.randperm(sum(counts) + 2), page_size or 1
        pages = order[:-2].split(counts)
        tokens = [(b, p) for b, (new, n) in enumerate(requests) for p in range(n - new, n)]
        slots = [int(pages[b][p // size]) * size + p % size for b, p in tokens]
        self.slots = torch.tensor(slots, dtype=torch.int64, device=device)
        tokens += [(-1, 2**30)] * padding
        k, v = (placed(randn((len(tokens), heads or 1, dim), types[0], device)) for dim in dims)
        caches = [new_cache(len(order), page_size, x, types[1], layout) for x in (k, v)]
        self.layout, self.is_mla = layout, heads is None
        if self.is_mla:
            self.function = fl.append_paged_mla_kv_cache
            names = "append_ckv", "append_kpe", "ckv_cache", "kpe_cache"
            tensors = (x.squeeze(-2) for x in (k, v, *caches))
            self.arguments = dict(zip(names, tensors, strict=True))
        else:
            self.function = fl.append_paged_kv_cache
            both = stacked and placed(torch.stack([*map(bits, caches)], 1).view(types[1]))
            self.arguments = {"append_key": k, "append_value": v, "kv_layout": layout}
            self.arguments["paged_kv_cache"] = both if stacked else tuple(caches)
        indices = {
            "batch_indices": [b for b, _ in tokens],
            "positions": [p for _, p in tokens],
            "kv_indices": order[:-2].tolist(),
            "kv_indptr": [0, *itertools.accumulate(counts)],
            "kv_last_page_len": [n and (n - 1) % size + 1 for _, n in requests],
        }
        for name, values in indices.items():
            self.arguments[name] = placed(torch.tensor(values, dtype=index, device=device))

    def check(self):
        __tracebackhide__ = True
        given = self.arguments
        if self.is_mla:
            whole = given["ckv_cache"], given["kpe_cache"]
            new = given["append_ckv"][:, None], given["append_kpe"][:, None]
            caches = [cache[:, :, None] for cache in whole]
        else:
            new, cache = (given["append_key"], given["append_value"]), given["paged_kv_cache"]
            whole, caches = (cache, cache) if type(cache) is tuple else ([cache], cache.unbind(1))
        expected = [rows_of(cache, self.layout) for cache in caches]
        for rows, x in zip(expected, new, strict=True):
            stored = x if x.dtype == rows.dtype else reference.saturate(x.float(), rows.dtype)
            bits(rows)[self.slots] = bits(stored)[: len(self.slots)]
        assert self.function(**given) is None
        got = [rows_of(cache, self.layout) for cache in caches]
        assert_no_faults(
            describe({name: x for name, x in given.items() if type(x) is not tuple}),
            *map(changed_bits, ("k cache", "v cache"), got, expected),
            *(stray_writes("the cache", cache) for cache in whole),
        )


def append(**form):
    def make(device):
        problem = Append(device, **form)
        return Call(problem.function, problem.arguments)

    return make


def batch_indices(outputs):
    def make(device):
        new, lengths = zip(*REQUESTS, strict=True)
        lengths = (torch.tensor(lengths) + torch.randint(99, [5])).to(device)
        arguments = {"append_indptr": offsets_of(new, device), "seq_lens": lengths, "nnz": 15}
        for name in outputs:
            arguments[name] = torch.full([15], -7, device=device)
        return Call(fl.get_batch_indices_positions, arguments)

    return make


def seq_lens(device):
    last = torch.randint(1, 17, [4]).to(device, torch.int32)
    pages = {"kv_indptr": offsets_of([2, 1, 9, 4], device), "kv_last_page_len": last}
    return Call(fl.get_seq_lens, pages | {"page_size": 16})


CALLS = {
    "append_paged_kv_cache": append(),
    "append_paged_mla_kv_cache": append(heads=None, dims=(512, 64)),
    "get_batch_indices_positions": batch_indices([]),
    "get_batch_indices_positions outputs": batch_indices(["batch_indices", "positions"]),
    "get_seq_lens": seq_lens,
}
KERNEL_PATHS = {
    "append vector loop": append(dims=(1032, 1032)),
    "append scalar loop": append(dims=(77, 77), layout="HND", index=torch.int64),
}
TRACED = ["append_paged_kv_cache", "get_batch_indices_positions"]
