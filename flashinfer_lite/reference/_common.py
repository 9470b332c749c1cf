"""How a reference becomes an operator's CPU path, and the arithmetic that several share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Scale = float | Tensor
# The name of each of an operator's results -> its shape and dtype.
Forms = dict[str, tuple[tuple[int, ...], torch.dtype]]

CPU_PATHS: dict[str, Callable[..., None]] = {}
RESULT_FORMS: dict[str, Callable[..., Forms]] = {}


def cpu_path(*operators: str, results: Callable[..., Forms] | None = None) -> Callable:
    """Makes a function stand in for the kernels of these operators, on CPU tensors.

    It gets by keyword the checked arguments that are not None, without `enable_pdl` and the
    `return_` flags. The results are among them, already allocated, and it writes to its outputs.

    `results` tells a tracer what to allocate, if the operators have optional outputs. It gets every
    argument by keyword, before their shapes have been checked.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        CPU_PATHS.update(dict.fromkeys(operators, function))
        if results:
            RESULT_FORMS.update(dict.fromkeys(operators, results))
        return function

    return register


def check_range(
    name: str, values: Tensor, low: int, high: int | Tensor, entries: Tensor | None = None
) -> None:
    """Raises for the first index that would stop a kernel. `entries` are the values' places."""
    highs = torch.as_tensor(high, device=values.device).expand_as(values)
    for bad in ((values < low) | (values > highs)).nonzero()[:1, 0]:
        entry = bad if entries is None else entries[bad]
        raise ValueError(f"{name}[{entry}] is {values[bad]}; expected {low} to {highs[bad]}")


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def softmax(logits: Tensor, dim: int, base: float) -> tuple[Tensor, Tensor]:
    """Weights and base-2 LSE of logits in `base`: 0 and -inf where every logit is -inf."""
    largest = logits.amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isneginf(), 0)
    weights = torch.exp2((logits - largest) * math.log2(base))
    total = weights.sum(dim, keepdim=True)
    lse = largest * math.log2(base) + total.log2()
    return weights / total.clamp(min=1), lse.squeeze(dim)  # The largest weight is 1, if any.
