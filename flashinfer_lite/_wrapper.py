"""What every wrapper has: a device, a plan, and what it owes to the CUDA graphs that captured it.

A graph keeps the addresses and the options with which `run` was captured. So it holds on to that
plan's tensors, and a wrapper that copies later plans into them refuses those with other options.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _dispatch, _native
from ._arguments import Result, check_count, check_flag, check_tensor, shown
from ._torch_private import copy_all

# A plan may fill just the start of these buffers.
_PARTLY_FILLED = ("page_indices", "packed_custom_mask")
# The metadata that one plan may have and the next lack.
_MAY_BE_ABSENT = dict.fromkeys(
    ["block_tables", "kv_indptr", "page_indices", "kv_lens", "packed_custom_mask", "mask_indptr"]
)
# The first two change no result, and a page list has the third unless it has kv_lens.
_FREE_AFTER_CAPTURE = ("max_q_len", "enable_pdl", "last_page_len")
# The operator's name for an argument -> that of `plan`.
_PLAN_NAMES = {"kv_lens": "seq_lens", "o_dtype": "o_data_type"}

# For each type of buffer, the buffers to fill and what to fill them with.
Copies = dict[torch.dtype, tuple[list[Tensor], list[Tensor]]]
# A plan is a call of the wrapper's operator: the arguments that it binds, and for each tensor that
# a run brings (dtype, shape, other shapes that will also do), in which None is any size.
Plan = tuple[dict[str, Any], dict[str, Any]]

_wrappers: "weakref.WeakSet[Wrapper]" = weakref.WeakSet()


class Wrapper:
    """Gets a plan's metadata onto the device, with no wait and without reading it there.

    Arguments go by the operator's names. A subclass's `run` makes one call of `self._call`, or
    under Dynamo of `_run`, with the wrapper and then the arguments that the plan does not have.
    """

    _operator: str
    _backend = "auto"  # Engines set FlashInfer's attribute of this name. It has no effect.

    def __init__(
        self, workspace: Tensor, use_cuda_graph: bool, invariant: bool, **buffers: Tensor | None
    ) -> None:
        check_tensor("float_workspace_buffer", workspace)
        check_flag("use_cuda_graph", use_cuda_graph)
        check_flag("batch_invariant", invariant)
        self.device = workspace.device
        self._is_always_invariant = bool(invariant)
        # Engines hand this from one of FlashInfer's wrappers to another. Nothing here reads it.
        self._int_workspace_buffer = workspace.new_empty(0, dtype=torch.uint8)
        self.is_cuda_graph_enabled = use_cuda_graph
        self._buffers = {
            name: self._as_buffer(name, x)
            for name, x in buffers.items()
            if use_cuda_graph and x is not None
        }
        self._placed: dict[str, Tensor] = {}  # With use_cuda_graph, where plans have put each.
        self._planned: Plan | None = None
        # After a plan this is the binding, which comes back to `_run` for anything unusual.
        self._call: Callable[..., Any] = Wrapper._run
        # The `_captured_part` that later plans must repeat. It is empty until a capture.
        self._captured: dict[str, Any] = {}
        _wrappers.add(self)

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Accepted for compatibility. Scratch comes from PyTorch's allocator."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the wrapper must not call the binding with the original's tensors."""
        return vars(self) | {"_call": Wrapper._run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _wrappers.add(self)

    def _is_invariant(
        self, batch_invariant: bool, fixed_split_size: Any = None, disable_split_kv: bool = False
    ) -> bool:
        """Whether the constructor or these arguments of `plan` ask for batch invariance.

        FlashInfer's callers ask by fixing the size of a split, or by forbidding splits.
        """
        if batch_invariant is disable_split_kv is False and fixed_split_size is None:
            return self._is_always_invariant
        check_flag("batch_invariant", batch_invariant)
        check_flag("disable_split_kv", disable_split_kv)
        if fixed_split_size is not None:
            check_count("fixed_split_size", fixed_split_size)
        is_asked = batch_invariant or disable_split_kv or (fixed_split_size or 0) > 0
        return bool(self._is_always_invariant or is_asked)

    def _current_plan(self) -> Plan:
        if self._planned is None:
            raise RuntimeError("run() was called with no plan; expected a call of plan() first")
        return self._planned

    def _run(self, *tensors: Any, **options: Any) -> Result:
        """A run that is traced or captured, or whose tensors are not plainly those of the plan."""
        arguments, shapes = self._current_plan()
        is_traced = is_dynamo_compiling() or is_exporting()
        if is_traced:  # Or each new value of the plan's hint would compile the graph again.
            arguments = arguments | {"max_q_len": None}
        options = arguments | {n: x for n, x in options.items() if x is not None}
        tensors = self._as_planned(tensors, options, shapes)
        result = getattr(_dispatch if is_traced else _native, self._operator)(*tensors, **options)
        if not is_traced and _native.is_capturing(tensors[0]):
            self._on_capture(tensors[0])
        return result

    def _as_planned(self, tensors: tuple, options: dict[str, Any], shapes: dict) -> tuple:
        """Returns a run's tensors as the operator takes them, or raises if they do not fit."""
        raise NotImplementedError

    def _planned_sizes(self, shapes: dict[str, Any]) -> dict[str, Any]:
        """The sizes and types in `shapes`, under the names that `plan` has for them."""
        raise NotImplementedError

    def _captured_part(self, plan: Plan) -> dict[str, Any]:
        """By name, all that a graph keeps of `plan` and that its results depend on."""
        arguments, shapes = plan
        part = self._planned_sizes(shapes) | _MAY_BE_ABSENT | arguments
        for name in _FREE_AFTER_CAPTURE:
            part.pop(name, None)
        return part

    def _on_capture(self, q: Tensor) -> None:
        """Must be called when a graph captures a run of the current plan."""
        assert self._planned is not None
        _native.keep_alive_in_graph(q, self._planned)
        if self.is_cuda_graph_enabled:
            self._captured = self._captured_part(self._planned)

    def _check_against_capture(self, plan: Plan) -> None:
        if self._captured:
            for name, value in self._captured_part(plan).items():
                if value is not self._captured[name]:
                    _check_as_captured(_PLAN_NAMES.get(name, name), value, self._captured[name])

    def _adopt(
        self,
        options: dict[str, Any],
        shapes: dict[str, Any],
        placed: dict[str, Tensor],
        copies: Copies,
        non_blocking: bool,
    ) -> None:
        """Replaces the last plan. Nothing is overwritten before this, or if this raises."""
        plan = options | placed, shapes
        self._check_against_capture(plan)
        if self.is_cuda_graph_enabled:
            for targets, sources in copies.values():
                copy_all(targets, sources, non_blocking)
            self._placed |= placed
        self._planned = plan
        self._call = _native.bind(getattr(_native, self._operator), *plan, Wrapper._run)

    def _as_buffer(self, name: str, x: Tensor) -> Tensor:
        check_tensor(f"the buffer for {name}", x)
        types = [torch.uint8] if name == "packed_custom_mask" else [torch.int32, torch.int64]
        if x.device != self.device or x.dtype not in types or x.dim() != 1:
            raise ValueError(
                f"the buffer for {name} is {shown(x)}; expected 1-D "
                f"{' or '.join(map(str, types))} on {self.device}"
            )
        if not x.is_inference():
            return x
        # Outside inference mode, only an ordinary tensor over the same memory can be written.
        with torch.inference_mode(False):
            alias = torch.empty(0, dtype=x.dtype, device=x.device)
            return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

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

    def _place(
        self, tensors: dict[str, Tensor], non_blocking: bool
    ) -> tuple[dict[str, Tensor], Copies]:
        """The device tensors that runs will read, and the copies that `_adopt` must make."""
        if not self.is_cuda_graph_enabled:
            return self._upload(tensors, non_blocking), {}
        copies: Copies = {}
        for name, x in tensors.items():
            buffer = self._buffers.get(name)
            if buffer is None:
                self._check_unmoved(name, x)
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
        return {name: self._buffers.get(name, x) for name, x in tensors.items()}, copies

    def _check_unmoved(self, name: str, x: Tensor) -> None:
        """A graph or an exported program reads a tensor that has no buffer where it is."""
        if x.device != self.device or not x.is_set_to(self._placed.get(name, x)):
            raise ValueError(
                f"{name} is {shown(x)}, and has no CUDA graph buffer; expected the same tensor on "
                f"{self.device} in every plan"
            )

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


def _on_compiled_capture(arguments: Sequence) -> None:
    """Called when a graph captures a torch operator, with its arguments, of which q is first.

    A compiled function calls the operator and not `run`, so only the tensors tell whose plan it is.
    """
    given = set(map(id, arguments))
    for wrapper in list(_wrappers):
        if wrapper._planned is not None:
            values = wrapper._captured_part(wrapper._planned).values()
            if all(id(x) in given for x in values if isinstance(x, Tensor)):
                wrapper._on_capture(arguments[0])


_dispatch.on_capture.update(
    batch_attention=_on_compiled_capture, mla_attention=_on_compiled_capture
)


def _check_as_captured(name: str, value: Any, captured: Any) -> None:
    if isinstance(value, Tensor) and isinstance(captured, Tensor):
        is_alike = value.device == captured.device and value.dtype == captured.dtype
        if is_alike and value.is_set_to(captured):
            return
    elif not isinstance(value, Tensor) and not isinstance(captured, Tensor) and value == captured:
        return
    expected = f"the same tensor, {shown(captured)}" if isinstance(captured, Tensor) else None
    raise ValueError(
        f"{name} is {shown(value)}; expected {expected or shown(captured)}, as in the plan that a "
        "CUDA graph has captured (a plan that differs in this needs a wrapper of its own)"
    )
