"""Works out one form of a plan's metadata from another, without waiting for the GPU.

Tensors go by the names that `batch_attention` has for them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._torch_private import assert_on_device


def key_counts(metadata: dict[str, Tensor], page_size: int | None) -> Tensor:
    if "kv_lens" in metadata:
        return metadata["kv_lens"]
    spans = metadata["kv_indptr"].diff()
    if page_size is None:
        return spans
    return ((spans - 1) * page_size + metadata["last_page_len"]) * (spans > 0)


def trimmed_page_list(metadata: dict[str, Tensor], page_size: int) -> dict[str, Tensor]:
    """The page list and `last_page_len` of just the keys that `kv_lens` counts."""
    indptr, indices, lengths = metadata["kv_indptr"], metadata["page_indices"], metadata["kv_lens"]
    pages = (lengths + (page_size - 1)) // page_size
    fits = (lengths >= 0) & (pages <= indptr.diff())
    assert_on_device(fits.all(), "seq_lens has more keys than a request's pages hold")
    starts, places = offsets(pages), torch.arange(len(indices), device=indices.device)
    request = torch.searchsorted(starts[1:], places, right=True)
    sources = ((indptr - starts)[request] + places).clamp(max=len(indices) - 1)
    last_page_len = lengths - (pages - 1) * page_size
    return {"kv_indptr": starts, "page_indices": indices[sources], "last_page_len": last_page_len}


def mask_metadata(mask: Tensor, sizes: Tensor, buffer: Tensor | None) -> dict[str, Tensor]:
    """The arguments for a bool or packed `mask` of requests with `sizes` bits each.

    A CUDA graph's `buffer` is sized for packed bits, so a bool mask is packed for it.
    """
    starts, byte_starts = offsets(sizes), offsets((sizes + 7) // 8)
    is_bool = mask.dtype == torch.bool
    if buffer is not None:
        # The kernel sees the whole buffer, and would take an earlier plan's bits for the rest.
        needed = (starts if is_bool else byte_starts)[-1]
        assert_on_device(needed <= len(mask), "the mask is shorter than its requests need")
        mask = _packed(mask, starts, byte_starts, len(buffer)) if is_bool else mask
    elif is_bool:
        # FlashInfer packs the mask in its plan, so callers may go on to overwrite theirs.
        return {"custom_mask": mask.clone(), "mask_indptr": starts}
    return {"packed_custom_mask": mask.contiguous(), "mask_indptr": byte_starts}


def _packed(mask: Tensor, starts: Tensor, byte_starts: Tensor, room: int) -> Tensor:
    """Only the device knows the packed size. Should it exceed `room`, the kernel asserts."""
    least, most = (len(mask) + 7) // 8, (len(mask) + 7 * (len(starts) - 1)) // 8
    count = max(least, min(most, room)) if len(mask) else 0
    byte, bit = (torch.arange(n, device=mask.device) for n in (count, 8))
    request = torch.searchsorted(byte_starts[1:], byte, right=True)
    first = (starts - 8 * byte_starts)[request] + 8 * byte
    bits = mask[(first[:, None] + bit).clamp(max=len(mask) - 1)]
    return (bits.long() << bit).sum(1).to(torch.uint8)


def offsets(sizes: Tensor) -> Tensor:
    return F.pad(sizes.cumsum(0), (1, 0))
