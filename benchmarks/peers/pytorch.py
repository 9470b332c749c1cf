"""PyTorch: the back ends of scaled_dot_product_attention (SDPA), rms_norm and linear."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..harness.spec import Call, Contender
from ..problems.attention import Attention
from ..problems.batch import Batch
from ..problems.linear import Product
from ..problems.norm import EPS, Norm


def single(problem: Attention) -> list[Contender]:
    return [sdpa(problem, cudnn=True), _flash(problem)]


def linear(problem: Product) -> Contender:
    return Contender("torch", problem, functools.partial(functools.partial, F.linear))


def sdpa(problem: Attention, cudnn: bool = False) -> Contender:
    def bind(q, k, v, _) -> Call:
        options = {"is_causal": problem.causal, "enable_gqa": problem.heads != problem.kv_heads}
        if problem.causal and problem.queries != problem.keys:
            # SDPA's is_causal aligns top left.
            options |= {"is_causal": False, "attn_mask": _bottom_right_mask(problem, q.device)}
        function = _on_cudnn if cudnn else F.scaled_dot_product_attention
        return functools.partial(function, *_head_major(problem, q, k, v), **options)

    name, as_ours = "torch_cudnn" if cudnn else "torch", functools.partial(_as_ours, problem)
    return Contender(name, problem, bind, problem.lacking(), as_ours=as_ours)


def dense_batch(problem: Batch) -> Contender:
    """cuDNN, for ragged requests of one length with as many queries as keys, and no groups."""

    def bind(q, k, v, _) -> Call:
        head_major = [tensor.transpose(1, 2) for tensor in problem.as_dense(q, k, v)]
        return functools.partial(_on_cudnn, *head_major, is_causal=True)

    def as_ours(out: Tensor) -> Tensor:
        return out.transpose(1, 2).flatten(0, 1)

    return Contender("torch_cudnn", problem, bind, problem.form.lacking(), as_ours=as_ours)


def norm(problem: Norm) -> Contender:
    def bind(x, *others) -> Call:
        if problem.form == "rmsnorm":
            return functools.partial(F.rms_norm, x, (problem.width,), *others, EPS)
        residual, weight = others
        return lambda: F.rms_norm(residual.add_(x), (problem.width,), weight, EPS)

    return Contender("torch", problem, bind, problem.beyond_rmsnorm)


def _flash(problem: Attention) -> Contender:
    """The operator behind SDPA's flash back end, whose own is_causal aligns bottom right."""

    def bind(q, k, v, _) -> Call:
        operator = torch.ops.aten._scaled_dot_product_flash_attention
        return functools.partial(operator, *_head_major(problem, q, k, v), is_causal=problem.causal)

    def as_ours(outputs: tuple) -> Tensor:
        return _as_ours(problem, outputs[0])

    unequal = "it needs equal head dims" if len(set(problem.head_dims)) > 1 else None
    return Contender("torch_flash", problem, bind, problem.lacking() or unequal, as_ours=as_ours)


def _on_cudnn(*qkv: Tensor, **options) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*qkv, **options)


def _head_major(problem: Attention, q, k, v) -> tuple:
    """Views as `[1, heads, tokens, D]`."""
    k, v = (x[None].transpose(1, 2) if problem.layout == "NHD" else x[None] for x in (k, v))
    return q.view(1, -1, *q.shape[-2:]).transpose(1, 2), k, v


def _as_ours(problem: Attention, out: Tensor) -> Tensor:
    return out[0].transpose(0, 1) if problem.queries else out[0, :, 0]


@functools.lru_cache(maxsize=1)
def _bottom_right_mask(problem: Attention, device: torch.device) -> Tensor:
    shape, dtype = (problem.queries, problem.keys), problem.dtypes[0]
    hidden = torch.full(shape, -torch.inf, dtype=dtype, device=device)
    return hidden.triu(problem.keys - problem.queries + 1)[None, None]
