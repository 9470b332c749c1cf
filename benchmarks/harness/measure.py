"""Measures one cell: checks every contender's result, then lets them take turns."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F

from flashinfer_lite.testing.timers import EventTimer, HostTimer, L2Flush, capture

from .pool import Pool
from .results import GPU_MEASURES, SELF_TIMED, Result, Timing
from .spec import Call, Contender, library

DEVICE = torch.device("cuda", 0)
POOL_BYTES = 5 << 30
# Rounding to e4m3 alone gives 2.7%. A wrong mask, layout or position gives tens of percent.
LARGEST_ERROR = 0.05
MOST_CALLS_PER_GRAPH = 32
GRAPH_MS = 2  # Long enough that launching the graph is about 0.2% of a replay.
SAMPLING_MS, MOST_SAMPLES = 10, 15  # For each contender and measure.
HOST_BURST, HOST_SAMPLES = 200, 41
# A decode step's projection. The products take turns on weights that together exceed the L2.
PRODUCT_ROWS, PRODUCT_WIDTH, PRODUCT_WEIGHTS = 16, 4096, 8

Ready = list[tuple[Contender, Result, Call]]
Timers = Sequence[tuple[Result, EventTimer | HostTimer]]


class CudaBroke(Exception):
    """CUDA no longer works in this process."""


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if result.shape != expected.shape:
        raise ValueError(f"the result is {list(result.shape)}; expected {list(expected.shape)}")
    return ((result.float() - expected).norm() / expected.norm()).item()


class Session:
    """What cells share. `announce` hears who is about to run, or None if several are."""

    def __init__(self, min_samples: int, announce: Callable[[str | None], None]) -> None:
        self._min_samples, self._announce = min_samples, announce
        self._memory = torch.cuda.get_device_properties(DEVICE).total_memory
        self._pool = Pool(DEVICE, min(POOL_BYTES, self._memory // 14))
        self._flush = L2Flush(DEVICE)
        self._renew_graph_memory()

    def measure(self, measure: str, contenders: Sequence[Contender]) -> list[Result]:
        """A GPU measure brings the simpler ones with it: "between" also gives "graph"."""
        if torch.cuda.memory_reserved() > 0.7 * self._memory:
            self._renew_graph_memory()
        results, sets, ready = [], {}, []
        for contender in contenders:
            problem = contender.problem
            results.append(result := Result(contender.name, problem.flops, problem.bytes))
            if contender.skip_reason:
                result.status, result.reason = "skipped", contender.skip_reason
                continue
            with self._guard(result):
                if problem not in sets:
                    count = MOST_CALLS_PER_GRAPH if measure in GPU_MEASURES else 1
                    sets[problem] = self._pool.input_sets(problem, count)
                call = contender.bind(*sets[problem][0])
                if measure in SELF_TIMED:
                    result.times[measure] = Timing.of([1e3 * seconds for seconds in call()])
                else:
                    _check(contender, sets[problem][0], call)
                    ready.append((contender, result, call))
        if measure == "host":
            timers = [(r, HostTimer(call, HOST_BURST // c.calls, c.calls)) for c, r, call in ready]
            self._take_turns(measure, timers, max(HOST_SAMPLES, self._min_samples))
        elif ready:
            results += self._time_gpu(ready, sets, between=measure == "between")
        return results

    def _time_gpu(self, ready: Ready, sets: dict, between: bool) -> list[Result]:
        """Fills in the times. Returns the result of the products alone, if they ran."""
        isolated, probes = (
            [(result, EventTimer(call, self._flush)) for _, result, call in ready],
            {},
        )
        for result, timer in isolated:
            with self._guard(result):
                timer.sample()
                probes[result.contender] = timer.collect()[0]
        working = [ms for name, ms in probes.items() if library(name) != "floor"]
        fastest = min(working or probes.values(), default=GRAPH_MS)
        # Every contender gets the same number of calls, so each pays the same share of a launch.
        count = max(1, min(int(GRAPH_MS / fastest), *map(len, sets.values())))
        alone, products, graphs, spaced = Result("products"), [], [], []
        if between:
            with self._guard(alone):
                chain = [self._products[index % PRODUCT_WEIGHTS] for index in range(count + 1)]
                spaced.append((alone, self._graph_timer(chain, count)))
                products = chain
        bound = {}  # Kept to the end, since a bound call may own memory that its graphs read.
        for contender, result, _ in (entry for entry in ready if entry[1].status == "ok"):
            with self._guard(result):
                calls = [contender.bind(*inputs) for inputs in sets[contender.problem][:count]]
                bound[contender.name] = calls
                graphs.append((result, self._graph_timer(calls, count)))
                if products:
                    pairs = zip(calls, products[1:], strict=True)
                    chain = [products[0], *(call for pair in pairs for call in pair)]
                    spaced.append((result, self._graph_timer(chain, count)))
        rounds = self._rounds(count * fastest)
        self._take_turns("between", spaced, rounds, baseline=alone)
        self._take_turns("graph", graphs, rounds)
        self._take_turns("isolated", isolated, self._rounds(fastest))
        return [alone] if between else []

    @functools.cached_property
    def _products(self) -> list[Call]:
        options = {"dtype": torch.bfloat16, "device": DEVICE}
        x = torch.randn(PRODUCT_ROWS, PRODUCT_WIDTH, **options)
        weights = torch.randn(PRODUCT_WEIGHTS, PRODUCT_WIDTH, PRODUCT_WIDTH, **options)
        F.linear(x, weights[0])  # cuBLAS cannot start up during a capture.
        return [functools.partial(F.linear, x, weight) for weight in weights]

    def _graph_timer(self, calls: list[Call], count: int) -> EventTimer:
        graph = capture(calls, len(calls), self._graph_memory.pool())
        graph.replay()  # The first replay also uploads the graph.
        torch.cuda.synchronize()
        return EventTimer(graph.replay, self._flush, count)

    def _rounds(self, milliseconds_each: float) -> int:
        return max(self._min_samples, min(MOST_SAMPLES, int(SAMPLING_MS / milliseconds_each)))

    def _take_turns(
        self, measure: str, timers: Timers, rounds: int, baseline: Result | None = None
    ) -> None:
        """The order rotates, so that nobody always inherits the same predecessor's clocks.

        The baseline's time in each round is taken off everyone else's.
        """
        timers = [(result, timer) for result, timer in timers if result.status == "ok"]
        with self._guard(*(result for result, _ in timers)):
            for first in range(rounds):
                for index in range(first, first + len(timers)):
                    timers[index % len(timers)][1].sample()
            samples = {result.contender: timer.collect() for result, timer in timers}
            for result, _ in timers:
                own = samples[result.contender]
                if baseline and result is not baseline:
                    own = [a - b for a, b in zip(own, samples[baseline.contender], strict=True)]
                result.times[measure] = Timing.of(own)

    @contextlib.contextmanager
    def _guard(self, *results: Result) -> Iterator[None]:
        """Records an exception in these results, or raises CudaBroke if CUDA did not survive it."""
        self._announce(results[0].contender if len(results) == 1 else None)
        try:
            yield
        except Exception as error:
            line = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            reason = re.sub(r"(?<!\S)/\S+/", "", line)[:200]  # Published, so without folders.
            for result in results:
                missing = isinstance(error, ImportError) and result.contender != "ours"
                result.status = "skipped" if missing else "failed"
                result.reason, result.times = reason, {}
            if any(result.status == "failed" for result in results):
                traceback.print_exc(limit=-4)
            try:
                self._renew_graph_memory()
                torch.rand(1, device=DEVICE).item()
            except Exception:
                raise CudaBroke(reason) from error

    def _renew_graph_memory(self) -> None:
        """Graphs share this one's memory pool, which saves each a cudaMalloc."""
        self._flush()
        self._graph_memory = capture([self._flush], 0)
        if torch.cuda.memory_reserved() > 0.7 * self._memory:
            torch.cuda.empty_cache()


def _check(contender: Contender, inputs: tuple, call: Call) -> None:
    """Raises unless the result is right."""
    error = contender.problem.error(inputs, lambda: contender.as_ours(call()))
    torch.cuda.synchronize()
    if error is not None and not error < LARGEST_ERROR:
        raise ValueError(f"the relative error is {error:.2g}; expected under {LARGEST_ERROR}")
