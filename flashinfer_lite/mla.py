"""DeepSeek's multi-head latent attention, in its absorbed form, over a paged cache."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native
from ._arguments import (
    LN2,
    DataType,
    Result,
    Scale,
    as_dtype,
    as_metadata,
    check_flag,
    check_planned,
    pair,
    refuse_among,
    shown,
)
from ._wrapper import Wrapper

_WIDTHS = (512, 64)  # Of the latent part, and of the rotated part.


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    *,
    sm_scale: float | Tensor,
    q_indptr: Tensor | None = None,
    max_q_len: int | None = None,
    block_tables: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool = False,
    v_scale: float | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with logits `sm_scale * (q_nope . ckv + q_pe . kpe)` and values `ckv`.

    All heads share the cache. Requests are described as in `batch_attention`, by int32 or int64
    tensors that only the kernels read: `kv_lens` with `block_tables`, or `kv_lens` with `kv_indptr`
    and `page_indices`. The four inputs are all fp16 or all bf16. Only their last strides must be 1,
    so each pair may be slices of one tensor. A scale is a float or a one-element float32 tensor.

    Args:
        q_nope: `[T, H, 512]` or `[B, M, H, 512]`, already multiplied by the keys' up-projection.
        q_pe: Like q_nope, 64 wide and already rotated.
        ckv: `[pages, page_size, 512]`, the compressed keys and values.
        kpe: `[pages, page_size, 64]`, the rotated part of the keys.
        sm_scale: Multiplies the logits. It has no default, as it follows from the head dim before
            absorption: `1 / sqrt(192)` for DeepSeek, times any YaRN factor.
        q_indptr: `[B + 1]`. Request b has the rows `q_indptr[b]:q_indptr[b + 1]` of a 3-D q.
            Without it each request has T / B rows.
        max_q_len: The most rows of a request, a hint. A wrong one leaves the result right.
        block_tables: `[B, most pages]`, each request's pages. Entries past its length are ignored.
        kv_indptr: `[B + 1]` offsets into `page_indices`.
        page_indices: The pages of all requests, one request after another.
        kv_lens: `[B]`, each request's number of keys, with its new tokens.
        causal: Query i of M attends to keys j <= i + N - M only.
        v_scale: Multiplies the output before it is rounded.
        sinks: `[H]` unscaled natural-log logits that join the softmax and have no value.
        return_lse: Return the log-sum-exp too.
        out: A contiguous tensor to receive the output.
        lse: A contiguous tensor to receive the log-sum-exp, whatever `return_lse` says.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
        batch_invariant: Give each row the bits that it has in any other call with this option.

    Returns:
        The output, shaped like q_nope; with `return_lse`, that and the base-2 float32 log-sum-exp
        `[..., H]`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.mla_attention(
        q_nope, q_pe, ckv, kpe, sinks, return_lse, out, lse, enable_pdl, batch_invariant, q_indptr,
        max_q_len, block_tables, kv_lens, causal, kv_indptr, page_indices, sm_scale, v_scale,
    )  # fmt: skip


@dataclasses.dataclass(frozen=True)
class MLAPlanMetadata:
    """The requests of a plan, as a page list (`csr`), a block table (`dense`) or both (`dual`)."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        """Both forms must describe the same requests. The page list is the one that is read."""
        dense = cum_seq_lens_q, block_tables, seq_lens, max_q_len
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, *dense)


class BatchMLAPagedAttentionWrapper(Wrapper):
    """`mla_attention` as a `plan` for each step and a `run` for each layer.

    The workspace only names the device, and the back ends have no effect. With `use_cuda_graph`,
    each plan is copied to the buffers. A tensor that has none must be the same in every plan.
    """

    _operator = "mla_attention"
    _lse_mode = "none"

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            float_workspace_buffer,
            use_cuda_graph,
            batch_invariant,
            q_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            page_indices=kv_indices,
            kv_lens=kv_len_arr,
        )

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: Scale | None = None,
        q_data_type: DataType | None = None,
        kv_data_type: DataType | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: DataType | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        """Replaces the last plan, without reading device memory or waiting for the GPU.

        The requests come as `metadata`, or as the arguments named like its fields. Those on the
        host are copied, and those on the device are read by each later `run`. All arguments from
        `num_heads` to `kv_data_type` are required. The layouts, `scale_mode` and `use_sinks`
        announce what `run` will get, which it finds out for itself.
        """
        if use_profiler or output_scale != "none" or skip_softmax:
            refuse_among(BatchMLAPagedAttentionWrapper.plan, locals())
        csr: tuple = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        dense: tuple = cum_seq_lens_q, block_tables, seq_lens
        if metadata is not None:
            if not isinstance(metadata, MLAPlanMetadata):
                raise TypeError(f"metadata is {shown(metadata)}; expected an MLAPlanMetadata")
            if any(x is not None for x in (*csr, *dense, max_q_len)):
                raise ValueError("metadata is given with some of its fields; expected one of these")
            *fields, max_q_len = vars(metadata).values()
            csr, dense = tuple(fields[:4]), tuple(fields[4:])
        elif any(x is not None for x in csr) and any(x is not None for x in dense):
            raise ValueError(
                "a page list and cum_seq_lens_q, block_tables or seq_lens are both given; "
                "expected one of these forms"
            )
        if csr[2] is None and dense[1] is not None:
            tensors = as_metadata(q_indptr=dense[0], block_tables=dense[1], kv_lens=dense[2])
        else:
            tensors = as_metadata(
                q_indptr=csr[0], kv_indptr=csr[1], page_indices=csr[2], kv_lens=csr[3]
            )

        if num_heads is None or page_size is None or causal is None or sm_scale is None:
            raise TypeError("num_heads, page_size, causal or sm_scale is None; expected all four")
        if (head_dim_ckv, head_dim_kpe) != _WIDTHS:
            raise ValueError(
                f"head_dim_ckv, head_dim_kpe is {head_dim_ckv, head_dim_kpe}; expected {_WIDTHS}"
            )
        dtype = as_dtype("q_data_type", q_data_type)
        for name, other in ("kv_data_type", kv_data_type), ("output_dtype", output_dtype or dtype):
            if as_dtype(name, other) != dtype:
                raise ValueError(f"{name} is {other}; expected {dtype}, like q_data_type")
        if lse_mode not in ("none", "base2", "basee"):
            raise ValueError(f"lse_mode is {shown(lse_mode)}; expected 'none', 'base2' or 'basee'")

        max_q_len = max_q_len or self._longest_query(tensors["q_indptr"])
        _native.check_host_metadata(page_size, **tensors)
        placed, copies = self._place(tensors, True)
        options = dict(max_q_len=max_q_len, causal=causal, sm_scale=sm_scale, enable_pdl=enable_pdl)
        options["batch_invariant"] = self._is_invariant(batch_invariant)
        shapes = {
            "q_nope": (dtype, (None, num_heads, _WIDTHS[0])),
            "ckv": (dtype, (None, page_size, _WIDTHS[0])),
        }
        self._adopt(options, shapes, placed, copies, True)
        self._lse_mode = lse_mode

    def _planned_sizes(self, shapes: dict[str, Any]) -> dict[str, Any]:
        (dtype, q_shape), (_, cache_shape) = shapes.values()
        return {"num_heads": q_shape[1], "page_size": cache_shape[1], "q_data_type": dtype}

    def _as_planned(self, tensors: tuple, options: dict[str, Any], shapes: dict) -> tuple:
        (dtype, q_shape), (_, cache_shape) = shapes.values()
        check_planned("q_nope", tensors[0], q_shape, dtype)
        check_planned("ckv_cache", tensors[2], cache_shape, dtype)
        return tensors

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: None = None,
        kv_len: None = None,
        page_table: None = None,
        return_lse_base_on_e: bool = False,
        o_scale: None = None,
        *,
        query: Tensor | tuple[Tensor, Tensor] | None = None,
        kv_cache: Tensor | tuple[Tensor, Tensor] | None = None,
        ckv_scale: None = None,
        ckv_scale_arr: None = None,
        kpe_scale: None = None,
        q_scale: None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: None = None,
        bmm1_scale: Scale | None = None,
        bmm2_scale: Scale | None = None,
    ) -> Result:
        """`mla_attention` of `[T, H, ...]` queries over a `[pages, page_size, ...]` cache.

        Args:
            query: `(q_nope, q_pe)`, or one tensor 576 wide, in place of those two arguments.
            kv_cache: The same for `ckv_cache` and `kpe_cache`.
            return_lse_base_on_e: Give a natural log-sum-exp, at the cost of one more kernel.
            bmm1_scale: Replaces the plan's `sm_scale`.
            bmm2_scale: Multiplies the output.
        """
        if not (
            profiler_buffer is kv_len is page_table is o_scale is q_scale is None
            and ckv_scale is ckv_scale_arr is kpe_scale is None
            and skip_softmax_threshold_scale_factor is None
        ):
            refuse_among(BatchMLAPagedAttentionWrapper.run, locals())
        if query is not None:
            q_nope, q_pe = _parts("query", query, q_nope, q_pe)
        if kv_cache is not None:
            ckv_cache, kpe_cache = _parts("kv_cache", kv_cache, ckv_cache, kpe_cache)
        if return_lse_base_on_e is not False:
            check_flag("return_lse_base_on_e", return_lse_base_on_e)
        has_lse = return_lse or lse is not None
        if has_lse and self._lse_mode == ("base2" if return_lse_base_on_e else "basee"):
            raise ValueError(
                f"return_lse_base_on_e is {return_lse_base_on_e}; expected the opposite, as the "
                f"plan's lse_mode is {self._lse_mode!r}"
            )
        run = Wrapper._run if is_dynamo_compiling() else self._call
        result: Any = run(
            self, q_nope, q_pe, ckv_cache, kpe_cache, sinks=sinks, return_lse=return_lse, out=out,
            lse=lse, sm_scale=bmm1_scale, v_scale=bmm2_scale,
        )  # fmt: skip
        if has_lse and return_lse_base_on_e:
            (result[1] if lse is None else lse).mul_(LN2)
        return result


def _parts(
    name: str, whole: Tensor | tuple[Tensor, Tensor], first: Tensor | None, second: Tensor | None
) -> tuple[Tensor, ...]:
    if first is not None or second is not None:
        raise TypeError(f"{name} is given with one of its parts; expected it or the two of them")
    if type(whole) is tuple and len(whole) == 2:
        return whole
    if not isinstance(whole, Tensor):
        return pair(name, whole)
    if whole.shape[-1:] != (sum(_WIDTHS),):
        raise ValueError(f"{name} is {shown(whole)}; expected a last axis of {sum(_WIDTHS)}")
    return tuple(torch.split_with_sizes(whole, _WIDTHS, -1))
