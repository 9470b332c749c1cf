"""The gated activations."""

import math
from typing import Any

import torch
from torch import Tensor

from ._common import Forms, at_least_float32, cpu_path

# Each activation is x times one of these. Unlike 1 + erf and 1 + tanh, they do not cancel in the
# negative tail.
_DISTRIBUTIONS = {
    "silu": torch.sigmoid,
    "gelu": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def activation_and_mul(
    input: Tensor, activation: str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The "silu", "gelu" or "gelu_tanh" of a row's first half, times its second half."""
    gate, up = input.to(at_least_float32(dtype)).tensor_split(2, -1)
    gate = gate.clamp(min=-1e4)  # So that -inf gives the limit, 0.
    return (gate * _DISTRIBUTIONS[activation](gate) * up).to(dtype)


def _half_as_wide(input: Tensor, **_: Any) -> Forms:
    return {"out": ((*input.shape[:-1], *(width // 2 for width in input.shape[-1:])), input.dtype)}


@cpu_path("activation_and_mul", results=_half_as_wide)
def _activation_on_cpu(input: Tensor, activation: str, out: Tensor) -> None:
    out.copy_(activation_and_mul(input, activation))
