"""Writes through a page table, and the functions that prepare them."""

import pytest
import torch

import flashinfer_lite as fl
from tests.page.cases import CALLS, REQUESTS, Append, offsets_of
from tests.support.bad_arguments import assert_refused
from tests.support.checking import E4M3, F16, assert_same_bits, bits, randn
from tests.support.running import planned


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_only_the_slots_of_real_tokens_change(device, layout, stacked, page_size):
    Append(device, layout=layout, stacked=stacked, page_size=page_size).check()


@pytest.mark.gpu
@pytest.mark.parametrize("form", [{"heads": 3}, {"heads": None, "dims": (512, 64)}], ids=str)
def test_many_tokens(device, form):
    with planned(sm_count=1):
        Append(device, [(150, 190), *REQUESTS], **form).check()


def test_every_bit_pattern_is_stored_as_it_is(device):
    problem = Append(device, [(256, 256)], padding=0)
    patterns = torch.arange(-(2**15), 2**15, device=device).view(256, 2, 128)
    bits(problem.arguments["append_key"]).copy_(patterns)
    problem.check()


def test_fp8_saturates(device):
    problem = Append(device, types=(F16, E4M3))
    problem.arguments["append_key"].mul_(400)[0, 0, 0] = torch.inf
    problem.check()


def test_no_tokens(device):
    Append(device, [(0, 5)], padding=0).check()
    Append(device, [], padding=2).check()


def test_latents_and_keys_may_share_a_cache(device):
    problem = Append(device, heads=None, dims=(512, 64))
    given = problem.arguments
    joined = torch.cat([given["ckv_cache"], given["kpe_cache"]], -1)
    halves = dict(zip(["ckv_cache", "kpe_cache"], joined.split([512, 64], -1), strict=True))
    problem.function(**given | halves)
    problem.check()
    assert_same_bits("joined", halves.values(), [given[name] for name in halves])


@pytest.mark.gpu
@pytest.mark.exclusive
def test_pages_2_to_the_30_elements_apart(device):
    memory = torch.zeros(4 * 2**30 + 2**13, dtype=F16, device=device)
    cache = memory.as_strided((5, 2, 16, 2, 128), (2**30, 4096, 256, 128, 1))
    k, v = randn((2, 5, 2, 128), F16, device)
    each = torch.arange(5, device=device)
    fl.append_paged_kv_cache(k, v, each, each, cache, each, offsets_of([1] * 5, device), each + 1)
    fl.rope_append(None, v, k, cache[:, 0], cache[:, 1], each * 16 + 15)
    expected = torch.zeros(cache.shape, dtype=F16, device=device)
    expected[each, 0, each], expected[each, 1, each] = k, v
    expected[:, 0, 15], expected[:, 1, 15] = v, k
    assert_same_bits("the cache", [cache], [expected])
    cache.zero_()
    assert not memory.any()


@pytest.mark.parametrize(
    "argument, entry, value",
    [
        ("batch_indices", 2, 5),
        ("positions", 0, 32),
        ("positions", 5, -1),
        ("kv_indices", 1, 7),
        ("kv_indices", 1, -1),
        ("kv_indptr", 5, 6),
    ],
)
def test_the_cpu_refuses_an_index_outside_its_tensor(argument, entry, value):
    call = CALLS["append_paged_kv_cache"]("cpu")
    call.arguments[argument][entry] = value
    assert_refused(call, {}, f"{argument}[{entry}] is {value}")


def test_a_step_from_its_page_table_to_attention(device):
    problem = Append(device, [(9, 9), (20, 20)])
    given, offsets = problem.arguments, offsets_of([9, 20], device)
    lengths = fl.get_seq_lens(given["kv_indptr"], given["kv_last_page_len"], 16)
    given["batch_indices"], given["positions"] = fl.get_batch_indices_positions(
        offsets, lengths, 32
    )
    problem.check()
    q, k, v = randn((29, 8, 128), F16, device), given["append_key"], given["append_value"]
    pages = {"kv_indptr": given["kv_indptr"], "page_indices": given["kv_indices"]}
    paged = fl.batch_attention(
        q, given["paged_kv_cache"], q_indptr=offsets, kv_lens=lengths, **pages
    )
    ragged = fl.batch_attention(q, k[:29], v[:29], q_indptr=offsets, kv_indptr=offsets)
    torch.testing.assert_close(paged, ragged, atol=2e-3, rtol=0)
