"""Time to first token and time per token of a Llama-3-8B-shaped model, on three back ends."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import flashinfer_lite
from flashinfer_lite.testing.timers import capture

from . import batches, flashinfer_peer, llama, norms
from .harness import cli
from .harness.measure import relative_error
from .harness.spec import Benchmark, Call, Contender, NoData
from .llama import Engine, Shape, Workload

SHAPE = Shape()
WORKLOADS = {
    "1x1k": Workload(1, 1024),
    "1x16k": Workload(1, 16384),
    "32x1k": Workload(32, 1024),
    # At full depth its cache alone is 64 GiB, beside 15 GiB of weights.
    "32x16k_2_layers": Workload(32, 16384, replace(SHAPE, layers=2)),
}
TOKENS_PER_SAMPLE = 4


class Engines:
    """One workload's engine for each back end, made on first use."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._made: dict[str, Engine] = {}
        self._first_logits: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Engine:
        if name not in self._made:
            torch.cuda.empty_cache()
            if name == "torch":
                backend = llama.PlainTorch(self._workload)
            else:
                library = flashinfer_lite if name == "ours" else flashinfer_peer.load()
                backend = llama.Library(library, self._workload, self._device)
            # A model of fewer layers uses the first ones.
            weights = llama.weights(
                replace(self._workload.shape, layers=SHAPE.layers), self._device
            )
            self._made[name] = Engine(backend, self._workload, weights)
        return self._made[name]

    def first_token(self, name: str, prefill: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        self._first_logits[name] = self[name].first_token(prefill or self[name].prefill)
        return self._first_logits[name]

    def fill_cache(self, name: str) -> Tensor:
        """Runs the prompts unless they have run, and returns their logits."""
        return self._first_logits[name] if name in self._first_logits else self.first_token(name)


_engines = functools.lru_cache(maxsize=1)(Engines)


@dataclass(frozen=True)
class Generation(NoData):
    """Its one input is the `Engines`, and plain PyTorch's logits are the right ones."""

    workload: Workload
    first_token: bool

    def inputs(self, pool) -> tuple:
        return (_engines(self.workload, pool.device),)

    def error(self, inputs: tuple, call: Call) -> float:
        (engines,) = inputs
        expected = engines.fill_cache("torch")
        if not self.first_token:
            expected = engines["torch"].decode(engines["torch"].next_tokens)
        return relative_error(call(), expected.float())


def graphed(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`step`, which has run before, as a copy of its input and a replay."""
    rows, results = example.clone(), []
    graph = capture([lambda: results.append(step(rows))], 0)

    def replay(new_rows: Tensor) -> Tensor:
        rows.copy_(new_rows)
        graph.replay()
        return results[0]

    return replay


def _needs(problem: Generation, name: str) -> tuple | None:
    """Everything that the library builds for the two attention calls and the norms."""
    prefill, decode = problem.workload.prefill, problem.workload.decode
    norm = norms.Norm("rmsnorm", 1, problem.workload.shape.width)
    if name == "ours":
        parts = [batches.our_call(decode), norms.our_call(norm)]
    else:
        paths = [batches.flashinfer_paths(prefill)[0], batches.flashinfer_paths(decode)[1]]
        parts = [*paths, norms.flashinfer(norm)]
    return None if name == "torch" else (parts[0].needs[0], *(part.needs[1] for part in parts))


def contenders(workload: str, time_to: str, mode: str) -> list[Contender]:
    problem = Generation(WORKLOADS[workload], time_to == "first_token")

    def bind(name: str, engines: Engines) -> Call:
        engine = engines[name]
        if mode == "graph" or not problem.first_token:
            engines.fill_cache(name)
        if problem.first_token:
            step, example = engine.prefill, engine.prompt_chunks[0]
        else:
            step, example = engine.decode, engine.next_tokens
            step(example)
        step = graphed(step, example) if mode == "graph" else step
        if problem.first_token:
            return functools.partial(engines.first_token, name, step)
        return functools.partial(engine.tokens, step, TOKENS_PER_SAMPLE)

    calls = 1 if problem.first_token else TOKENS_PER_SAMPLE
    return [
        Contender(
            name, problem, functools.partial(bind, name), None, _needs(problem, name), calls=calls
        )
        for name in ("ours", "flashinfer", "torch")
    ]


def copies_and_waits(call: Call) -> list[str]:
    """The CUDA calls in a profile of `call` that copy memory or wait for the GPU."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        with torch.profiler.record_function("step"):  # The profiler itself waits, after this.
            call()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CPU]
    (span,) = (event.time_range for event in events if event.name == "step")
    names = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    if not any("LaunchKernel" in name for name in names):
        raise RuntimeError("the profile has no launches, so it would show no copies either")
    return [name for name in names if "Memcpy" in name or "Synchronize" in name]


def profile_our_steps(workload: Workload) -> list[str]:
    engine = _engines(workload, cli.DEVICE)["ours"]

    def steps() -> None:
        engine.prefill(engine.prompt_chunks[0])
        engine.decode(engine.next_tokens)

    steps()
    return copies_and_waits(steps)


BENCHMARKS = [
    Benchmark(
        "model",
        {
            "workload": list(WORKLOADS),
            "time_to": ["first_token", "next_token"],
            "mode": ["eager", "graph"],
        },
        contenders,
        clock="wall",
        group=lambda time_to, mode, **_: f"{time_to}, {mode}",
    )
]


def main() -> int:
    status = cli.main(BENCHMARKS)
    if status == cli.CUDA_BROKE or not _engines.cache_info().currsize:
        return status
    # Last, because every launch costs more once the profiler has attached.
    found = profile_our_steps(Workload(4, 1024, replace(SHAPE, layers=2)))
    print(f"Copies and waits in our prefill and decode steps: {found or 'none'}", file=sys.stderr)
    return cli.OURS_FAILED if found else status


if __name__ == "__main__":
    sys.exit(main())
