"""What a benchmark defines, and how the command line selects from it."""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

Call = Callable[[], Any]
Axes = dict[str, int | str]
PEERS = {
    "flashinfer": "FlashInfer",
    "fa3": "FlashAttention-3",
    "flashmla": "FlashMLA",
    "torch": "PyTorch",
    "triton": "Triton",
}


class Problem(Protocol):
    """One piece of work. Contenders with equal problems run on the same inputs."""

    @property
    def flops(self) -> int: ...

    @property
    def bytes(self) -> int: ...

    def inputs(self, pool: Any) -> tuple:
        """One call's tensors, taken from a `Pool`."""

    def error(self, inputs: tuple, call: Call) -> float | None:
        """Makes the call, and returns its relative error if it has a result to check."""


class NoData:
    """The problem of a call that has neither inputs nor a result."""

    flops = bytes = 0

    def inputs(self, pool: Any) -> tuple:
        return ()

    def error(self, inputs: tuple, call: Call) -> None:
        call()


@dataclass(frozen=True)
class Contender:
    """One implementation in one cell. Defining it imports, builds and allocates nothing.

    The name is `library[_path][:option]`. The library is "ours", one of PEERS, or "floor" for a
    kernel that only moves the same bytes.
    """

    name: str
    problem: Problem
    bind: Callable[..., Call]  # From the problem's inputs to a call without arguments.
    skip_reason: str | None = None
    # What to build beforehand: a builder and its items, for `builder(all items, capability)`.
    needs: tuple[Hashable, ...] | None = None
    as_ours: Callable[[Any], Any] = lambda result: result  # For the check only, so not timed.
    calls: int = 1  # How many calls the bound call makes.


@dataclass(frozen=True)
class Benchmark:
    """A grid of cells. It is pickled for the process that measures it, so it holds no lambda."""

    name: str
    title: str
    axes: dict[str, Sequence[int | str]]
    contenders: Callable[..., list[Contender]]  # Takes one value of each axis, by name.
    measure: str = "graph"  # The one of `results.MEASURES` that its speed-ups rest on.
    optional: bool = False  # It runs only when -b names it.
    describe: Callable[..., object] | None = None  # From a cell's values to more for its label.

    def cells(self) -> dict[str, Axes]:
        """Each cell's label and values."""
        grid = itertools.product(*self.axes.values())
        cells = (dict(zip(self.axes, values, strict=True)) for values in grid)
        return {self._label(cell): cell for cell in cells}

    def _label(self, cell: Axes) -> str:
        label = " ".join(f"{name}={value}" for name, value in cell.items())
        return f"{label}: {self.describe(**cell)}" if self.describe else label


def library(contender: str) -> str:
    return re.split("[_:]", contender)[0]


def select(benchmarks: Sequence[Benchmark], options: Sequence[tuple[str, str]]) -> list[Benchmark]:
    """Applies ("-b", name or index) and ("-a", axis) options, in their order, as nvbench does.

    An axis applies to the benchmark named before it, or else to all that have such an axis.
    """
    available, chosen = list(benchmarks), []
    for flag, text in options:
        if flag == "-b":
            names = [benchmark.name for benchmark in available]
            if text not in names and text not in map(str, range(len(names))):
                raise ValueError(f"no benchmark {text!r}; there are {', '.join(names)}")
            chosen.append(available[names.index(text) if text in names else int(text)])
        elif chosen:
            chosen[-1:] = _override(chosen[-1:], text)
        else:
            available = _override(available, text)
    return chosen or [benchmark for benchmark in available if not benchmark.optional]


def _override(benchmarks: list[Benchmark], text: str) -> list[Benchmark]:
    match = re.fullmatch(r"\s*(\w+)\s*(\[pow2\])?\s*=\s*\[?([^][]+)\]?\s*", text)
    if not match:
        raise ValueError(f"axis {text!r} is not name=value, name=[a,b] or name=[start:stop:step]")
    name, pow2, values = match.groups()
    if not any(name in benchmark.axes for benchmark in benchmarks):
        known = dict.fromkeys(axis for benchmark in benchmarks for axis in benchmark.axes)
        raise ValueError(f"no axis {name!r}; there are {', '.join(known)}")
    return [
        replace(b, axes=b.axes | {name: _values(name, values, bool(pow2), b.axes[name])})
        if name in b.axes
        else b
        for b in benchmarks
    ]


def _values(name: str, text: str, pow2: bool, defaults: Sequence[int | str]) -> list:
    words = [word.strip() for word in text.split(",")]
    if isinstance(defaults[0], str):
        if pow2 or not set(words) <= set(defaults):
            raise ValueError(f"axis {name} is {text!r}; it takes {', '.join(map(str, defaults))}")
        return words
    if bounds := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*(?::\s*([1-9]\d*)\s*)?", text):
        numbers = list(range(int(bounds[1]), int(bounds[2]) + 1, int(bounds[3] or 1)))
    else:
        numbers = [int(word) for word in words] if all(map(str.isdecimal, words)) else []
    if not numbers:
        raise ValueError(f"axis {name} is {text!r}; it takes whole numbers, or a rising range")
    return [2**number for number in numbers] if pow2 else numbers
