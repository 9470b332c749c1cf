"""Builds what the cells need, and measures them in worker processes.

A peer can ruin the CUDA context, crash its process or hang. So a worker says whom it is about to
run, and when it dies or falls silent, a new one measures that cell again without that contender.
"""

import contextlib
import datetime
import importlib.metadata
import math
import multiprocessing
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import flashinfer_lite
from flashinfer_lite.testing.timers import peak_bandwidth

from .measure import DEVICE, CudaBroke, Session
from .results import GPU_MEASURES, NOT_BUILT, SELF_TIMED, Cell, Result, write_csv
from .spec import Axes, Benchmark, Contender, library

PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
SILENT_SECONDS, SILENT_SECONDS_IN_A_BUILD = 60, 600
MOST_CRASHES = 2  # Of one contender in one benchmark, since each costs a new process.


@dataclass
class Settings:
    peers: Sequence[str]
    folder: Path
    min_samples: int = 3
    deadline: float = math.inf  # On the clock of time.monotonic.
    # Builders that did not run, each with a function that says whether an item is missing.
    not_run: dict[Callable, Callable[[Hashable], bool]] = field(default_factory=dict)


@dataclass
class Progress:
    """One benchmark's finished cells, and for each contender its crashes' reasons by cell."""

    benchmark: Benchmark
    cells: list[Cell] = field(default_factory=list)
    crashes: dict[str | None, dict[str, str]] = field(default_factory=dict)

    @property
    def pending(self) -> list[tuple[str, Axes]]:
        return list(self.benchmark.cells().items())[len(self.cells) :]

    def crash(self, contender: str, label: str) -> str | None:
        """Why this contender must stay out of this cell."""
        reasons = self.crashes.get(contender, {})
        too_many = "it crashed or hung in earlier cells" if len(reasons) >= MOST_CRASHES else None
        return reasons.get(label, too_many)


def build(
    benchmarks: Sequence[Benchmark], peers: Sequence[str], capability: int, not_run: Container = ()
) -> bool:
    """Builds all that these cells need, side by side, and says whether that succeeded."""
    needs = defaultdict(set)
    for benchmark in benchmarks:
        for axes in benchmark.cells().values():
            for contender in _contenders(benchmark, axes, peers):
                if (
                    contender.needs
                    and not contender.skip_reason
                    and contender.needs[0] not in not_run
                ):
                    needs[contender.needs[0]].update(contender.needs[1:])
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(builder, items, capability) for builder, items in needs.items()]
    # A missing peer is no failure: its cells list it as skipped.
    errors = [j.exception() for j in jobs if not isinstance(j.exception(), ImportError | None)]
    for error in errors:
        print(f"A build failed, and so will its cells: {str(error)[-1500:]}", file=sys.stderr)
    return not errors


def run(benchmarks: Sequence[Benchmark], settings: Settings) -> list[Progress]:
    """Build times mostly wait for compilers, so they share the machine with the GPU measures."""
    runs = [Progress(benchmark) for benchmark in benchmarks]

    def supervise(*measures: str) -> None:
        chosen = [run for run in runs if run.benchmark.measure in measures]
        while any(run.pending for run in chosen) and time.monotonic() < settings.deadline:
            if not _follow_worker(chosen, settings):
                return

    builds = threading.Thread(target=supervise, args=["build"], daemon=True)
    builds.start()
    supervise(*GPU_MEASURES)
    builds.join()
    supervise("host", "engine")
    return runs


def _contenders(benchmark: Benchmark, axes: Axes, peers: Sequence[str]) -> list[Contender]:
    return [c for c in benchmark.contenders(**axes) if library(c.name) in ("ours", *peers)]


def _follow_worker(runs: list[Progress], settings: Settings) -> bool:
    """Saves one worker's cells as they come. Says whether another worker would get further."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    worker = PROCESSES.Process(target=_work, args=(runs, settings, sender), daemon=True)
    worker.start()
    sender.close()
    setup, running, last_cell = None, None, time.monotonic()

    def save(run: Progress, results: list[Result]) -> None:
        nonlocal last_cell
        run.cells.append(cell := Cell(run.pending[0][0], setup, results))
        write_csv(settings.folder / f"{run.benchmark.name}.csv", run.cells)
        failed = "".join(f"; {r.contender} FAILED" for r in results if r.status == "failed")
        seconds, last_cell = time.monotonic() - last_cell, time.monotonic()
        print(f"{run.benchmark.name} {cell.label}: {seconds:.1f} s{failed}", file=sys.stderr)

    try:
        while run := next((run for run in runs if run.pending), None):
            is_slow = run.benchmark.measure in SELF_TIMED
            limit = SILENT_SECONDS_IN_A_BUILD if is_slow else SILENT_SECONDS
            left = settings.deadline - time.monotonic()
            if left <= 0 or not receiver.poll(min(limit, left)):
                if left <= limit:
                    return False
                raise TimeoutError(f"it hung for {limit} s")
            kind, value = receiver.recv()
            if kind == "setup":
                setup = value
            elif kind == "running":
                running = value
            elif kind == "results":
                running = None
                save(run, value)
            else:
                raise CudaBroke(value)
    except (EOFError, TimeoutError, CudaBroke) as error:
        if setup is None:
            return False
        label, reason = run.pending[0][0], str(error) or "it crashed its process"
        if running is None or run.crash(running, label):  # Leaving someone out would not help.
            save(run, [Result("ours", status="failed", reason=f"the cell was lost: {reason}")])
        else:
            run.crashes.setdefault(running, {})[label] = reason
    finally:
        worker.kill()
        worker.join()
    return True


def _work(runs: list[Progress], settings: Settings, sender: Connection) -> None:
    session = Session(settings.min_samples, lambda name: sender.send(("running", name)))
    sender.send(("setup", _setup()))
    for run in runs:
        for label, axes in run.pending:
            contenders, crashed = [], []
            for contender in _contenders(run.benchmark, axes, settings.peers):
                if not contender.skip_reason and (reason := run.crash(contender.name, label)):
                    crashed.append(Result(contender.name, status="failed", reason=reason))
                else:
                    contenders.append(_skipped_if_unbuilt(contender, settings))
            try:
                sender.send(
                    ("results", session.measure(run.benchmark.measure, contenders) + crashed)
                )
            except CudaBroke as error:
                return sender.send(("broke", str(error)))


def _skipped_if_unbuilt(contender: Contender, settings: Settings) -> Contender:
    builder, *items = contender.needs or [None]
    if contender.skip_reason or builder not in settings.not_run:
        return contender
    is_missing = any(map(settings.not_run[builder], items))
    return replace(contender, skip_reason=NOT_BUILT) if is_missing else contender


def _setup() -> dict[str, str]:
    setup = {
        "GPU": torch.cuda.get_device_properties(DEVICE).name,
        "peak GB/s": f"{peak_bandwidth(DEVICE) / 1e9:.0f}",
        "flashinfer_lite": flashinfer_lite.__version__,
        "torch": str(torch.__version__),
        "cuDNN": str(torch.backends.cudnn.version()),
    }
    for package in ("flashinfer-python", "vllm", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setup[package] = importlib.metadata.version(package)
    return setup | {"date": datetime.date.today().isoformat()}
