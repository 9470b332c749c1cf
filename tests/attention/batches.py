"""Random batches, which can run themselves and check the result.

A batch starts from each request's dense keys and values, and scatters them over a cache of NaN.
Its truth comes from the dense ones, so it does not depend on any code that reads the metadata.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

import flashinfer_lite
from flashinfer_lite import reference
from tests.attention.problems import DEFAULT, NOT_FOR_THE_TRUTH, Attention, Variant, pack_bits
from tests.support.checking import (
    F16,
    F32,
    assert_no_faults,
    bits,
    describe,
    is_wrong,
    placed,
    poisoned,
    randn,
)
from tests.support.running import capture, planned

# Requests are (queries, keys). With the default group of 4, MIXED selects every size of Q tile.
DECODES = [(1, 300), (1, 1), (1, 0), (1, 2500), (1, 17), (1, 64)]
MIXED = [(1, 700), (150, 333), (0, 20), (3, 129), (1, 0), (7, 16), (2, 47), (40, 40), (20, 0)]
# Under a cluster grid, these are split 16, 1, 1, 4, 8, 2 and 1 ways.
UNEVEN = [(1, 2100), (1, 60), (1, 0), (1, 200), (1, 450), (1, 100), (1, 1)]
# A cluster merge without a number of splits. It takes few rows, unless no kernel is forced.
CLUSTER_GRID = {"merge": "cluster"}
# The prepass copies a batch's keys only if they are no more than its tokens times the group.
PROMPTS = [(150, 200), (0, 5), (40, 45), (1, 30)]

PAGED_FORMS = ["table", "list", "list lens"]
PADDED_FORMS = ["padded lens", "padded starts", "padded ends", "padded starts lens"]
KV_FORMS = [*PAGED_FORMS, "ragged", "ragged lens", *PADDED_FORMS]
MASKS = ["flat", "packed", "tree", "packed tree"]

GARBAGE = [-1, 2**31 - 1, -(2**31), 10**6]  # For table entries that must not be followed.


class Capacity(NamedTuple):
    """Batches of one size with the same capacity have the same shapes, as a graph needs."""

    tokens: int
    longest: int
    slots: int


def offsets(lengths, first=0):
    return list(itertools.accumulate(lengths, initial=first))


def garbage(*shape):
    return torch.tensor(GARBAGE)[torch.randint(len(GARBAGE), shape)]


class Batch(Attention):
    """A call of `batch_attention`. Tests may change its tensors and dicts before a check.

    `q` is "ragged", "uniform" or "4-D". `kv` is one of `KV_FORMS`, or "padded" for equal lengths.
    A ragged q has `padding_tokens` at each end, which belong to no request.
    """

    function = staticmethod(flashinfer_lite.batch_attention)
    is_padding = None
    shared_spans = ()  # Where `dense_k` and `dense_v` repeat their first keys, as (start, count).
    default_plans = [
        *({"sm_count": count} for count in (0, 2)),
        *({"sm_count": count, "schedule": "stream_k"} for count in (0, 7, 300)),
        {"schedule": "grid"},
        {"schedule": "grid", "splits": 3, "merge": "kernel"},
        {"splits": 4, "merge": "cluster", "pairs": True},
        CLUSTER_GRID,
    ]

    def __init__(
        self,
        target,
        requests,
        heads=(8, 2),
        variant=DEFAULT,
        *,
        q="ragged",
        kv="table",
        page_size=16,
        layout="NHD",
        stacked=False,
        index=torch.int32,
        padding_tokens=0,
        capacity=None,
        **options,
    ):
        self.target, self.device = target, "cpu" if target == "cpu" else "cuda"
        self.requests, self.options, self.index, self.masks = requests, options, index, None
        self.queries, self.keys = [m for m, _ in requests], [n for _, n in requests]
        (self.heads, self.kv_heads), self.value_dim = heads, variant.value_dim
        self.form = f"q {q}, kv {kv}" + (f" of {page_size}" if kv in PAGED_FORMS else "")
        self.layout, self.metadata = layout, {} if layout == "NHD" else {"kv_layout": layout}

        self.first_rows = offsets(self.queries, padding_tokens)
        tokens = capacity.tokens if capacity else self.first_rows[-1] + padding_tokens
        q_axes = (len(requests), max(self.queries, default=1)) if q == "4-D" else (tokens,)
        self.q = placed(randn((*q_axes, self.heads, variant.dim), variant.dtype, self.device))
        if q == "ragged":
            self.describe_with(q_indptr=self.first_rows)

        if kv in PAGED_FORMS:
            kv_axes, slots = self._paged(kv, page_size, capacity)
        else:
            kv_axes, slots = (self._ragged if "ragged" in kv else self._padded)(kv, capacity)
        if kv == "table" or "lens" in kv:
            self.describe_with(kv_lens=self.keys)
        self.slots = torch.cat([torch.arange(0), *slots]).to(self.device)
        self._allocate(kv_axes, variant, stacked)
        self.store()

    def __str__(self):
        shown = str(self.requests[:12]).replace(" ", "") + "..." * (len(self.requests) > 12)
        index = describe(self.index)
        return f"{len(self.requests)} requests {shown} {self.form} {index} " + describe(
            self.inputs | self.options | {name: "..." for name in self.metadata if "mask" in name}
        )

    @property
    def inputs(self):
        return {"q": self.q, "k": self.k, "v": self.v}

    @property
    def arguments(self):
        return self.inputs | self.metadata | self.options

    def describe_with(self, **metadata):
        self.metadata |= {name: self.tensor(x, self.index) for name, x in metadata.items()}

    def store(self):
        """Writes `dense_k` and `dense_v`, all requests' keys in order, to their slots."""
        caches = self.k.unbind(1) if self.v is None else (self.k, self.v)
        for cache, dense in zip(caches, (self.dense_k, self.dense_v), strict=True):
            for start, count in self.shared_spans:
                bits(dense)[start : start + count] = bits(dense)[:count]
            cache = cache if self.layout == "NHD" else cache.transpose(-3, -2)
            width = cache.shape[1]
            where = self.slots if cache.dim() == 3 else (self.slots // width, self.slots % width)
            bits(cache)[where] = bits(dense)

    def sequences(self):
        k, v = (x.split(self.keys) if self.keys else [] for x in (self.dense_k, self.dense_v))
        return list(zip(self.queries, k, v, strict=True))

    def with_garbage_pages_before_the_window(self):
        window, given = self.options.get("window_left", -1), self.metadata
        size = self.k.shape[self.layout.index("N") - 3]
        for b, (m, n) in enumerate(self.requests if window >= 0 else []):
            unseen = max(n - m - window, 0) // size
            if "block_tables" in given:
                given["block_tables"][b, :unseen] = garbage(unseen)
            elif "page_indices" in given:
                given["page_indices"].narrow(0, given["kv_indptr"][b], unseen)[:] = garbage(unseen)
        return self

    def sharing(self, length):
        """Gives the requests the first one's pages for the first `length` keys, and says so.

        Only whole pages are shared, and a request that has fewer keys keeps its own.
        """
        size, given = self.k.shape[self.layout.index("N") - 3], self.metadata
        pages = max(min(length, self.keys[0]), 0) // size
        count, self.shared_spans = pages * size, []
        tables = given.get("block_tables")
        if tables is None:
            tables = [given["page_indices"][start:] for start in given["kv_indptr"].tolist()]
        for b, start in enumerate(offsets(self.keys)[1:-1], 1):
            if self.keys[b] >= count:
                tables[b][:pages] = tables[0][:pages]
                self.slots[start : start + count] = self.slots[:count]
                self.shared_spans.append((start, count))
        self.store()
        return self.using(shared_prefix_len=self.tensor(length, self.index))

    def padded_between_keys(self, density=0.1, requests=None):
        """Marks random slots of a padded cache as padding, in all requests or in those given."""
        is_padding = torch.rand(len(self.keys), self.k.shape[self.layout.index("N") - 3]) < density
        if requests is not None:
            is_padding[[b for b in range(len(self.keys)) if b not in requests]] = False
        self.describe_with(kv_pad_counts=F.pad(is_padding.cumsum(-1), (1, 0)))
        self.is_padding = is_padding.flatten().to(self.device)[self.slots].split(self.keys)
        return self

    def masked(self, kind, density=0.5, masks=None):
        """Gives each request a random mask or its one of `masks`, passed as one of `MASKS`."""
        self.masks = masks or [torch.rand(m, n) < density for m, n in self.requests]
        if "tree" in kind:
            tree = torch.rand(math.prod(self.q.shape[:-2]), max(self.queries) + 3) < density
            for mask, first, (m, n) in zip(self.masks, self.first_rows, self.requests):  # noqa: B905
                mask[:] = True
                mask[:, max(n - m, 0) :] = tree[first : first + m, max(m - n, 0) : m]
            if "packed" in kind:
                tree = pack_bits(F.pad(tree, (0, -tree.shape[1] % 8), value=True))
            self.metadata["tree_mask"] = self.tensor(tree.view(*self.q.shape[:-2], -1), tree.dtype)
        else:
            parts = [pack_bits(mask) if kind == "packed" else mask.flatten() for mask in self.masks]
            flat = torch.cat([parts[0].new_ones(3), *parts])
            name = "packed_custom_mask" if kind == "packed" else "custom_mask"
            self.metadata[name] = self.tensor(flat, flat.dtype)
            self.describe_with(mask_indptr=offsets(map(len, parts), 3))
        self.masks = [mask.to(self.device) for mask in self.masks]
        return self

    def check_repeated(self, times, plans=None):
        """Checks `times` copies of the requests, which share the pages of a block table."""
        __tracebackhide__ = True

        def repeat(x):
            return x.repeat(times, *[1] * (x.dim() - 1))

        expectation = [[*map(repeat, pair)] for pair in self.expectation()]
        self.q, self.requests = repeat(self.q), self.requests * times
        self.first_rows = offsets(self.queries * times)
        self.metadata |= {name: repeat(self.metadata[name]) for name in ("block_tables", "kv_lens")}
        if "q_indptr" in self.metadata:
            self.describe_with(q_indptr=self.first_rows)
        return self.check(plans, expectation)

    def run(self, **arguments):
        return self.function(**self.arguments | {"return_lse": True} | arguments)

    def reference(self, dtype):
        options = {n: x for n, x in self.options.items() if n not in NOT_FOR_THE_TRUTH}
        options["scale_v"] = options.pop("o_scale", None)
        q, first_keys = self.q.flatten(0, -3), offsets(self.keys)
        out = q.new_zeros((len(q), self.heads, self.value_dim), dtype=dtype)
        lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.promote_types(dtype, F32))
        for b, (m, n) in enumerate(self.requests):
            rows = slice(self.first_rows[b], self.first_rows[b] + m)
            k, v = (x.narrow(0, first_keys[b], n) for x in (self.dense_k, self.dense_v))
            mask = self.masks and self.masks[b]
            options["is_padding"] = self.is_padding and self.is_padding[b]
            if (slopes := self.options.get("alibi_slopes")) is not None:
                options["alibi_slopes"] = slopes[b] if slopes.dim() == 2 else slopes
            out[rows], lse[rows] = reference.attention(
                q[rows], k, v, custom_mask=mask, dtype=dtype, **options
            )
        return out.view(*self.q.shape[:-1], self.value_dim), lse.view(self.q.shape[:-1])

    def faults(self, results, truth, bounds):
        faults = super().faults(results, truth, bounds)
        if not any(faults):
            return faults
        wrong_out, wrong_lse = map(is_wrong, results, truth, bounds)
        return [self._wrong_requests((wrong_out.any(-1) | wrong_lse).flatten(0, -2).cpu()), *faults]

    def _plans(self, plans):
        """On few SMs no batch counts as small, so the planner chooses as for a large one."""
        if self.target == "hopper":  # That kernel has no grids.
            plans = [p for p in plans if p.get("schedule") != "grid" and p != CLUSTER_GRID]
        as_if_large = self.target == "hopper" and self.tries_own_choice
        return super()._plans(plans) + [{"sm_count": 6}] * as_if_large

    def _wrong_requests(self, wrong):
        """Names the requests of the `[tokens, heads]` that are wrong."""
        lines, edges = [], [0, *self.first_rows, len(wrong)]
        for b, (first, end) in enumerate(itertools.pairwise(edges), -1):
            places = wrong[first:end].nonzero()
            if len(places):
                (row, head), (last_row, last_head) = places.amin(0), places.amax(0)
                who = f"#{b}{self.requests[b]}" if 0 <= b < len(self.requests) else "padding"
                lines.append(f"{who} rows {row}..{last_row} heads {head}..{last_head}")
        return f"{len(lines)} wrong: {', '.join(lines[:5])}"

    def _count_keys(self):
        """Keys are numbered through the whole batch, so that another request's would show too."""
        columns = torch.arange(len(self.dense_v), device=self.device) % self.value_dim
        self.dense_v.copy_(F.one_hot(columns, self.value_dim).float()[:, None])
        bits(self.q).zero_()
        self.store()

    def _allocate(self, kv_axes, variant, stacked):
        axes = [*kv_axes, self.kv_heads]
        if self.layout == "HND":
            axes[-2:] = axes[-1], axes[-2]
        if stacked:
            axes.insert(1, 2)
        dtype, dims = variant.kv_dtype, (variant.dim, variant.value_dim)
        self.k = poisoned((*axes, dims[0]), dtype, self.device)
        self.v = None if stacked else poisoned((*axes, dims[1]), dtype, self.device)
        self.dense_k, self.dense_v = (
            randn((sum(self.keys), self.kv_heads, dim), dtype, self.device) for dim in dims
        )

    # Each of these describes one form, and returns the cache's key axes and each request's slots.

    def _paged(self, form, size, capacity):
        counts = [-(-n // size) for n in self.keys]
        total = capacity.slots // size if capacity else sum(counts) + 3
        # Page 0 stays NaN, since a kernel may fall back on it for the keys past a length.
        tables = (1 + torch.randperm(total - 1)[: sum(counts)]).split(counts) if counts else []
        if form == "table":
            width = capacity.longest // size if capacity else max(counts, default=0) + 2
            table = garbage(len(counts), width)
            for row, pages in zip(table, tables, strict=True):
                row[: len(pages)] = pages
            self.describe_with(block_tables=table)
        else:
            lists = [
                torch.cat([pages, garbage(2)]) if "lens" in form else pages for pages in tables
            ]
            indices = torch.cat([garbage(3), *lists, garbage(total + 2 * len(lists))])
            self.describe_with(page_indices=indices[: total + 2 * len(lists)])
            self.describe_with(kv_indptr=offsets(map(len, lists), 3))
        if form == "list":
            self.describe_with(last_page_len=[(n - 1) % size + 1 for n in self.keys])
        slots = [(pages[:, None] * size + torch.arange(size)).flatten() for pages in tables]
        return (total, size), [x[:n] for x, n in zip(slots, self.keys, strict=True)]

    def _ragged(self, form, capacity):
        starts = offsets([n + 5 * ("lens" in form) for n in self.keys], 3)
        self.describe_with(kv_indptr=starts)
        slots = [starts[b] + torch.arange(n) for b, n in enumerate(self.keys)]
        return (capacity.slots if capacity else starts[-1] + 3,), slots

    def _padded(self, form, capacity):
        width = max(self.keys, default=0) + 11 * (form != "padded")
        width = capacity.longest if capacity else width
        starts = [0] * len(self.keys)
        if "starts" in form or "ends" in form:
            starts = [(width - n) // (1 if form == "padded starts" else 2) for n in self.keys]
            self.describe_with(kv_starts=starts)
        if "ends" in form:
            self.describe_with(kv_ends=[starts[b] + n for b, n in enumerate(self.keys)])
        slots = [b * width + starts[b] + torch.arange(n) for b, n in enumerate(self.keys)]
        return (len(self.keys), width), slots


def check_replays(problems, **plan):
    """Captures the first batch, and replays it on each of the others, which have its capacity."""
    with planned(**plan):
        problems[0].run()
        graph, results = capture(problems[0].run)
    for problem in problems[1:]:
        for name, x in (problem.inputs | problem.metadata).items():
            problems[0].arguments[name].copy_(x)
        graph.replay()
        assert_no_faults(problem, *problem.faults(results, *problem.expectation()))


class Latent(Variant):
    value_dim = 512


class Mla(Batch):
    """A call of `mla_attention`, on slices of one q and one cache unless they are `separate`."""

    function = staticmethod(flashinfer_lite.mla_attention)

    def __init__(self, target, requests, heads=16, dtype=F16, *, separate=False, **form):
        self.separate = separate
        form = {"sm_scale": 192**-0.5 / 2, "page_size": 64} | form
        super().__init__(target, requests, (heads, 1), Latent(dtype, dtype, 576), **form)

    @property
    def inputs(self):
        parts = *self.q.split(512, -1), *self.k[:, :, 0].split(512, -1)
        parts = map(placed, parts) if self.separate else parts
        return dict(zip(("q_nope", "q_pe", "ckv", "kpe"), parts, strict=True))

    def _allocate(self, kv_axes, variant, stacked):
        self.k = poisoned((*kv_axes, 1, variant.dim), variant.dtype, self.device)
        self.dense_k = randn((sum(self.keys), 1, variant.dim), variant.dtype, self.device)
        self.v, self.dense_v = self.k[..., :512], self.dense_k[..., :512]
