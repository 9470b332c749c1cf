"""The Hopper kernel's loader on ragged and paged K and V, through the binding's own entry point."""

import pytest
import torch
from checking import BF16, POISON, bits
from problems import Attention, Variant

from flashinfer_lite import _native

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
PLANS = [{}, {"splits": 3}, {"merge": "cluster"}, {"sm_count": 2}]


def nan_like(x, *shape):
    result = x.new_empty(shape)
    bits(result).fill_(POISON)
    return result


def paged_attention(q, k, v, page_table=None, kv_start=None, **options):
    named = [options.get(name) for name in ("kv_len", "sinks", "o_dtype")]
    return _native.paged_attention(
        False, q, k, v, options.get("kv_layout", "NHD"), "NONE", options.get("causal", False),
        options.get("window_left", -1), *[None] * 12, *named, True, options.get("out"),
        options.get("lse"), None, page_table, kv_start,
    )  # fmt: skip


def read_from(problem, k, v, **where):
    """The reference still sees the problem's dense K and V; the kernel sees these."""
    length = problem.tensor(problem.keys, torch.int32)
    problem.function = lambda q, *_, **options: paged_attention(
        q, k, v, kv_len=length, **options, **where
    )
    return problem


def shuffled_pages(problem, page_size, index_type=torch.int32, kv_layout="NHD"):
    """NaN fills the spare pages and the last page's spare slots; spare table entries are -7."""
    used = -(-problem.keys // page_size)
    table = torch.randperm(used + 3, device="cuda")[:used]
    keys = torch.arange(problem.keys, device="cuda")
    caches = []
    for dense in problem.k, problem.v:
        cache = nan_like(dense, used + 3, page_size, *dense.shape[1:])
        cache[table[keys // page_size], keys % page_size] = dense
        caches.append(cache.transpose(1, 2).contiguous() if kv_layout == "HND" else cache)
    table = torch.cat([table, table.new_full((2,), -7)]).to(index_type)
    return read_from(problem, *caches, page_table=table, kv_layout=kv_layout)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("page_size", [1, 4, 7, 16, 24, 64, 256])
@pytest.mark.parametrize("queries, keys", [(5, 13), (150, 700), (70, 256)])
@pytest.mark.parametrize("options", [{}, {"causal": True, "window_left": 203}], ids=str)
def test_pages(page_size, queries, keys, options):
    shuffled_pages(Attention("hopper", queries, keys, **options), page_size).check(PLANS)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    "variant", [Variant(dim=64), Variant(dim=256), Variant(BF16, BF16, 192)], ids=str
)
def test_pages_of_other_head_dims_in_hnd_with_an_int64_table(variant):
    problem = Attention("hopper", 100, 601, variant=variant, causal=True)
    shuffled_pages(problem, 16, torch.int64, "HND").check(PLANS)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("start", [0, 3, 1000])
@pytest.mark.parametrize("keys", [1, 129, 700])
def test_a_request_between_its_neighbours(start, keys):
    problem = Attention("hopper", 150, keys, causal=True)
    k, v = (nan_like(x, start + keys + 200, *x.shape[1:]) for x in (problem.k, problem.v))
    k[start : start + keys], v[start : start + keys] = problem.k, problem.v
    read_from(problem, k, v, kv_start=problem.tensor(start, torch.int32)).check(PLANS)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"page_table": torch.zeros(2)}, "page_table has dtype float32"),
        ({"kv_start": torch.tensor(0)}, "both given"),
        ({"v": torch.zeros(2, 4, 2, 128).half()}, "as many in v as in k"),
        ({"k": torch.zeros(4, 2, 128).half()}, r"k has shape \[4, 2, 128\]"),
        ({}, "expected a Hopper GPU"),
    ],
)
def test_bad_pages(changes, message):
    cache = torch.zeros(3, 4, 2, 128).half()
    tensors = {"q": cache[0], "k": cache, "v": cache, "page_table": torch.tensor([2, 0])}
    with pytest.raises((TypeError, ValueError), match=message):
        paged_attention(**tensors | changes)
