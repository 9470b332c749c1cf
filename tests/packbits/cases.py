"""Calls of `packbits` and `segment_packbits` for the tests of every operator."""

import torch

import flashinfer_lite as fl
from tests.page.cases import offsets_of
from tests.support.running import Call


def random_mask(shape, device):
    return (torch.rand(shape) < 0.5).to(device)


def packbits(dtype):
    return lambda device: Call(fl.packbits, {"x": random_mask(4093, device).to(dtype)})


def segments(device):
    indptr = offsets_of([13, 0, 1087, 2997], device)
    arguments = {"x": random_mask(4097, device), "indptr": indptr, "bitorder": "little"}
    return Call(fl.segment_packbits, arguments)


CALLS = {"packbits": packbits(torch.bool), "segment_packbits": segments}
KERNEL_PATHS = {"packbits of floats": packbits(torch.float32)}
TRACED = ["segment_packbits"]
