"""Results, and the CSV file that holds one benchmark's."""

import csv
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .spec import PEERS, library

MEASURES = {
    "between": "between products",
    "graph": "in a graph",
    "isolated": "isolated",
    "host": "host time",
    "build": "build time",
    "engine": "in an engine",
}
# These calls start processes that time themselves, and return their samples in seconds.
SELF_TIMED = ("build", "engine")
GPU_MEASURES = ("between", "graph", "isolated")
NOT_BUILT = "its module is not built"  # A reason for a skip that the summary shows.


@dataclass
class Timing:
    """The median microseconds a call. `noise` is the samples' relative standard deviation."""

    us: float
    noise: float
    samples: int

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Timing":
        median = statistics.median(milliseconds)
        noise = statistics.pstdev(milliseconds) / abs(median) if median else 0
        return cls(round(1e3 * median, 3), round(noise, 3), len(milliseconds))


@dataclass
class Result:
    contender: str
    flops: int = 0
    bytes: int = 0
    status: str = "ok"  # Or "skipped", or "failed" if it raised, crashed, hung or was wrong.
    reason: str = ""
    times: dict[str, Timing] = field(default_factory=dict)


@dataclass
class Cell:
    label: str
    setup: dict[str, str]  # The GPU, the versions and the date.
    results: list[Result]

    def best(self, who: str, measure: str) -> Result | None:
        """The fastest result of a library, of any of the "peers", or of one contender of ours.

        Ours are told apart, since the others beside "ours" often have less to do.
        """
        wanted = PEERS if who == "peers" else [who]
        name = str if library(who) == "ours" else library
        timed = [r for r in self.results if name(r.contender) in wanted and measure in r.times]
        return min(timed, key=lambda result: result.times[measure].us, default=None)

    def time(self, who: str, measure: str) -> float | None:
        best = self.best(who, measure)
        return best and best.times[measure].us

    def speedup(self, measure: str, over: str = "peers", of: str = "ours") -> float | None:
        ours, theirs = self.time(of, measure), self.time(over, measure)
        # A time between products is a difference, which noise can push below zero.
        return theirs / ours if ours and theirs and min(ours, theirs) > 0 else None

    @property
    def is_fair(self) -> bool:
        """False if a path of a peer failed under all its options: it might have been the best."""
        paths = {"ok": set(), "failed": set(), "skipped": set()}
        for result in self.results:
            if library(result.contender) in PEERS:
                paths[result.status].add(result.contender.partition(":")[0])
        return paths["failed"] <= paths["ok"]


def write_csv(path: Path, cells: Sequence[Cell]) -> None:
    """A row for each contender in each cell. A line with `#` gives the setup of the rows below."""
    measures = [m for m in MEASURES if any(m in r.times for cell in cells for r in cell.results)]
    timings = [f"{measure}_{part}" for measure in measures for part in ("us", "noise", "samples")]
    header = ["cell", "contender", "flops", "bytes", *timings, "status", "reason"]
    unfinished, setup = path.with_suffix(".unfinished"), None
    with unfinished.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, header, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for cell in cells:
            if cell.setup != setup:
                file.write(f"# {json.dumps(setup := cell.setup)}\n")
            for result in cell.results:
                row = {"cell": cell.label, **vars(result)}
                for measure, timing in result.times.items():
                    row |= {f"{measure}_{part}": value for part, value in vars(timing).items()}
                writer.writerow(row)
    unfinished.replace(path)  # In one step, so that a killed run leaves the previous version.


def read_csv(path: Path) -> list[Cell]:
    lines = path.read_text(encoding="utf-8").splitlines()
    if not lines or not lines[0].startswith("cell,contender,"):
        raise ValueError(f"{path} has no header of results; expected one that starts with cell")
    cells, setup = {}, {}
    for line in lines[1:]:
        if line.startswith("#"):
            setup = json.loads(line[1:])
            continue
        (row,) = csv.DictReader([lines[0], line])
        counts = int(row["flops"]), int(row["bytes"])
        result = Result(row["contender"], *counts, row["status"], row["reason"])
        for m in MEASURES:
            if row.get(f"{m}_us"):
                spread = float(row[f"{m}_noise"]), int(row[f"{m}_samples"])
                result.times[m] = Timing(float(row[f"{m}_us"]), *spread)
        cells.setdefault(row["cell"], Cell(row["cell"], setup, [])).results.append(result)
    return list(cells.values())
