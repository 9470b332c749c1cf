"""Sampling, by sorting. Its draws follow the kernels' distribution, with other random numbers."""

import random
from typing import Any

import torch
from torch import Generator, Tensor

from ._common import Forms, check_range, cpu_path

Setting = float | Tensor


def _column(setting: Setting, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if isinstance(setting, int) and dtype == torch.int64:
        setting = (setting + 2**63) % 2**64 - 2**63
    return (
        torch.as_tensor(setting, device=rows.device).to(dtype).reshape(-1, 1).expand(len(rows), 1)
    )


def _cleaned(rows: Tensor, has_logits: bool) -> Tensor:
    masked, huge = (-torch.inf, torch.finfo(torch.float32).max) if has_logits else (0, 2.0**126)
    return rows.double().nan_to_num(masked, huge, masked).clamp(masked, huge)


def _weights(values: Tensor, has_logits: bool, temperature: Setting) -> Tensor:
    if not has_logits:
        return values
    below = values - values.amax(1, keepdim=True)
    divisor = _column(temperature, values).double().nan_to_num(0).clamp(min=1e-300)
    return torch.exp(below / divisor).nan_to_num(0)


def _kept(
    values: Tensor, weights: Tensor, top_k: Setting, top_p: Setting, min_p: Setting, is_joint: bool
) -> Tensor:
    falling, order = values.sort(1, descending=True)
    greater = torch.searchsorted(-falling.contiguous(), -values.contiguous())
    k, p = _column(top_k, values, torch.int64), _column(top_p, values)
    kept = (k < 0) | (greater < k)
    running = weights.gather(1, order).cumsum(1)
    mass_above = torch.cat([torch.zeros_like(running[:, :1]), running], 1).gather(1, greater)
    total = (weights if is_joint else weights * kept).sum(1, keepdim=True)
    kept &= ~(p < 1) | (mass_above < p * total)
    least = _column(min_p, values).clamp(max=1)
    kept &= ~(least > 0) | (values >= least * falling[:, :1].float())
    return kept | (greater == 0)


def filtered_probs(
    rows: Tensor,
    has_logits: bool = False,
    temperature: Setting = 1.0,
    top_k: Setting = -1,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    filter_apply_order: str = "top_k_first",
) -> Tensor:
    """The float64 distribution over what the filters keep of each row, or zeros if it has none."""
    values = _cleaned(rows.reshape(-1, rows.shape[-1]), has_logits)
    weights = _weights(values, has_logits, temperature)
    if (
        any(isinstance(x, Tensor) for x in (top_k, top_p, min_p))
        or top_k >= 0
        or top_p < 1
        or min_p
    ):
        weights = weights * _kept(
            values, weights, top_k, top_p, min_p, filter_apply_order == "joint"
        )
    return (weights / weights.sum(1, keepdim=True)).nan_to_num(0).view(rows.shape)


def _uniforms(
    rows: Tensor,
    columns: int,
    generator: Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
) -> Tensor:
    """float64 `[rows, columns]` in [0, 1)."""
    if seed is None:
        return torch.rand(len(rows), columns, dtype=torch.float64, generator=generator)
    has_row_seeds = isinstance(seed, Tensor) and seed.numel() > 1
    seeds, offsets = (_column(x, rows, torch.int64)[:, 0].tolist() for x in (seed, offset))
    streams = [0 if has_row_seeds else row for row in range(len(rows))]
    sources = [
        random.Random(repr((key, columns))) for key in zip(seeds, offsets, streams, strict=True)
    ]
    drawn = [[source.random() for _ in range(columns)] for source in sources]
    return torch.tensor(drawn, dtype=torch.float64).view(len(rows), columns)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """`[rows, 1]`: the first token whose running sum reaches a target in (0, total]."""
    running = weights.cumsum(1)
    return torch.searchsorted(running, (1 - uniforms) * running[:, -1:])


def _rows_in(given: dict[str, Any]) -> Tensor:
    return given["logits" if "logits" in given else "probs"]


def _for_each_result(indices: Tensor | None, **given: Any) -> Forms:
    shape = _rows_in(given).shape[:-1] if indices is None else indices.shape
    return {
        "out": (shape, torch.int32 if indices is None else indices.dtype),
        "valid": (shape, torch.bool),
        **dict.fromkeys(["logprob_out", "kept_logprob_out"], (shape, torch.float32)),
    }


@cpu_path("sample_probs", "sample_logits", results=_for_each_result)
def _sample_on_cpu(
    out: Tensor,
    indices: Tensor | None = None,
    check_nan: bool = False,
    temperature: Setting = 1.0,
    filter_apply_order: str = "top_k_first",
    valid: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
    **given: Any,
) -> None:
    has_logits = "logits" in given
    rows = given.pop("logits" if has_logits else "probs")
    rows = rows.reshape(-1, rows.shape[-1])
    chosen = torch.arange(len(rows)) if indices is None else indices
    check_range("indices", chosen, 0, len(rows) - 1)
    top_k = _column(given.pop("top_k", -1), rows, torch.int64)[chosen]
    top_p = _column(given.pop("top_p", 1.0), rows)[chosen]
    min_p = _column(given.pop("min_p", 0.0), rows)[chosen]
    rows = rows[chosen]
    for row, token in rows.isnan().nonzero()[: 1 if check_nan else 0]:
        raise ValueError(
            f"check_nan found NaN at token {token} of row {chosen[row]}; expected none"
        )

    probs = filtered_probs(rows, has_logits, temperature, top_k, top_p, min_p, filter_apply_order)
    is_valid = probs.any(1, keepdim=True)
    is_greedy = (top_k == 0) | (top_p <= 0) | ~(_column(temperature, rows) > 0)
    drawn = _draw(probs, _uniforms(rows, 1, **given))
    tokens = torch.where(is_greedy, (probs > 0).byte().argmax(1, keepdim=True), drawn)
    out.view(-1, 1).copy_(tokens)
    if valid is not None:
        valid.view(-1, 1).copy_(is_valid)
    if logprob_out is not None:
        whole = filtered_probs(rows, True, temperature).gather(1, tokens)
        logprob_out.view(-1, 1).copy_(whole.log().masked_fill(~is_valid, torch.nan))
    if kept_logprob_out is not None:
        kept = probs.gather(1, tokens).masked_fill(is_greedy, 1)
        kept_logprob_out.view(-1, 1).copy_(kept.log().masked_fill(~is_valid, torch.nan))


def _like_rows(keeps_dtype: bool | None = True, **given: Any) -> Forms:
    rows = _rows_in(given)
    return {"out": (rows.shape, rows.dtype if keeps_dtype else torch.float32)}


@cpu_path("softmax", results=_like_rows)
def _softmax_on_cpu(logits: Tensor, out: Tensor, temperature: Setting = 1.0, **_: bool) -> None:
    out.copy_(filtered_probs(logits, True, temperature).masked_fill(logits.isnan(), torch.nan))


@cpu_path("renorm_probs", results=_like_rows)
def _renorm_on_cpu(probs: Tensor, out: Tensor, keeps_dtype: bool = False, **filters: Any) -> None:
    out.copy_(filtered_probs(probs, **filters))


@cpu_path("mask_logits", results=_like_rows)
def _mask_on_cpu(logits: Tensor, out: Tensor, top_k: Setting = -1) -> None:
    values = _cleaned(logits.reshape(-1, logits.shape[-1]), True)
    kept = _kept(values, values, top_k, 1.0, 0.0, False) & (values > -torch.inf)
    out.copy_(logits.masked_fill(~kept.view(logits.shape), -torch.inf))


def _for_each_chain(target_probs: Tensor, **_: Any) -> Forms:
    counts = dict.fromkeys(["accepted", "emitted"], (target_probs.shape[:1], torch.int32))
    return {"out": (target_probs.shape[:2], torch.int32), **counts}


@cpu_path("chain_speculative_sampling", results=_for_each_chain)
def _chain_on_cpu(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    out: Tensor,
    accepted: Tensor,
    emitted: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    **randomness: Any,
) -> None:
    requests, drafts, vocabulary = draft_probs.shape
    is_drafted = (draft_token_ids >= 0).cummin(1).values
    tokens = draft_token_ids.long() * is_drafted
    for request, draft in (tokens >= vocabulary).nonzero()[:1]:
        raise ValueError(
            f"draft_token_ids[{request}, {draft}] is {tokens[request, draft]}; "
            f"expected -1 to {vocabulary - 1}"
        )
    uniforms = _uniforms(tokens, 1 + drafts, **randomness)
    drafted, target = _cleaned(draft_probs, False), _cleaned(target_probs, False)
    own, targets = (probs.gather(2, tokens[..., None])[..., 0] for probs in (drafted, target))
    passes = is_drafted & (uniforms[:, 1:] * own < targets)
    accepted.copy_(passes.sum(1))
    emitted.copy_(passes.cummin(1).values.sum(1))

    ends = torch.arange(requests), emitted.long()
    drafted = torch.cat([drafted * is_drafted[..., None], torch.zeros_like(target[:, :1])], 1)
    beyond = (target[ends] - drafted[ends]).clamp(min=0)
    out.fill_(-1)
    out[:, :drafts] = torch.where(torch.arange(drafts) < emitted[:, None], tokens, -1)
    weights = torch.where(beyond.any(1, keepdim=True), beyond, target[ends])
    out[ends] = _draw(weights, uniforms[:, :1].contiguous())[:, 0].int()
    if maybe_output_accepted_token_num is not None:
        maybe_output_accepted_token_num += accepted
    if maybe_output_emitted_draft_token_num is not None:
        maybe_output_emitted_draft_token_num += emitted
