"""Attention under a block-sparse mask, which is given in the BSR form of sparse matrices."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import (
    DataType,
    Result,
    Scale,
    as_indices,
    check_count,
    check_flag,
    refuse_among,
    shown,
)
from ._attention_wrapper import AttentionWrapper


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """Flattens `[blocks, R, C]` into each block row's row-major `[R, its blocks * C]` in turn."""
    blocks, height, _ = mask.shape
    if not blocks or len(indptr) < 2:
        return mask.flatten()
    edges = indptr.long() * height
    # A line is one row of one block. These are the lines' places in the result.
    places = torch.arange(blocks * height, device=mask.device) + edges[0]
    block_row = torch.searchsorted(edges[1:-1], places, right=True)
    first, width = edges[block_row], indptr.diff().clamp(min=1)[block_row]
    lines = first + (places - first) % width * height + (places - first) // width
    return mask.flatten(0, 1)[lines.clamp(0, blocks * height - 1)].flatten()


class BlockSparseAttentionWrapper(AttentionWrapper):
    """Attention of M queries over N keys, in which only the listed blocks of R x C are computed.

    A block row is a request of `batch_attention`, and each of its blocks is a page of C keys. The
    workspace only names the device, and `backend` has no effect.
    """

    _pages = (0, 0)  # The number of block columns, and C.

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        backend: str = "auto",
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, "NHD", False, batch_invariant)

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: Scale | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = "float16",
        non_blocking: bool = True,
        block_mask: None = None,
        kv_block_lens: None = None,
        q2k_indices: None = None,
        q2k_num: None = None,
        kv_splits: None = None,
        use_clc: None = None,
        q_scale: None = None,
        k_scale: None = None,
        v_scale: None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Replaces the last plan, without reading device memory or waiting for the GPU.

        Options are those of `batch_attention`. Positions, for `causal`, RoPE and ALiBi, count only
        the keys of a block row's own blocks, and its queries are the last of those.

        Args:
            indptr: `[ceil(M / R) + 1]`, where each block row's entries of `indices` start.
            indices: `[blocks]`, the block column of each block, below N / C.
            N: A multiple of C.
            mask: Bool `[blocks, R, C]`, where True keeps a key. It replaces `causal`.
            packed_mask: The result of `convert_bsr_mask_layout` as uint8 in little bit order, each
                block row starting at a new byte. It replaces `mask`.
            o_data_type: fp16 unless it is given, as in FlashInfer. None means the type of q.
        """
        refuse_among(BlockSparseAttentionWrapper.plan, locals())
        check_flag("non_blocking", non_blocking)
        indptr, indices = as_indices("indptr", indptr), as_indices("indices", indices)
        _check_grid(indptr, indices, M=M, N=N, R=R, C=C)
        metadata = {"kv_indptr": indptr, "page_indices": indices}
        block_rows = len(indptr) - 1
        starts = torch.arange(0, (block_rows + 1) * R, R, device=self.device)
        metadata["q_indptr"] = starts.clamp_(max=M)
        metadata["last_page_len"] = starts.new_full((block_rows,), C)
        if mask is not None and packed_mask is None:
            shape = len(indices), R, C
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
                raise ValueError(f"mask is {shown(mask)}; expected torch.bool {list(shape)}")
            given = {"mask": mask, "indptr": indptr}
            mask = convert_bsr_mask_layout(**self._upload(given, non_blocking))
        options = dict(
            pos_encoding_mode=pos_encoding_mode, causal=causal, logits_soft_cap=logits_soft_cap,
            sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta, max_q_len=R,
            batch_invariant=self._is_invariant(batch_invariant),
        )  # fmt: skip
        self._plan(
            metadata, (num_qo_heads, num_kv_heads), (head_dim, None), C,
            (q_data_type, kv_data_type, o_data_type), options, non_blocking, None,
            masks=(mask, packed_mask), rows=M,
        )  # fmt: skip
        self._pages = N // C, C

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale | None = None,
        scale_k: Scale | None = None,
        scale_v: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Result:
        """Attention of q `[M, Hq, D]` over k and v `[N, Hkv, D]`.

        The scales are `q_scale`, `k_scale` and `v_scale` of `batch_attention`, as is the rest.
        """
        self._current_plan()
        run = AttentionWrapper._run if is_dynamo_compiling() else self._call
        return run(
            self, q, self._as_pages("k", k), self._as_pages("v", v), sinks=sinks, out=out, lse=lse,
            return_lse=return_lse, enable_pdl=enable_pdl, q_scale=scale_q, k_scale=scale_k,
            v_scale=scale_v,
        )  # fmt: skip

    def _as_pages(self, name: str, x: Any) -> Tensor:
        pages, page_size = self._pages
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[0] != pages * page_size:
            raise ValueError(
                f"{name} is {shown(x)}; expected [{pages * page_size}, heads, head_dim], as planned"
            )
        return torch.unflatten(x, 0, self._pages)


def _check_grid(indptr: Tensor, indices: Tensor, **sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size)
        if size < (least := 1 if name in "RC" else 0):
            raise ValueError(f"{name} is {size}; expected {least} or more")
    queries, keys, height, width = sizes.values()
    if keys % width:
        raise ValueError(f"N is {keys}; expected a multiple of C, which is {width}")
    edges = -(-queries // height) + 1
    if indptr.shape != (edges,):
        raise ValueError(f"indptr is {shown(indptr)}; expected [{edges}], for M and R")
    if indices.dim() != 1:
        raise ValueError(f"indices is {shown(indices)}; expected one axis")
