"""Measures one cell: checks every contender's result, then lets them take turns."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from flashinfer_lite.testing.timers import EventTimer, HostTimer, L2Flush, capture

from .pool import Pool
from .results import Result, Timing
from .spec import Call, Contender, family

# Rounding to e4m3 alone gives 2.7%. A wrong mask, layout or position gives tens of percent.
LARGEST_ERROR = 0.05
MOST_CALLS_PER_GRAPH = 32
GRAPH_MS = 2  # Long enough that launching the graph is about 0.2% of a replay.
SAMPLING_MS = 10  # For each contender and measure, within the bounds below.
MOST_REPLAYS, MOST_ISOLATED_CALLS = 9, 15
HOST_BURST, HOST_SAMPLES = 200, 41
# A model's steps vary by a few percent with the GPU's power, which is more than back ends differ.
WALL_SAMPLING_MS, MOST_WALL_SAMPLES = 900, 33
POOL_BYTES = 5 << 30


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if result.shape != expected.shape:
        raise ValueError(f"the result is {list(result.shape)}, not {list(expected.shape)}")
    return ((result.float() - expected).norm() / expected.norm()).item()


class Session:
    """The state that cells share. `broken` means that CUDA no longer works in this process."""

    def __init__(self, device: torch.device, isolated: bool, min_samples: int) -> None:
        self._isolated, self._min_samples = isolated, min_samples
        self._memory = torch.cuda.get_device_properties(device).total_memory
        self._pool = Pool(device, min(POOL_BYTES, self._memory // 14))
        self._flush = L2Flush(device)
        self._renew_graph_memory()
        self.broken = False
        self.setup_seconds: Counter[str] = Counter()

    def measure(self, clock: str, entries: list[tuple[Contender, Result]]) -> None:
        """Fills in each result's times, or its reason for a skip."""
        if torch.cuda.memory_reserved() > 0.7 * self._memory:
            self._renew_graph_memory()
        sets, ready, check_ms = {}, [], []
        for contender, result in entries:
            with self._guard(result):
                problem = contender.problem
                if problem not in sets:
                    count = MOST_CALLS_PER_GRAPH if clock == "gpu" else 1
                    sets[problem] = self._pool.input_sets(problem, count)
                call = contender.bind(*sets[problem][0])
                if clock != "self":
                    start = time.perf_counter()
                    self._check(contender, result, sets[problem][0], call)
                    check_ms.append(1e3 * (time.perf_counter() - start))
                ready.append((contender, result, call))
            if self.broken:
                return
        if clock == "gpu" and ready:
            self._time_gpu(ready, sets)
        elif clock == "host":
            timers = [(r, HostTimer(call, HOST_BURST // c.calls, c.calls)) for c, r, call in ready]
            self._take_turns("host", timers, max(HOST_SAMPLES, self._min_samples))
        elif clock == "wall" and ready:
            timers = [(r, HostTimer(call, 1, c.calls)) for c, r, call in ready]
            rounds = self._samples(min(check_ms), MOST_WALL_SAMPLES, WALL_SAMPLING_MS)
            self._take_turns("host", timers, rounds)
        else:
            for _, result, call in ready:
                with self._guard(result):
                    result.times["host"] = Timing.of(call())

    def _check(self, contender: Contender, result: Result, inputs: tuple, call: Call) -> None:
        error = contender.problem.error(inputs, lambda: contender.as_ours(call()))
        torch.cuda.synchronize()
        if error is not None and not error < LARGEST_ERROR:
            raise ValueError(f"wrong result, with a relative error of {error:.2g}")
        result.error = error

    def _time_gpu(self, ready: list[tuple[Contender, Result, Call]], sets: dict) -> None:
        isolated = [(result, EventTimer(call, self._flush)) for _, result, call in ready]
        probes = {}
        for result, timer in isolated:
            with self._guard(result):
                timer.sample()
                probes[result.contender] = timer.collect()[0]
        timed = [ms for name, ms in probes.items() if family(name) != "floor"] or probes.values()
        if self.broken or not timed:
            return
        # Every contender gets the same number of calls, so each pays the same share of a launch.
        fastest = min(timed)
        calls = max(1, min(int(GRAPH_MS / fastest), *map(len, sets.values())))
        graphs, captured = [], []  # A bound call may own memory that its graph reads.
        for contender, result, _ in ready:
            if result.skip_reason is None and not self.broken:
                with self._guard(result):
                    bound = [contender.bind(*inputs) for inputs in sets[contender.problem][:calls]]
                    captured.append(bound)
                    graph = capture(bound, calls, self._graph_memory.pool())
                    graphs.append((result, EventTimer(graph.replay, self._flush, calls)))
                    graph.replay()  # The first replay also uploads the graph.
        self._take_turns("graph", graphs, self._samples(calls * fastest, MOST_REPLAYS))
        if self._isolated:
            self._take_turns("isolated", isolated, self._samples(fastest, MOST_ISOLATED_CALLS))

    def _samples(self, milliseconds_each: float, most: int, budget: float = SAMPLING_MS) -> int:
        return max(self._min_samples, min(most, int(budget / milliseconds_each)))

    def _take_turns(self, measure: str, timers: Sequence[tuple], rounds: int) -> None:
        """The order rotates, so that nobody always inherits the same predecessor's clocks."""
        timers = [(result, timer) for result, timer in timers if result.skip_reason is None]
        if self.broken or not timers:
            return
        with self._guard(*(result for result, _ in timers)):
            for first in range(rounds):
                for index in range(first, first + len(timers)):
                    timers[index % len(timers)][1].sample()
            for result, timer in timers:
                result.times[measure] = Timing.of([ms / 1e3 for ms in timer.collect()], timer.calls)

    @contextlib.contextmanager
    def _guard(self, *results: Result) -> Iterator[None]:
        """Turns a failure into a visible skip, and finds out whether CUDA survived it."""
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            line = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            reason = re.sub(r"(?<!\S)/\S+/", "", line)[:200]  # Published, so without folders.
            try:
                self._renew_graph_memory()
                torch.rand(1, device=self._pool.device).item()
            except Exception:
                self.broken = True
            for result in results:
                result.skip_reason, result.times = reason, {}
                result.failed = result.contender == "ours" or not isinstance(error, ImportError)
                result.broke_cuda = self.broken and len(results) == 1
        name = results[0].contender if len(results) == 1 else "sampling"
        self.setup_seconds[name] += time.perf_counter() - start

    def _renew_graph_memory(self) -> None:
        """Graphs share this one's memory pool, which saves each a cudaMalloc."""
        self._flush()
        self._graph_memory = capture([self._flush], 0)
        if torch.cuda.memory_reserved() > 0.7 * self._memory:
            torch.cuda.empty_cache()
