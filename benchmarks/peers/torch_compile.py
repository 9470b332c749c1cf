"""A layer's small operators in plain PyTorch, compiled by Inductor.

A graph takes seconds to compile, so each benchmark has one form here, with two graphs. One is for a
single token. The other is for any number, as an engine compiles it, and is tuned on a middling one.
RoPE returns new tensors, since Inductor would rotate in place through a copy.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..harness.pool import Pool
from ..harness.spec import Call, Contender
from ..problems.layer import Gated, Projected

_TUNING_TOKENS = 1024
Problem = Projected | Gated


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), (first, second) = angles[:, None].chunk(2, -1), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _rope(split, qkv, positions, table) -> tuple:
    return tuple(_rotate(x, table[positions]) for x in split(qkv)[:2])


def _append(split, qkv, slots, k_cache, v_cache) -> None:
    _, k_cache[slots], v_cache[slots] = split(qkv)


def _fused(split, qkv, positions, slots, k_cache, v_cache, table, q_weight, k_weight) -> tuple:
    q, k, v = split(qkv)
    q = _rotate(F.rms_norm(q, q_weight.shape, q_weight, 1e-6), table[positions])
    k = _rotate(F.rms_norm(k, k_weight.shape, k_weight, 1e-6), table[positions])
    k_cache[slots], v_cache[slots] = k, v
    return q, k


def _silu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


_FORMS = {"table": _rope, "paged": _append, "fused": _fused, "silu": _silu}


def _arguments(problem: Problem, t) -> list[Tensor]:
    if isinstance(problem, Gated):
        growing, fixed = [t], []
    else:
        caches = [cache.flatten(0, 1).detach() for cache in (t.k_cache, t.v_cache)]
        growing, fixed = {
            "table": ([t.qkv, t.positions], [t.table]),
            "paged": ([t.qkv, t.slots, *caches], []),
            "fused": ([t.qkv, t.positions, t.slots, *caches], [t.table, t.q_weight, t.k_weight]),
        }[problem.form]
    arguments = [x.detach() for x in (*growing, *fixed)]
    for x in arguments[: len(growing) * (problem.tokens > 1)]:
        torch._dynamo.mark_dynamic(x, 0)
    return arguments


@functools.cache
def _compiled(problem: Problem, device: torch.device) -> Callable:
    function = torch.compile(_FORMS[problem.form], fullgraph=True, dynamic=False)
    if isinstance(problem, Projected):
        function = functools.partial(function, problem.split)
    function(*_arguments(problem, *problem.inputs(Pool(device, 2 * problem.bytes + (1 << 24)))))
    return function


def layer(problem: Problem) -> list[Contender]:
    def bind(t) -> Call:
        arguments = _arguments(problem, t)
        tuned_on = replace(problem, tokens=1 if problem.tokens == 1 else _TUNING_TOKENS)
        return functools.partial(_compiled(tuned_on, arguments[0].device), *arguments)

    return [Contender("torch_compile", problem, bind)] if problem.form in _FORMS else []
