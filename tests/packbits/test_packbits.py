"""Attention takes the packed masks as they come."""

import pytest

import flashinfer_lite as fl
from tests.packbits.cases import CALLS, random_mask
from tests.page.cases import offsets_of
from tests.support.bad_arguments import assert_refused
from tests.support.checking import F16, assert_same_bits, randn


def test_one_request(device):
    q, k, v = randn((21, 8, 128), F16, device), *randn((2, 75, 2, 128), F16, device)
    mask = random_mask((21, 75), device)
    masks = {"custom_mask": mask, "packed_custom_mask": fl.packbits(mask.flatten(), "little")}
    plain, packed = (fl.single_prefill_with_kv_cache(q, k, v, **{n: x}) for n, x in masks.items())
    assert_same_bits("out", [packed], [plain])


def test_a_batch(device):
    q, k, v = randn((24, 8, 128), F16, device), *randn((2, 84, 2, 128), F16, device)
    batch = {"q_indptr": offsets_of([21, 3], device), "kv_indptr": offsets_of([75, 9], device)}
    mask, indptr = random_mask(21 * 75 + 27, device), offsets_of([21 * 75, 27], device)
    packed, offsets = fl.segment_packbits(mask, indptr, "little")
    got = fl.batch_attention(q, k, v, **batch, packed_custom_mask=packed, mask_indptr=offsets)
    expected = fl.batch_attention(q, k, v, **batch, custom_mask=mask, mask_indptr=indptr)
    assert_same_bits("out", [got], [expected])


@pytest.mark.parametrize("entry, value", [(0, -1), (2, 12), (4, 4098)])
def test_the_cpu_refuses_offsets_that_fall_or_leave_the_mask(entry, value):
    call = CALLS["segment_packbits"]("cpu")
    call.arguments["indptr"][entry] = value
    assert_refused(call, {}, f"indptr[{entry}] is {value}")
