"""Each operator called eagerly, replayed from a CUDA graph, and through torch.compile."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from flashinfer_lite.testing.timers import capture

from . import attention, batches, mla, norms
from .attention import Attention
from .batches import Batch, Requests, decoding
from .harness.cli import main
from .harness.spec import Benchmark, Call, Contender


class _SeparateNorm(norms.Norm):
    """A compiled call writes to views of the pool through a copy, which is not to be timed."""

    def inputs(self, pool) -> tuple:
        return tuple(tensor.clone() for tensor in super().inputs(pool))


# Small inputs, on which the interface's own cost shows.
OPERATORS = {
    "decode": attention.our_call(Attention(1024)),
    "prefill": attention.our_call(Attention(128, 128, causal=True)),
    "rmsnorm": norms.our_call(norms.Norm("rmsnorm", 32, 4096)),
    "fused_add_rmsnorm": norms.our_call(_SeparateNorm("fused_add_rmsnorm", 32, 4096)),
    "batch_decode": batches.our_call(Batch(decoding(*(256,) * 8))),
    "batch_prefill": batches.our_call(Batch(Requests((256,) * 4, (100,) * 4))),
    "mla": mla.our_call(mla.Absorbed.of(decoding(*(256,) * 8, page_size=64), 16)),
}


def replayed(call: Call) -> Call:
    call()
    results = []
    graph = capture([lambda: results.append(call())], 0)

    def replay() -> object:
        graph.replay()
        return results[0]

    return replay


@functools.cache
def _compile(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled(call: functools.partial) -> Call:
    """The tensors stay arguments, so that one compilation serves every set of inputs."""
    return functools.partial(_compile(call.func), *call.args, **call.keywords)


INTERFACES = {"eager": lambda call: call, "graph": replayed, "compile": compiled}


def through(operator: str, interface: str) -> list[Contender]:
    ours = OPERATORS[operator]
    return [replace(ours, bind=lambda *inputs: INTERFACES[interface](ours.bind(*inputs)))]


def compiled_against_eager(operator: str) -> list[Contender]:
    return [*through(operator, "compile"), replace(OPERATORS[operator], name="regular")]


BENCHMARKS = [
    Benchmark("interfaces_gpu", {"operator": list(OPERATORS)}, compiled_against_eager),
    Benchmark(
        "interfaces_host",
        {"operator": list(OPERATORS), "interface": list(INTERFACES)},
        through,
        clock="host",
    ),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
