"""Random masks of every type and layout, against numpy.packbits."""

import numpy as np
import pytest
import torch

import flashinfer_lite as fl
from tests.packbits.cases import random_mask
from tests.page.cases import offsets_of
from tests.support.checking import BF16, F16, F32, placed
from tests.support.sweeping import sweep

orders = pytest.mark.parametrize("bitorder", ["big", "little"])
# Values that count as set, though some of their bytes are 0.
SET = {torch.bool: [True], torch.uint8: [1, 2, 128, 255], torch.int32: [1, -(2**31), 256]}
SET |= {torch.int64: [1, 2**32, -(2**63)]} | dict.fromkeys([F16, BF16, F32], [1e-7, -2, torch.nan])


def draw_mask(draw, length, device):
    """A tensor, and which of its elements are set. Floats that are not set are -0."""
    dtype = draw.one_of(torch.bool, torch.bool, torch.uint8, draw.choice([*SET]))
    is_set, values = random_mask(length, "cpu"), torch.tensor(SET[dtype], dtype=dtype)
    x = torch.where(
        is_set, values[torch.randint(len(values), [length])], torch.tensor(-0.0).to(dtype)
    )
    return placed(x.to(device), [draw.one_of(1, 1, 1, 3)], draw.randint(0, 9)), is_set.numpy()


@orders
@sweep
def test_packbits(draw, device, bitorder):
    x, is_set = draw_mask(draw, draw.one_of(0, draw.length(), draw.randint(1, 40000)), device)
    packed = fl.packbits(x, bitorder)
    assert packed.dtype == torch.uint8
    assert packed.tolist() == np.packbits(is_set, bitorder=bitorder).tolist()


@orders
@sweep
def test_segment_packbits(draw, device, bitorder):
    count = draw.one_of(0, 1, 5, 40, 1023, 1024, 2500)
    lengths = [draw.one_of(0, 8, draw.randint(1, 20 + 40000 // count)) for _ in range(count)]
    before, after = draw.one_of(0, 0, 5), draw.one_of(0, 0, 99)
    x, is_set = draw_mask(draw, before + sum(lengths) + after, device)
    indptr = offsets_of(lengths, device, draw.index_type()) + before
    parts = [
        np.packbits(part, bitorder=bitorder) for part in np.split(is_set, indptr.tolist())[1:-1]
    ]
    packed, offsets = fl.segment_packbits(x, draw.strided(indptr), bitorder)
    assert offsets.dtype == torch.int32 and torch.equal(
        offsets, offsets_of(map(len, parts), device)
    )
    expected = [byte for part in parts for byte in part.tolist()]
    assert packed.tolist() == expected + [0] * ((len(x) + 7 * count) // 8 - len(expected))
