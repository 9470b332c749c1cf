"""The part of the decode and prefill wrappers that they share: keeping a plan, and running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _native
from ._arguments import (
    DataType,
    as_dtype,
    as_indices,
    check_flag,
    check_planned,
    check_tensor,
    first_requests,
    shown,
)
from ._metadata import key_counts, mask_metadata, trimmed_page_list
from ._wrapper import Wrapper

_PAGE_LIST = ("kv_indptr", "page_indices", "last_page_len")


class AttentionWrapper(Wrapper):
    """A wrapper of `batch_attention`, over a page list, a block table or ragged keys."""

    _operator = "batch_attention"
    run: Callable

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        invariant: bool,
        **buffers: Tensor | None,
    ) -> None:
        super().__init__(workspace, use_cuda_graph, invariant, **buffers)
        if kv_layout not in ("NHD", "HND"):
            raise ValueError(f"kv_layout is {shown(kv_layout)}; expected 'NHD' or 'HND'")
        self._kv_layout = kv_layout
        self._q_len_per_req = 1
        self._require_buffers("kv_indptr")
        if use_cuda_graph:  # FlashInfer's callers bring no buffer for `seq_lens`.
            lengths = torch.zeros_like(self._buffers["kv_indptr"][1:])
            self._buffers["kv_lens"] = self._as_buffer("kv_lens", lengths)

    def run_return_lse(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """`run` with `return_lse=True`."""
        return self.run(*arguments, return_lse=True, **options)

    def _plan(
        self,
        metadata: dict[str, Tensor],
        heads: tuple[int, int],
        head_dims: tuple[int, int | None],
        page_size: int | None,
        data_types: tuple[DataType | None, DataType | None, DataType | None],
        options: dict[str, Any],
        non_blocking: bool,
        seq_lens: Tensor | None,
        block_tables: Tensor | None = None,
        masks: tuple[Tensor | None, Tensor | None] = (None, None),
        rows: int | None = None,
    ) -> None:
        """Ragged keys have no `page_size`. `rows` is those of q, if there is no `q_indptr`."""
        if non_blocking is not True:
            check_flag("non_blocking", non_blocking)
        q_type, kv_type, o_type = data_types
        q_type = as_dtype("q_data_type", q_type)
        kv_type = q_type if kv_type is None else as_dtype("kv_data_type", kv_type)
        o_type = None if o_type is None else as_dtype("o_data_type", o_type)
        if page_size is None and o_type and o_type.itemsize == 1:
            # For ragged keys FlashInfer takes an fp8 type here, and writes bf16.
            o_type = None if q_type.itemsize == 1 else torch.bfloat16
        if seq_lens is not None:
            lengths = as_indices("seq_lens", seq_lens).flatten()
            metadata["kv_lens"] = first_requests("seq_lens", lengths, _batch_size(metadata))
        if block_tables is not None:
            table = first_requests("block_tables", block_tables, _batch_size(metadata))
            metadata["block_tables"] = table
        _native.check_host_metadata(page_size, **metadata)
        if masks[0] is not None or masks[1] is not None:
            metadata = self._with_mask(metadata, page_size, *masks, non_blocking)
        if block_tables is not None or seq_lens is not None or self._captured:
            metadata = self._in_one_form(metadata, page_size, non_blocking)

        placed, copies = self._place(metadata, non_blocking)
        (query_heads, kv_heads), (dim, value_dim) = heads, head_dims
        outer, inner = (page_size, kv_heads) if self._kv_layout == "NHD" else (kv_heads, page_size)
        # Lists, since Dynamo would compile again for each new `rows` in a tuple of constants.
        shapes: dict[str, Any] = {"q": [q_type, [rows, query_heads, dim]]}
        if page_size is None:
            shapes["k"] = kv_type, (outer, inner, dim)
            shapes["v"] = kv_type, (outer, inner, value_dim or dim)
        else:  # k may also be K and V stacked.
            shapes["k"] = kv_type, (None, outer, inner, dim), (None, 2, outer, inner, dim)
            shapes["v"] = kv_type, (None, outer, inner, value_dim or dim)
        options["kv_layout"], options["o_dtype"] = self._kv_layout, o_type
        self._adopt(options, shapes, placed, copies, non_blocking)

    def _planned_sizes(self, shapes: dict[str, Any]) -> dict[str, Any]:
        (q_type, (rows, heads, dim)), (kv_type, v_shape) = shapes["q"], shapes["v"]
        return {
            "q_len_per_req times the batch size": rows,
            "num_qo_heads": heads,
            "head_dim": dim,
            "head_dim_vo": v_shape[-1],
            "page_size": v_shape[self._kv_layout.index("N") - 3],
            "num_kv_heads": v_shape[self._kv_layout.index("H") - 3],
            "q_data_type": q_type,
            "kv_data_type": kv_type,
        }

    def _in_one_form(
        self, metadata: dict[str, Tensor], page_size: int | None, non_blocking: bool
    ) -> dict[str, Tensor]:
        """Leaves one description of the keys, with the kind of lengths that a graph has captured.

        Lengths are not always turned into `kv_lens`, as that takes several kernels, and a run would
        no longer follow what its caller writes to `last_page_len`.
        """
        has_table, has_lengths = "block_tables" in metadata, "kv_lens" in metadata
        if not has_lengths and (has_table or self._captured["kv_lens"] is not None):
            spans = {
                name: x for name, x in metadata.items() if name in ("kv_indptr", "last_page_len")
            }
            if not all(x.is_cpu for x in spans.values()):
                spans = self._upload(spans, non_blocking)
            metadata["kv_lens"] = key_counts(spans, page_size)
        elif has_lengths and not has_table and page_size and self._may_trim(metadata):
            metadata = self._upload(metadata, non_blocking)
            metadata |= trimmed_page_list(metadata, page_size)
            del metadata["kv_lens"]
        if has_table:
            del metadata["kv_indptr"], metadata["page_indices"]
        if "kv_lens" in metadata:
            metadata.pop("last_page_len", None)
        return metadata

    def _may_trim(self, metadata: dict[str, Tensor]) -> bool:
        """Whether a graph reads `last_page_len`, and the page list for it may be rewritten.

        It may not if the caller keeps it in the buffers, and so may want it whole for later plans.
        """
        if not self._captured or self._captured["kv_lens"] is not None:
            return False
        return metadata["kv_lens"].numel() == metadata["kv_indptr"].numel() - 1 and all(
            metadata[name].data_ptr() != self._buffers[name].data_ptr() for name in _PAGE_LIST
        )

    def _with_mask(
        self,
        metadata: dict[str, Tensor],
        page_size: int | None,
        unpacked: Tensor | None,
        packed: Tensor | None,
        non_blocking: bool,
    ) -> dict[str, Tensor]:
        name, dtype, mask = "custom_mask", torch.bool, unpacked
        if packed is not None:
            name, dtype, mask = "packed_custom_mask", torch.uint8, packed
        if not isinstance(mask, Tensor) or mask.dtype != dtype:
            raise TypeError(f"{name} is {shown(mask)}; expected a tensor of {dtype}")
        self._require_buffers("packed_custom_mask", "mask_indptr")
        metadata = self._upload(metadata | {name: mask.flatten()}, non_blocking)
        queries, keys = metadata["q_indptr"].diff().long(), key_counts(metadata, page_size)
        if queries.shape != keys.shape:
            raise ValueError(
                f"q_indptr has {len(queries)} requests; expected {len(keys)}, as the keys have"
            )
        mask, buffer = metadata.pop(name), self._buffers.get("packed_custom_mask")
        return metadata | mask_metadata(mask, queries * keys, buffer)

    def _as_planned(self, tensors: tuple, options: dict[str, Any], shapes: dict) -> tuple:
        q, k, v = tensors
        q_type, (rows, heads, dim) = shapes["q"]
        if "q_indptr" not in options:  # Then it is a decode.
            if is_dynamo_compiling() or is_exporting():
                # From a tensor's size, or each new batch size would compile the graph again.
                lengths = options["kv_lens" if "kv_lens" in options else "last_page_len"]
                rows = lengths.numel() * self._q_len_per_req
            if "q_len_per_req" in options:  # It replaces the plan's.
                rows = rows // self._q_len_per_req * options.pop("q_len_per_req")
                options["causal"] = options["causal"] or self._q_len_per_req == 1
        check_planned("q", q, (rows, heads, dim), q_type)

        kv_type, k_shape, *stacked_shape = shapes["k"]
        if v is None and stacked_shape:
            return q, self._checked_keys("k", k, stacked_shape[0], kv_type)
        k = self._checked_keys("k", k, k_shape, kv_type)
        return q, k, self._checked_keys("v", v, shapes["v"][1], kv_type)

    def _checked_keys(self, name: str, x: Any, shape: tuple, dtype: torch.dtype) -> Tensor:
        """Pages of one key may lack their axis of keys."""
        check_tensor(name, x)
        key_axis = self._kv_layout.index("N") - 3
        if x.dim() == len(shape) - 1 and shape[key_axis] == 1:
            x = x.unsqueeze(key_axis)
        check_planned(name, x, shape, dtype)
        return x


def _batch_size(metadata: dict[str, Tensor]) -> int:
    """Not from `kv_indptr`, which may be a placeholder beside a block table."""
    if "q_indptr" in metadata:
        return max(metadata["q_indptr"].numel() - 1, 0)
    return metadata["last_page_len"].numel()
