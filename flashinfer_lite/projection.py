"""A projection with the norm before it and the gate or residual after it."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def linear(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    constant_weight: bool = False,
) -> Tensor:
    """Returns `gate(rmsnorm(input) @ weight.T + bias) + residual`, with the steps that are given.

    Up to 32 rows take one launch, with float32 sums. More take torch's product and our other
    kernels, each of which rounds its result.

    Args:
        input: `[..., K]`, fp16 or bf16. All other tensors have its type.
        weight: `[N, K]`, as in `torch.nn.Linear`.
        bias: `[N]`.
        norm_weight: `[K]`, the weight of an RMSNorm of the input.
        eps: Added inside the root of the norm.
        activation: "silu", "gelu" or "gelu_tanh", gated as in `silu_and_mul`. The weight's first
            half holds the gates, and the result is N / 2 wide.
        residual: Added last. It has the result's shape.
        out: Receives the result. It may be `residual`.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
        constant_weight: Promises that no kernel which may still be running writes `weight`, as
            holds for a loaded model. The kernel then reads it while earlier ones still run.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.linear(
        input, weight, bias, norm_weight, eps, activation, residual, out, enable_pdl,
        constant_weight,
    )  # fmt: skip


def _linear_of_many_rows(
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    enable_pdl: bool | None = None,
    constant_weight: bool = False,
) -> None:
    """The binding chooses this when the call runs, so one traced graph serves any rows."""
    if norm_weight is not None:
        input = _native.rmsnorm(input, norm_weight, eps, None, enable_pdl)
    rows = input.flatten(0, -2)
    if activation is None and (bias is None or residual is None):
        # The product can add one tensor, and write any matrix.
        addend = bias if residual is None else residual.flatten(0, -2)
        result = out if out.dim() == 2 or out.is_contiguous() else out.new_empty(out.shape)
        if addend is None:
            torch.mm(rows, weight.T, out=result.flatten(0, -2))
        else:
            torch.addmm(addend, rows, weight.T, out=result.flatten(0, -2))
        if result is not out:
            out.copy_(result)
        return
    result = F.linear(rows, weight, bias).unflatten(0, input.shape[:-1])
    if activation is not None:
        last_out = out if residual is None else None
        result = _native.activation_and_mul(result, activation, last_out, enable_pdl)
    if residual is not None:
        torch.add(result, residual, out=out)


_dispatch.COMPOSITES["linear"] = _linear_of_many_rows
