"""Gets the metadata of a plan onto the device, with no wait and without reading it there.

Tensors go by the names that `batch_attention` has for them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import as_indices, check_flag, check_tensor, shown

# A plan may fill just the start of these buffers.
_PARTLY_FILLED = ("page_indices", "packed_custom_mask")


class Wrapper:
    """What every wrapper has: a device and, for CUDA graphs, buffers at fixed addresses."""

    def __init__(self, workspace: Tensor, use_cuda_graph: bool, **buffers: Tensor | None) -> None:
        check_tensor("float_workspace_buffer", workspace)
        check_flag("use_cuda_graph", use_cuda_graph)
        self.device = workspace.device
        self.is_cuda_graph_enabled = use_cuda_graph
        self._buffers = {name: x for name, x in buffers.items() if use_cuda_graph and x is not None}
        self._kept: dict[str, Tensor] = {}
        for name, buffer in self._buffers.items():
            check_tensor(f"the buffer for {name}", buffer)
            types = [torch.uint8] if name == "packed_custom_mask" else [torch.int32, torch.int64]
            if buffer.device != self.device or buffer.dtype not in types or buffer.dim() != 1:
                raise ValueError(
                    f"the buffer for {name} is {shown(buffer)}; expected 1-D "
                    f"{' or '.join(map(str, types))} on {self.device}"
                )

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Accepted for compatibility. Scratch comes from PyTorch's allocator."""

    def _require_buffers(self, *names: str) -> None:
        for name in names if self.is_cuda_graph_enabled else ():
            if name not in self._buffers:
                raise ValueError(
                    f"the buffer for {name} is None; expected a tensor, as use_cuda_graph is True"
                )

    def _longest_query(self, q_indptr: Tensor) -> int | None:
        """The `max_q_len` hint, if it is free to read and no graph will keep it for other plans."""
        if not q_indptr.is_cpu or self.is_cuda_graph_enabled or q_indptr.numel() < 2:
            return None
        return max(int(q_indptr.diff().max()), 0)

    def _hold(self, tensors: dict[str, Tensor], non_blocking: bool) -> dict[str, Tensor]:
        """The device tensors that runs will read."""
        if not self.is_cuda_graph_enabled:
            return self._upload(tensors, non_blocking)
        held = {}
        copies: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for name, x in tensors.items():
            buffer = self._buffers.get(name)
            held[name] = self._keep(name, x) if buffer is None else buffer
            if buffer is None or x is buffer:
                continue
            if x.shape != buffer.shape:
                if name not in _PARTLY_FILLED or x.dim() != 1 or x.numel() > buffer.numel():
                    most = "at most " if name in _PARTLY_FILLED else ""
                    raise ValueError(
                        f"{name} has shape {list(x.shape)}; expected {most}{list(buffer.shape)}, "
                        "that of its CUDA graph buffer"
                    )
                buffer = buffer[: x.numel()]
            if x.data_ptr() != buffer.data_ptr() or x.stride() != buffer.stride():
                targets, sources = copies.setdefault(buffer.dtype, ([], []))
                targets.append(buffer)
                sources.append(self._staged(name, x))
        for targets, sources in copies.values():  # One launch for all, and after every check.
            torch._foreach_copy_(targets, sources, non_blocking)
        self._kept |= {name: x for name, x in held.items() if name not in self._buffers}
        return held

    def _keep(self, name: str, x: Tensor) -> Tensor:
        """A graph reads a tensor that has no buffer where it is, so plans may not swap it."""
        kept = self._kept.get(name, x)
        if x.device != self.device or not x.is_set_to(kept):
            raise ValueError(
                f"{name} is {shown(x)}, and has no CUDA graph buffer; expected the same tensor on "
                f"{self.device} in every plan"
            )
        return x

    def _upload(self, tensors: dict[str, Tensor], non_blocking: bool) -> dict[str, Tensor]:
        device = self.device
        return {
            name: x
            if x.device == device
            else self._staged(name, x).to(device, non_blocking=non_blocking)
            for name, x in tensors.items()
        }

    def _staged(self, name: str, x: Tensor) -> Tensor:
        """`x`, or a pinned copy that the caller cannot change while an upload is in the queue.

        PyTorch's host allocator does not reuse the copy before the upload has run.
        """
        if x.device == self.device:
            return x
        if not x.is_cpu:
            raise ValueError(f"{name} is on {x.device}; expected {self.device} or the CPU")
        return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)


def as_metadata(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: as_indices(name, x) for name, x in tensors.items()}


def key_counts(metadata: dict[str, Tensor], page_size: int | None) -> Tensor:
    if "kv_lens" in metadata:
        return metadata["kv_lens"]
    spans = metadata["kv_indptr"].diff()
    if page_size is None:
        return spans
    return ((spans - 1) * page_size + metadata["last_page_len"]) * (spans > 0)


def mask_metadata(mask: Tensor, sizes: Tensor, buffer: Tensor | None) -> dict[str, Tensor]:
    """The arguments for a bool or packed `mask` of requests with `sizes` bits each.

    A CUDA graph's `buffer` is sized for packed bits, so a bool mask is packed for it.
    """
    starts, byte_starts = _offsets(sizes), _offsets((sizes + 7) // 8)
    is_bool = mask.dtype == torch.bool
    if buffer is not None:
        # The kernel sees the whole buffer, and would take an earlier plan's bits for the rest.
        needed = (starts if is_bool else byte_starts)[-1]
        torch._assert_async(needed <= len(mask), "the mask is shorter than its requests need")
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


def _offsets(sizes: Tensor) -> Tensor:
    return F.pad(sizes.cumsum(0), (1, 0))
