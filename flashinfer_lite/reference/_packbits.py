"""Packing masks into bits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._common import Forms, cpu_path
from ._requests import spans


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """A bit for each element of `x`, set unless that is 0. The last byte is filled with zeros."""
    bits = F.pad((x != 0).to(torch.uint8), (0, -len(x) % 8)).view(-1, 8)
    shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
    return (bits << (7 - shifts if bitorder == "big" else shifts)).sum(1, dtype=torch.uint8)


def _packed(x: Tensor, indptr: Tensor | None = None, **_: Any) -> Forms:
    segments = 1 if indptr is None else indptr.numel() - 1
    return {
        "y": (((x.numel() + 7 * segments) // 8,), torch.uint8),
        "new_indptr": ((segments + 1,), torch.int32),
    }


@cpu_path("packbits", results=_packed)
def _packbits_on_cpu(x: Tensor, y: Tensor, **order: str) -> None:
    y.copy_(packbits(x, **order))


@cpu_path("segment_packbits", results=_packed)
def _segments_on_cpu(
    x: Tensor, indptr: Tensor, y: Tensor, new_indptr: Tensor, **order: str
) -> None:
    segments = spans("indptr", indptr, len(x), "the length of x")
    y.zero_()
    new_indptr[0] = start = 0
    for index, segment in enumerate(segments):
        packed = packbits(x[segment], **order)
        y[start : start + len(packed)] = packed
        new_indptr[index + 1] = start = start + len(packed)
