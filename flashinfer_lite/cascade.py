"""Attention over keys that requests share, and the merges of attention states that it rests on.

A state is an output `v` (fp16, bf16 or fp32) with its base-2 float32 log-sum-exp `s`, as
`return_lse=True` gives them. A state whose `s` is -inf counts for nothing, whatever its `v` holds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native
from ._arguments import (
    DataType,
    PagedCache,
    Result,
    Scale,
    as_metadata,
    check_count,
    check_flag,
    check_tensor,
    paged_k_and_v,
    shown,
)
from ._levels import METADATA, Level, as_pages_of_one_key, keys_in_window


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the merged `(v, s)` of two states: v `[tokens, heads, D]`, s `[tokens, heads]`."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.merge_state(v_a, s_a, v_b, s_b)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merges the other state into `v` `[tokens, heads, D]` and `s` `[tokens, heads]`.

    Tokens at which the bool `mask` `[tokens]` is False are left as they are.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    binding.merge_state_in_place(v, s, v_other, s_other, mask)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges v `[tokens, parts, heads, D]` and s `[tokens, parts, heads]` over their parts.

    Returns v `[tokens, heads, D]` and s `[tokens, heads]`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.merge_states(v, s)


class MultiLevelCascadeAttentionWrapper:
    """Attention of requests that share prefixes, which reads each shared key once for its group.

    Each level divides the rows of q into groups, and gives each group a page list in one cache.
    The last level's groups are the requests. A request's keys are those of its group in every
    level, in order, and any of these may be empty or end inside a page.

    The workspace only names the device. With `use_cuda_graph`, each plan is copied to the buffers,
    one of each kind for each level, which fix the numbers of groups.

    With `batch_invariant`, here or in `plan`, a request's bits do not depend on the other requests.
    They do depend on how its keys are divided into levels, which then run one by one.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        check_count("num_levels", num_levels)
        if num_levels < 1:
            raise ValueError(f"num_levels is {num_levels}; expected 1 or more")
        check_flag("use_cuda_graph", use_cuda_graph)
        self.is_cuda_graph_enabled = use_cuda_graph
        buffers: list[tuple] = [()] * num_levels
        if use_cuda_graph:
            buffers = _by_level(
                num_levels,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self._levels = [
            Level(float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant, *own)
            for own in buffers
        ]
        self._levels[-1].shared_levels = self._levels[:-1]
        self._levels_in_use = self._levels

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        """Accepted for compatibility. Scratch comes from PyTorch's allocator."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: Scale | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        *,
        o_data_type: DataType | None = None,
        max_token_per_sequence: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """`BatchPrefillWithPagedKVCacheWrapper.plan`, with a list of each tensor for the levels.

        Args:
            causal: Masks the last level, which must hold the keys of the queries' own tokens.
            pos_encoding_mode: "NONE", unless there is one level. A shared level has no one
                position for a query, so rotate q and K beforehand.
            window_left: Counts a request's keys through all its levels.
            max_token_per_sequence: The `max_q_len` hint of the last level.
        """
        levels = self._levels
        if len(levels) > 1 and pos_encoding_mode != "NONE":
            raise ValueError(
                f"pos_encoding_mode is {shown(pos_encoding_mode)}; expected 'NONE', as a shared "
                "level does not know its queries' positions (rotate q and K beforehand)"
            )
        _check_window(window_left)
        is_invariant = levels[-1]._is_invariant(batch_invariant)
        all_tensors = _by_level(
            len(levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        for level, tensors in zip(levels, all_tensors, strict=True):
            metadata, is_last = _checked_metadata(tensors), level is levels[-1]
            hint = max_token_per_sequence if is_last else None
            options = dict(
                pos_encoding_mode=pos_encoding_mode, causal=causal if is_last else False,
                window_left=window_left, logits_soft_cap=logits_soft_cap, sm_scale=sm_scale,
                rope_scale=rope_scale, rope_theta=rope_theta, batch_invariant=is_invariant,
                max_q_len=hint or level._longest_query(metadata["q_indptr"]),
            )  # fmt: skip
            level._plan(
                metadata, (num_qo_heads, num_kv_heads), (head_dim, None), page_size,
                (q_data_type, kv_data_type, o_data_type), options, True, None,
            )  # fmt: skip
        for level in levels:
            level.commit()
        # Whether a level is empty depends on the other requests, so invariance must keep it.
        self._levels_in_use = [
            x for x in levels[:-1] if is_invariant or x.arguments["page_indices"].numel()
        ] + levels[-1:]

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        sinks: Tensor | None = None,
        window_left: int | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Attention of q `[T, Hq, D]` over a (K, V) pair or one stacked tensor.

        `window_left` replaces the plan's for this call. The rest is as in `batch_attention`.
        """
        levels = self._levels_in_use
        last = levels[-1]
        planned = last.arguments
        if window_left is not None:
            _check_window(window_left)
        window = planned["window_left"] if window_left is None else window_left
        check_tensor("q", q)
        tensors = (q, *paged_k_and_v(paged_kv_cache))
        scales = q_scale, k_scale, v_scale
        if len(levels) == 1:
            return last.attend(tensors, scales, None, sinks, window, out, lse, return_lse)
        is_invariant = planned["batch_invariant"]
        if window >= 0 and (is_invariant or window < _capacity(levels)):
            run = _run_in_window
            if is_dynamo_compiling():  # Inductor may lose the offset of a view by `as_strided`.
                run = torch.compiler.disable(run)
            options = dict(
                q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, sinks=sinks, out=out, lse=lse,
                return_lse=return_lse,
            )  # fmt: skip
            return run(levels, tensors, window, options)

        # One call serves the last level and the one before it, but not invariantly.
        shared, others = (None, levels[:-1]) if is_invariant else (levels[-2], levels[:-2])
        if not others:
            return last.attend(tensors, scales, shared, sinks, -1, out, lse, return_lse)
        check_flag("return_lse", return_lse)
        dtype = planned["o_dtype"] or _output_type(q, out)
        values = q.new_empty((len(others) + 1, *q.shape), dtype=dtype)
        weights = q.new_empty(values.shape[:-1], dtype=torch.float32)
        for index, level in enumerate(others):  # Without sinks, which count once in a row's sum.
            level.attend(tensors, scales, None, None, -1, values[index], weights[index])
        last.attend(tensors, scales, shared, sinks, -1, values[-1], weights[-1])
        binding = _dispatch if is_dynamo_compiling() else _native
        merged = binding.merge_states(values.transpose(0, 1), weights.transpose(0, 1), out, lse)
        return merged if return_lse else merged[0]


def _run_in_window(levels: list[Level], tensors: tuple, window: int, options: dict) -> Result:
    """One plain call, since a window starts at another key of a shared level for each request."""
    last = levels[-1]
    arguments, shapes = last._current_plan()
    q, k, *given_v = last._as_planned(tensors, arguments, shapes)
    k, v = (k, *given_v) if given_v else k.unbind(1)
    if arguments["kv_layout"] == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    single_k, single_v, steps = as_pages_of_one_key(k, v)
    keys = keys_in_window([level.arguments for level in levels], len(q), window, k, steps)
    changes = {"last_page_len": None, "kv_layout": "NHD", "window_left": window}
    changes["max_q_len"] = arguments["max_q_len"] or last.max_q_len(len(q))
    result = _native.batch_attention(q, single_k, single_v, **arguments | keys | changes | options)
    if _native.is_capturing(q):
        last._on_capture(q)
    return result


def _capacity(levels: list[Level]) -> int:
    """The most keys that a request can have. A window of so many hides none."""
    last = levels[-1]
    page_size = last._planned_sizes(last._current_plan()[1])["page_size"]
    return sum([level.arguments["page_indices"].numel() for level in levels]) * page_size


def _output_type(q: Tensor, out: Any) -> torch.dtype:
    if isinstance(out, Tensor):
        return out.dtype
    return torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype


def _check_window(window_left: Any) -> None:
    check_count("window_left", window_left)
    if window_left < -1:
        raise ValueError(f"window_left is {window_left}; expected -1 for no window, or 0 or more")


def _by_level(num_levels: int, **lists: Any) -> list[tuple]:
    for name, tensors in lists.items():
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} is {shown(tensors)}; expected a list with each level's tensor")
        if len(tensors) != num_levels:
            raise ValueError(f"{name} has {len(tensors)} tensors; expected {num_levels} levels'")
    return list(zip(*lists.values(), strict=True))


def _checked_metadata(tensors: tuple) -> dict[str, Tensor]:
    """The operator would check these shapes, but under a window it does not see the tensors."""
    metadata = as_metadata(**dict(zip(METADATA, tensors, strict=True)))
    q_indptr, kv_indptr, pages, last_page_len = metadata.values()
    edges = (last_page_len.numel() + 1,)
    if not (q_indptr.shape == kv_indptr.shape == edges and pages.dim() == last_page_len.dim() == 1):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in metadata.items())
        raise ValueError(
            f"a level has {shapes}; expected [groups + 1], [groups + 1], [pages] and [groups]"
        )
    return metadata
