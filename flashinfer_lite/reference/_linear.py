"""A projection with the norm before it and the gate or residual after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._activation import activation_and_mul
from ._common import Forms, cpu_path
from ._norm import norm


def linear(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The RMSNorm, the product, the bias, the gated activation and the residual, in that order."""
    x = input.to(dtype) if norm_weight is None else norm(input, norm_weight, eps=eps, dtype=dtype)
    x = F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))
    if activation is not None:
        x = activation_and_mul(x, activation, dtype)
    return x if residual is None else x + residual.to(dtype)


def _projected(input: Tensor, weight: Tensor, activation: str | None, **_: Any) -> Forms:
    widths = (rows if activation is None else rows // 2 for rows in weight.shape[:1])
    return {"out": ((*input.shape[:-1], *widths), input.dtype)}


@cpu_path("linear", results=_projected)
def _linear_on_cpu(out: Tensor, constant_weight: bool = False, **arguments: Any) -> None:
    out.copy_(linear(**arguments))
