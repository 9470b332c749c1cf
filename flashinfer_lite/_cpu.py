"""What the binding calls for CPU tensors, once it has validated them: the reference in float32.

Each function has the name and the positional arguments of the binding's function.
"""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .norm import _GEMMA

_ATTENTION_OPTIONS = (
    *("kv_layout", "pos_encoding_mode", "causal", "window_left", "logits_soft_cap", "sm_scale"),
    *("q_scale", "k_scale", "v_scale", "scale_q", "scale_k", "scale_v", "rope_scale", "rope_theta"),
    *("custom_mask", "packed_custom_mask", "kv_len", "sinks"),
)


@torch.no_grad()
def attention(
    decode: bool, q: Tensor, k: Tensor, v: Tensor, *arguments: Any
) -> Tensor | tuple[Tensor, Tensor]:
    *values, o_dtype, return_lse, out, lse, _enable_pdl = arguments
    options = dict(zip(_ATTENTION_OPTIONS, values, strict=True))
    kv_len, capacity = options["kv_len"], k.shape[options["kv_layout"].index("N")]
    if kv_len is not None and not 0 <= int(kv_len) <= capacity:
        raise ValueError(f"kv_len is {int(kv_len)}; expected 0 to {capacity}, the length of k")
    new_out, new_lse = reference.attention(q, k, v, **options)
    out = new_out.to(o_dtype or q.dtype) if out is None else out.copy_(new_out)
    lse = new_lse if lse is None else lse.copy_(new_lse)
    return (out, lse) if return_lse else out


@torch.no_grad()
def norm(
    form: int,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    scale: reference.Scale | None,
    eps: float,
    out: Tensor | None,
    enable_pdl: bool | None,
) -> Tensor | None:
    result = reference.norm(
        input, weight, residual=residual, bias=bias, gemma=bool(form & _GEMMA), scale=scale, eps=eps
    )
    if out is None:
        out = input.new_empty(input.shape) if residual is None else input
    if residual is not None:
        residual.add_(input)
    out.copy_(result if scale is None else reference.saturate(result, out.dtype))
    return out if residual is None and scale is None else None


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


@torch.no_grad()
def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None
) -> None:
    tokens = slice(None) if mask is None else mask
    v[tokens], s[tokens] = merge_state(v[tokens], s[tokens], v_other[tokens], s_other[tokens])


@torch.no_grad()
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    merged, lse = reference.merge_states(v, s)
    return merged.to(v.dtype).contiguous(), lse.contiguous()
