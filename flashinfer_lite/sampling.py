"""Softmax, the top-k, top-p and min-p filters, and drawing tokens, each in one launch.

Rows are `[..., vocabulary]`: fp32, fp16 or bf16, with any strides. Probabilities need not sum to 1.
A setting is a number, or a tensor on the device with one element or one for each row.

Top-k keeps a token if fewer than k tokens have a greater value. Top-p keeps it if those with a
greater value hold less than p of the mass. So equal values are kept or dropped together. None, a
negative k and a p of 1 keep everything. A k, p or temperature of 0 draws the first of the greatest
values.

NaN, -inf and probabilities of 0 or less are never drawn. A row with nothing else gives token 0.
Results are always deterministic and batch-invariant, so the options that ask for that, and the
hint `top_k_max`, have no effect.
"""

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def softmax(
    logits: Tensor,
    temperature: float | Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `softmax(logits / temperature)` over the last axis.

    A NaN stays where it is, and takes no share. A row of -inf gives zeros.

    Args:
        logits: `[..., vocabulary]`.
        temperature: At 0, the greatest logits share all the probability.
        enable_pdl: False turns off programmatic dependent launch.
        batch_invariant: As in FlashInfer, it makes the logits' type the default `out_dtype`.
        out_dtype: float32, which is the default, or the logits' type.
        out: Receives the result. It has one of those two types.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    keeps_dtype = batch_invariant if out is None else False
    if out_dtype is not None:
        given = out if isinstance(out, Tensor) else logits
        if out_dtype != getattr(given, "dtype", None) and (
            given is out or out_dtype != torch.float32
        ):
            raise TypeError(
                f"out_dtype is {out_dtype!r}; expected that of out, or else torch.float32 or the "
                "type of the logits"
            )
        keeps_dtype = out_dtype != torch.float32
    return binding.softmax(logits, temperature, enable_pdl, keeps_dtype, out)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws a token from each row, in proportion to its values.

    Args:
        probs: `[..., vocabulary]`.
        indices: `[results]`, int32 or int64: the row of a 2-D `probs` that each result is drawn
            from. Filters then belong to the rows of `probs`, and the other settings to the results.
        deterministic: Accepted for compatibility.
        generator: By default the device's, which follows `torch.manual_seed`. Each replay of a CUDA
            graph draws anew.
        check_nan: Makes a NaN stop the kernel, which ends the process's use of CUDA. On the CPU it
            raises `ValueError`.
        seed: In place of a generator. With one for each result, a token depends on its own row,
            settings, seed and offset alone.
        offset: Selects the seed's random numbers. Give a new one for each step; 0 by default.
        return_valid: Also returns whether each row had a token that could be drawn.
        batch_invariant: Accepted for compatibility.
        out: Receives the tokens: contiguous int32 or int64. By default they are int32, or have the
            type of `indices`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_probs(
        probs, None, None, None, indices, generator, seed, offset, check_nan, out,
        return_valid,
    )  # fmt: skip


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor | None,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sampling_from_probs` among the `top_k` most likely tokens, and those that tie with them."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_probs(
        probs, top_k, None, None, indices, generator, seed, offset, check_nan, out,
        return_valid,
    )  # fmt: skip


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: float | Tensor | None,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sampling_from_probs` among the most likely tokens that together hold `top_p` of the mass."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_probs(
        probs, None, top_p, None, indices, generator, seed, offset, check_nan, out,
        return_valid,
    )  # fmt: skip


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: float | Tensor | None,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sampling_from_probs` among the tokens at least `min_p` times as likely as the likeliest."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_probs(
        probs, None, None, None, indices, generator, seed, offset, check_nan, out,
        return_valid, min_p,
    )  # fmt: skip


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor | None,
    top_p: float | Tensor | None,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sampling_from_probs` among the tokens that both filters keep.

    In the order "top_k_first", p is a share of the mass that top-k keeps. In the order "joint", it
    is a share of the whole row's.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_probs(
        probs, top_k, top_p, filter_apply_order, indices, generator, seed, offset, check_nan, out,
        return_valid,
    )  # fmt: skip


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sampling_from_probs` of `softmax(logits, temperature)`, which is never written.

    With `return_logprob`, or a contiguous float32 `logprob_out` to receive it, the natural
    logarithm of each token's probability is returned too. It is NaN for a row with nothing to draw.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_logits(
        logits, None, None, None, indices, generator, seed, offset, check_nan, out, temperature,
        return_logprob or logprob_out is not None, logprob_out,
    )  # fmt: skip


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: int | Tensor | None,
    top_p: float | Tensor | None,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`sampling_from_logits` under the filters of `top_k_top_p_sampling_from_probs`.

    It returns the tokens, then if asked their log-probabilities under the unfiltered distribution,
    and then if asked those under the filtered one.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.sample_logits(
        logits, top_k, top_p, filter_apply_order, indices, generator, seed, offset, check_nan, out,
        temperature, return_logprob or logprob_out is not None, logprob_out,
        return_kept_logprob or kept_logprob_out is not None, kept_logprob_out,
    )  # fmt: skip


def top_k_renorm_probs(
    probs: Tensor, top_k: int | Tensor | None, is_deterministic: bool = False
) -> Tensor:
    """Returns what top-k keeps, scaled to sum to 1, with 0 elsewhere, in the type of `probs`."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.renorm_probs(probs, top_k, None, True)


def top_p_renorm_probs(
    probs: Tensor, top_p: float | Tensor | None, is_deterministic: bool = False
) -> Tensor:
    """Returns what top-p keeps, scaled to sum to 1, with 0 elsewhere, in float32."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.renorm_probs(probs, None, top_p)


# SGLang uses these spellings.
top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs


def top_k_mask_logits(logits: Tensor, top_k: int | Tensor | None) -> Tensor:
    """Returns the logits that top-k keeps, with -inf elsewhere."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.mask_logits(logits, top_k)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Verifies each request's drafts, so that its tokens follow the target's distribution.

    Args:
        draft_probs: `[requests, drafts, vocabulary]`. Here each row must sum to 1.
        draft_token_ids: `[requests, drafts]`, int32 or int64. A negative one ends its chain.
        target_probs: `[requests, drafts + 1, vocabulary]`, of the same type as `draft_probs`.
        maybe_output_accepted_token_num: `[requests]`. The second result is added to it.
        maybe_output_emitted_draft_token_num: Likewise for the third.
        deterministic: Accepted for compatibility.
        generator: As for `sampling_from_probs`.
        seed: As there.
        offset: As there.

    Returns:
        int32 `[requests, drafts + 1]`: the accepted drafts, one drawn token, and then -1. Next, how
        many drafts passed their test, counting those after a rejection too. Last, how many were
        emitted. Where a tensor was given for a count, that tensor is returned.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    totals = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    tokens, accepted, emitted = binding.chain_speculative_sampling(
        draft_probs, draft_token_ids, target_probs, *totals, generator, seed, offset
    )
    return (
        tokens,
        accepted if totals[0] is None else totals[0],
        emitted if totals[1] is None else totals[1],
    )
