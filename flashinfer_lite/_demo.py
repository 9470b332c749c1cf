"""The main job: three operators at a real model's shapes, with each one's error and time."""

import functools
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import reference, rmsnorm, single_decode_with_kv_cache, single_prefill_with_kv_cache

MODEL, QUERY_HEADS, KV_HEADS, HEAD_DIM, HIDDEN = "Llama-3-8B", 32, 8, 128, 4096
DTYPE = torch.bfloat16


@dataclass(frozen=True)
class _Case:
    name: str
    size: str
    operator: Callable[..., Any]
    exact: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def run(tokens: int | None, context: int) -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running the CUDA kernels on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU found: running the PyTorch reference on CPU tensors, not the CUDA kernels.")
    print(
        f"{MODEL}: {QUERY_HEADS} query heads, {KV_HEADS} KV heads, head dim {HEAD_DIM}, "
        f"hidden size {HIDDEN}, {DTYPE}",
        flush=True,
    )
    cases = _cases(tokens or (4096 if on_gpu else 512), context, "cuda" if on_gpu else "cpu")
    # All measured first, so that the lines about building do not land inside the table.
    rows = [_measure(case) for case in cases]
    print()
    for row in [("operator", "size", "max error", "rounding", "time (us)"), *rows]:
        print("{:<10}{:<24}{:>11}{:>11}{:>13}".format(*row))
    print("\nmax error: against the reference in float64")
    print(f"rounding:  the max error of merely rounding that result to {DTYPE}")
    print("time:      median", "on the GPU, in a CUDA graph, cold L2" if on_gpu else "on the CPU")


def _cases(tokens: int, context: int, device: str) -> list[_Case]:
    generator = torch.Generator(device).manual_seed(0)

    def random(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple(
            torch.randn(shape, generator=generator, dtype=DTYPE, device=device) for shape in shapes
        )

    def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attention(q, k, v, causal=True, dtype=torch.float64)[0]

    cached, prompt = (context, KV_HEADS, HEAD_DIM), (tokens, KV_HEADS, HEAD_DIM)
    return [
        _Case(
            "decode",
            f"{context} keys",
            single_decode_with_kv_cache,
            exact_attention,
            random((QUERY_HEADS, HEAD_DIM), cached, cached),
        ),
        _Case(
            "prefill",
            f"{tokens} tokens, causal",
            functools.partial(single_prefill_with_kv_cache, causal=True),
            exact_attention,
            random((tokens, QUERY_HEADS, HEAD_DIM), prompt, prompt),
        ),
        _Case(
            "rmsnorm",
            f"{tokens} x {HIDDEN}",
            rmsnorm,
            functools.partial(reference.norm, dtype=torch.float64),
            random((tokens, HIDDEN), (HIDDEN,)),
        ),
    ]


def _measure(case: _Case) -> tuple[str, ...]:
    result, exact = case.operator(*case.inputs), case.exact(*case.inputs)
    error, rounding = (float((x - exact).abs().max()) for x in (result, exact.to(DTYPE)))
    return case.name, case.size, f"{error:.2e}", f"{rounding:.2e}", f"{_microseconds(case):,.1f}"


def _microseconds(case: _Case) -> float:
    if not case.inputs[0].is_cuda:
        seconds = timeit.repeat(lambda: case.operator(*case.inputs), number=1, repeat=3)
        return 1e6 * statistics.median(seconds)
    from .testing import bench_gpu_time

    milliseconds = bench_gpu_time(case.operator, input_args=case.inputs, use_cuda_graph=True)
    return 1e3 * statistics.median(milliseconds)
