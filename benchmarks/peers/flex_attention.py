"""PyTorch's FlexAttention, compiled for each mask and size. Its block mask is not timed."""

import functools
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from ..harness.measure import DEVICE
from ..harness.pool import Pool
from ..harness.runner import PROCESSES
from ..harness.spec import Call, Contender
from ..problems.masks import Masked

_MOST_COMPILERS = 8  # Each is a process with a CUDA context.


def masked(problem: Masked) -> Contender:
    def bind(q, k, v, _) -> Call:
        head_major = [x[None].transpose(1, 2).detach() for x in (q, k, v)]
        block_mask = _block_mask(problem, q.device)
        return functools.partial(_compiled(), *head_major, block_mask=block_mask, enable_gqa=True)

    def as_ours(out: torch.Tensor) -> torch.Tensor:
        return out[0].transpose(0, 1)

    return Contender("torch_flex", problem, bind, needs=(_build, problem), as_ours=as_ours)


@functools.cache
def _compiled() -> Callable:
    # Every mask and size is another graph of this one function, and Dynamo allows 8 by default.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    # A graph has one kernel, which compiles sooner than Inductor's pool of processes starts.
    options = {"compile_threads": 1}
    return torch.compile(flex_attention, fullgraph=True, dynamic=False, options=options)


@functools.cache
def _block_mask(problem: Masked, device: torch.device) -> BlockMask:
    tokens = problem.unmasked.keys
    return create_block_mask(problem.rule(device), None, None, tokens, tokens, device)


def _build(problems: set[Masked], capability: int) -> None:
    """Fills Inductor's cache on disk with all the kernels side by side, which needs the GPU."""
    if torch.cuda.is_available():
        with ProcessPoolExecutor(min(len(problems), _MOST_COMPILERS), PROCESSES) as pool:
            list(pool.map(_call_once, problems))


def _call_once(problem: Masked) -> None:
    masked(problem).bind(*problem.unmasked.inputs(Pool(DEVICE, 2 * problem.bytes)))()
