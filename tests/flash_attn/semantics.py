"""What flash-attn 2.8 documents, in plain PyTorch. It shares no code with the package."""

import math

import torch


def attend(
    q, k, v, dtype, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, slopes=None
):
    """One request's output `[M, Hq, D]` and natural log-sum-exp `[Hq, M]`, at `dtype`."""
    (queries, heads, dim), keys = q.shape, len(k)
    wide = torch.promote_types(dtype, torch.float32)
    k, v = (x.to(dtype).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("ihd,jhd->hij", q.to(dtype) * scale, k).to(wide)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    diagonal = torch.arange(queries, device=q.device)[:, None] + keys - queries
    j = torch.arange(keys, device=q.device)
    if slopes is not None:
        scores -= slopes[:, None, None].to(wide) * (diagonal - j).abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    hidden = (j < diagonal - left) | (j > diagonal + right) | ((j > diagonal) & causal)
    scores = scores.masked_fill(hidden, -math.inf)
    weights = scores.softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("hij,jhd->ihd", weights.to(dtype), v), scores.logsumexp(-1)


def rotate(x, positions, cos, sin, interleaved):
    """`x` `[tokens, heads, D]` with its leading pairs turned, rounded once."""
    half = cos.shape[1]
    pairs = torch.arange(2 * half, device=x.device)
    first, second = pairs.view(half, 2).T if interleaved else pairs.view(2, half)
    turns = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
    turned = torch.complex(x[..., first].double(), x[..., second].double()) * turns
    result = x.clone()
    result[..., first], result[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result
