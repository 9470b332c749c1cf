"""Each operator called eagerly, replayed from a CUDA graph, and through torch.compile."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from flashinfer_lite.testing.timers import capture

from . import ours
from .harness.spec import Benchmark, Call, Contender
from .problems.attention import Attention
from .problems.batch import Batch, Requests, decoding
from .problems.layer import Gated, Projected
from .problems.mla import Absorbed
from .problems.norm import Norm
from .problems.sampling import Sampled


class _SeparateNorm(Norm):
    """A compiled call writes to views of the pool through a copy, which is not to be timed."""

    def inputs(self, pool) -> tuple:
        return tuple(tensor.clone() for tensor in super().inputs(pool))


# Small inputs, on which the interface's own cost shows.
OPERATORS = {
    "decode": ours.single(Attention(1024)),
    "prefill": ours.single(Attention(128, 128, causal=True)),
    "rmsnorm": ours.norm(Norm("rmsnorm", 32, 4096)),
    "fused_add_rmsnorm": ours.norm(_SeparateNorm("fused_add_rmsnorm", 32, 4096)),
    "batch_decode": ours.batch(Batch(decoding(*(256,) * 8))),
    "batch_prefill": ours.batch(Batch(Requests((256,) * 4, (100,) * 4))),
    "mla": ours.absorbed(Absorbed.of(decoding(*(256,) * 8, page_size=64), 16)),
    "append": ours.layer(Projected("paged", 32)),
    "silu_and_mul": ours.layer(Gated("silu", 32)),
    "sampling": ours.sampling(Sampled("top_k_top_p_logits", 8, 32000, is_seeded=False)),
}


def replayed(call: Call) -> Call:
    """A call that has run before, as the replay of a graph."""
    results = []
    graph = capture([lambda: results.append(call())], 0)

    def replay() -> object:
        graph.replay()
        return results[0]

    return replay


@functools.cache
def _compile(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def through(operator: str, interface: str) -> list[Contender]:
    def bind(*inputs) -> Call:
        call = OPERATORS[operator].bind(*inputs)
        if interface == "graph":
            call()
            return replayed(call)
        if interface == "compile":  # The tensors stay arguments, so one compilation serves all.
            return functools.partial(_compile(call.func), *call.args, **call.keywords)
        return call

    return [replace(OPERATORS[operator], bind=bind)]


BENCHMARKS = [
    Benchmark(
        f"interfaces_{measure}",
        title,
        {"operator": list(OPERATORS), "interface": interfaces},
        through,
        measure,
        optional=True,
    )
    for measure, title, interfaces in [
        ("graph", "GPU time under torch.compile", ["eager", "compile"]),
        ("host", "Host time of each interface", ["eager", "graph", "compile"]),
    ]
]
