"""The gated activations of a feed-forward layer, in float32 with one final rounding."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Returns `silu(input[..., :width]) * input[..., width:]`.

    Args:
        input: `[..., 2 * width]`, fp16, bf16 or fp32, of any width, alignment and strides.
        out: Receives the result. It is `[..., width]`, of the input's type.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.activation_and_mul(input, "silu", out, enable_pdl)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu_and_mul` with the exact GELU: x times the normal distribution function of x."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.activation_and_mul(input, "gelu", out, enable_pdl)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu_and_mul` with GELU's tanh approximation."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.activation_and_mul(input, "gelu_tanh", out, enable_pdl)
