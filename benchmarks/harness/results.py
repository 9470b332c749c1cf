"""Results, and their files: JSON in nvbench's format, and CSV. Nothing here needs torch."""

import csv
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .spec import Axes, family

# Our measure -> the stem of nvbench's summary tags, and the clock's name in them.
_NVBENCH_TAGS = {
    "isolated": ("nv/cold", "gpu"),
    "graph": ("nv/batch", "gpu"),
    "host": ("nv/cpu_only", "cpu"),
}


@dataclass
class Timing:
    """Seconds a call. `noise` is the relative standard deviation."""

    samples: int
    calls_per_sample: int
    median: float
    mean: float
    noise: float | None

    @classmethod
    def of(cls, seconds: Sequence[float], calls_per_sample: int = 1) -> "Timing":
        mean = statistics.fmean(seconds)
        noise = statistics.stdev(seconds) / mean if len(seconds) > 1 else None
        return cls(len(seconds), calls_per_sample, statistics.median(seconds), mean, noise)


@dataclass
class Result:
    contender: str
    flops: int = 0
    bytes: int = 0
    times: dict[str, Timing] = field(default_factory=dict)  # "graph", "isolated" or "host"
    error: float | None = None
    skip_reason: str | None = None
    failed: bool = False  # It was tried and raised or gave a wrong result.
    broke_cuda: bool = False


@dataclass
class Cell:
    axes: Axes
    group: str
    results: list[Result]

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.axes.items())

    def best(self, role: str, measure: str) -> Result | None:
        """The fastest of a role ("ours", "peer", "floor", "regular") or the contender so named."""
        rivals = [r for r in self.results if role in (r.contender, role_of(r.contender))]
        timed = [result for result in rivals if measure in result.times]
        return min(timed, key=lambda result: result.times[measure].median, default=None)

    def time(self, role: str, measure: str) -> float | None:
        result = self.best(role, measure)
        return result and result.times[measure].median


@dataclass
class Run:
    """One benchmark's cells, and where they were measured."""

    name: str
    clock: str
    along: str | None
    device: dict
    context: dict[str, str]
    cells: list[Cell] = field(default_factory=list)

    @property
    def measure(self) -> str:
        """The measure that claims rest on."""
        return "graph" if self.clock == "gpu" else "host"

    def columns(self, cell: Cell, result: Result) -> dict[str, float | None]:
        """What is reported of one result, in base units."""
        main, isolated = result.times.get(self.measure), result.times.get("isolated")
        peer = cell.time("peer", self.measure)
        on_gpu = main and self.clock == "gpu"
        bandwidth = result.bytes / main.median if on_gpu else None
        return {
            "samples": main and main.samples,
            "time": main and main.median,
            "noise": main and main.noise,
            "bandwidth": bandwidth,
            "share_of_peak": bandwidth and bandwidth / self.device["global_memory_bus_bandwidth"],
            "flop_rate": result.flops / main.median if on_gpu and result.flops else None,
            "speedup": main and peer and peer / main.median,
            "isolated_samples": isolated and isolated.samples,
            "isolated_time": isolated and isolated.median,
            "isolated_noise": isolated and isolated.noise,
        }


def role_of(contender: str) -> str:
    return family(contender) if family(contender) in ("ours", "floor", "regular") else "peer"


def write_json(path: Path, runs: Sequence[Run]) -> None:
    """Replaces the file in one step, so that a killed run leaves the previous version."""
    version = {"major": 1, "minor": 0, "patch": 0, "string": "1.0.0"}
    root = {
        "meta": {"version": {"json": version}},
        "devices": [run.device for run in runs[:1]],
        "benchmarks": [_nvbench_benchmark(index, run) for index, run in enumerate(runs)],
    }
    unfinished = path.with_name(path.name + ".unfinished")
    unfinished.write_text(json.dumps(root), encoding="utf-8")
    unfinished.replace(path)


def read_json(paths: Iterable[Path]) -> list[Run]:
    """Reads files and folders of them. A benchmark that comes again replaces the earlier one."""
    runs = {}
    for path in paths:
        for file in sorted(path.glob("bench_*.json")) if path.is_dir() else [path]:
            for benchmark in json.loads(file.read_text(encoding="utf-8"))["benchmarks"]:
                if "flashinfer_lite" not in benchmark:
                    raise ValueError(f"{file} was not written by these benchmarks")
                run = runs[benchmark["name"]] = Run(**benchmark["flashinfer_lite"])
                run.cells = [_read_cell(**cell) for cell in run.cells]
    return list(runs.values())


def write_csv(path: Path, runs: Sequence[Run]) -> None:
    rows = [
        {"benchmark": run.name, **cell.axes, "contender": result.contender}
        | run.columns(cell, result)
        | {"error": result.error, "skip_reason": result.skip_reason}
        for run in runs
        for cell in run.cells
        for result in cell.results
    ]
    axes = [name for run in runs for cell in run.cells[:1] for name in cell.axes]
    with path.open("w", newline="", encoding="utf-8") as file:
        header = dict.fromkeys(["benchmark", *axes, *(name for row in rows[:1] for name in row)])
        writer = csv.DictWriter(file, list(header))
        writer.writeheader()
        writer.writerows(rows)


def _read_cell(axes: Axes, group: str, results: list[dict]) -> Cell:
    cell = Cell(axes, group, [Result(**result) for result in results])
    for result in cell.results:
        result.times = {measure: Timing(**timing) for measure, timing in result.times.items()}
    return cell


def _nvbench_benchmark(index: int, run: Run) -> dict:
    """To nvbench the contender is one more axis."""
    states = [_nvbench_state(run, cell, result) for cell in run.cells for result in cell.results]
    axes: dict[str, dict] = {}
    for axis in (axis for state in states for axis in state["axis_values"]):
        axes.setdefault(axis["name"], {})[axis["value"]] = axis["type"]
    return {
        "name": run.name,
        "index": index,
        "devices": [run.device["id"]],
        "axes": [
            {
                "name": name,
                "type": next(iter(values.values())),
                "flags": "",
                "values": [{"input_string": v, "description": "", "value": v} for v in values],
            }
            for name, values in axes.items()
        ],
        "states": states,
        "flashinfer_lite": asdict(run),
    }


def _nvbench_state(run: Run, cell: Cell, result: Result) -> dict:
    values = {}
    for measure, timing in result.times.items():
        stem, clock = _NVBENCH_TAGS[measure]
        values[f"{stem}/sample_size"] = timing.samples
        values[f"{stem}/time/{clock}/mean"] = timing.mean
        values[f"{stem}/time/{clock}/median"] = timing.median
        if timing.noise is not None:
            values[f"{stem}/time/{clock}/stdev/relative"] = timing.noise
    axes = cell.axes | {"contender": result.contender}
    return {
        "name": f"Device={run.device['id']} {cell.label} contender={result.contender}",
        "device": run.device["id"],
        "type_config_index": 0,
        "axis_values": [_typed(name, value) for name, value in axes.items()],
        "summaries": [{"tag": tag, "data": [_typed("value", v)]} for tag, v in values.items()],
        "is_skipped": result.skip_reason is not None,
        "skip_reason": result.skip_reason,
    }


def _typed(name: str, value: int | float | str) -> dict:
    kind = {int: "int64", float: "float64", str: "string"}[type(value)]
    return {"name": name, "type": kind, "value": str(value)}
