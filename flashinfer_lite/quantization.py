"""Packs masks into bits. Attention's `packed_custom_mask` takes `bitorder="little"`."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """Returns uint8 with a bit for each element of `x`, set unless that is 0, as `numpy.packbits`.

    Args:
        x: `[elements]`: bool, uint8, int32, int64, fp16, bf16 or fp32.
        bitorder: "big" puts a byte's first element in its highest bit, and "little" in its lowest.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.packbits(x, bitorder)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """`packbits` of each `x[indptr[b]:indptr[b + 1]]`, starting at a new byte.

    Returns the bytes, and the int32 offsets of the segments in them. Their exact number is known
    only on the device, so there are `(len(x) + 7 * segments) // 8` bytes, and those after the last
    segment are 0.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.segment_packbits(x, indptr, bitorder)
