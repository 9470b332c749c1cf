"""The levels of a cascade: the plan of each, and the keys that a window leaves of them all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import Result
from ._attention_wrapper import AttentionWrapper
from ._metadata import key_counts, offsets
from ._torch_private import assert_on_device

METADATA = ("q_indptr", "kv_indptr", "page_indices", "last_page_len")
_NO_LEVEL: dict[str, Any] = dict.fromkeys(METADATA)


class Level(AttentionWrapper):
    """Groups of rows, each over a page list of its own. A group is a request to the operator.

    `_plan` only checks a plan, and `commit` adopts it. So a plan that one level refuses leaves all
    of them as they were.
    """

    def __init__(
        self, workspace: Tensor, kv_layout: str, graph: bool, invariant: bool, *buffers: Tensor
    ) -> None:
        named = dict(zip(METADATA, buffers, strict=False))
        super().__init__(workspace, kv_layout, graph, invariant, **named)
        self._require_buffers(*METADATA)
        self._pending: tuple = ()
        self._has_hint = False
        self.shared_levels: list[Level] = []  # Those whose tensors this level's calls also read.

    def _on_capture(self, q: Tensor) -> None:
        super()._on_capture(q)
        for level in self.shared_levels:
            level._on_capture(q)

    def _adopt(self, *plan: Any) -> None:  # type: ignore[override]
        options, shapes, placed = plan[:3]
        self._check_against_capture((options | placed, shapes))
        self._pending = plan

    def commit(self) -> None:
        plan, self._pending = self._pending, ()
        super()._adopt(*plan)
        self._has_hint = self.arguments["max_q_len"] is not None

    @property
    def arguments(self) -> dict[str, Any]:
        return self._current_plan()[0]

    def max_q_len(self, rows: int) -> int | None:
        """The hint that shapes give, where the plan could not read one from the offsets."""
        if self._has_hint:
            return None
        groups = self.arguments["last_page_len"].numel()
        return rows if groups == 1 else 1 if groups == rows else None

    def attend(
        self,
        tensors: tuple,
        scales: tuple,
        shared: "Level | None",
        sinks: Tensor | None,
        window_left: int,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool = False,
    ) -> Result:
        """One call of the operator, over this level's keys and those of a `shared` one."""
        (q, k, v), (q_scale, k_scale, v_scale) = tensors, scales
        prefix = _NO_LEVEL if shared is None else shared.arguments
        hint = self.max_q_len(q.shape[0] if q.dim() else 0)
        call = Level._run if is_dynamo_compiling() else self._call
        return call(
            self, q, k, v, sinks=sinks, return_lse=return_lse, out=out, lse=lse, max_q_len=hint,
            window_left=window_left, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            prefix_q_indptr=prefix["q_indptr"], prefix_kv_indptr=prefix["kv_indptr"],
            prefix_page_indices=prefix["page_indices"],
            prefix_last_page_len=prefix["last_page_len"],
        )  # fmt: skip


def as_pages_of_one_key(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Views of NHD caches with a page for each key, and the steps of a key's number in them.

    A key's number is its page times the first step, plus its place in the page times the second.
    """
    views, all_steps = [], []
    for x in k, v:
        pages, page_size, heads, dim = x.shape
        strides = [x.stride(axis) if x.shape[axis] > 1 else 0 for axis in (0, 1)]
        unit = math.gcd(*strides) or dim
        steps = strides[0] // unit, strides[1] // unit
        count = (pages - 1) * steps[0] + (page_size - 1) * steps[1] + 1 if pages else 0
        views.append(x.as_strided((count, 1, heads, dim), (unit, unit, *x.stride()[2:])))
        all_steps.append(steps)
    if all_steps[0] != all_steps[1] or k.shape[0] != v.shape[0]:
        raise ValueError(
            f"k has {len(k)} pages and v {len(v)}, whose strides of pages and keys are "
            f"{k.stride()[:2]} and {v.stride()[:2]}; expected as many pages and proportional "
            "strides, for a window across levels"
        )
    return views[0], views[1], all_steps[0]


def keys_in_window(
    levels: Sequence[dict[str, Any]], rows: int, window: int, cache: Tensor, steps: tuple[int, int]
) -> dict[str, Tensor]:
    """A page list of single keys: for each request, those of every level that its window reaches.

    Whole pages would not do, since a level may end inside one. `cache` is the NHD K.
    """
    page_count, page_size = cache.shape[:2]
    q_indptr = levels[-1]["q_indptr"].long()
    lengths, ends, first_page = [], [], 0
    for level in levels:
        length, start = _keys_of_each_request(level, q_indptr, page_size)
        lengths.append(length)
        ends.append((first_page + start) * page_size + length)
        first_page += len(level["page_indices"])

    # A segment is one request's keys in one level. The window keeps the last keys of each.
    segments = torch.stack(lengths, 1)
    later = segments.sum(1, keepdim=True) - segments.cumsum(1)
    kept = (q_indptr.diff()[:, None] + window - later).clamp(min=0).minimum(segments)
    starts = offsets(kept.flatten())
    shifts = F.pad(torch.stack(ends, 1).flatten() - starts[1:], (0, 1))

    requests, capacity = len(segments), first_page * page_size
    places = torch.arange(min(rows + requests * window, requests * capacity), device=cache.device)
    # No kernel reads the places past the last segment, whatever they come to hold.
    keys = (places + shifts[torch.searchsorted(starts[1:], places, right=True)]) % capacity
    pages = torch.cat([level["page_indices"].long() for level in levels])[keys // page_size]
    numbers = pages * steps[0] + keys % page_size * steps[1]
    kv_indptr = starts[:: len(levels)]
    return {
        "kv_indptr": kv_indptr,
        "kv_lens": kv_indptr.diff(),
        # A page outside the cache must stop the kernel, and not pass for another page's key.
        "page_indices": numbers.masked_fill_((pages < 0) | (pages >= page_count), -1),
    }


def _keys_of_each_request(
    level: dict[str, Any], q_indptr: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """The number of keys in each request's group of this level, and where its pages start."""
    edges, kv_indptr, last = (level[name].long() for name in METADATA if name != "page_indices")
    spans = kv_indptr.diff()
    lengths = key_counts({"kv_indptr": kv_indptr, "last_page_len": last}, page_size)
    in_pages = (spans == 0) | ((spans > 0) & (last >= 0) & (last <= page_size))
    in_list = (kv_indptr >= 0) & (kv_indptr <= len(level["page_indices"]))
    # Group 0 is the rows before the level's first group, and the last is those after its last.
    first_rows = q_indptr[:-1].contiguous()
    group = torch.searchsorted(edges.contiguous(), first_rows, right=True)
    is_whole = q_indptr[1:] <= torch.cat([edges, q_indptr[-1:]])[group]
    assert_on_device(
        torch.cat([in_pages, in_list, edges.diff() >= 0, is_whole]).all(),
        "a level's offsets or lengths are out of range, or one of its groups divides a request",
    )
    return F.pad(lengths, (1, 1))[group], F.pad(kv_indptr, (1, 0))[group]
