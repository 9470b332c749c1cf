"""A decode step of an unedited mini-sglang on this library and on FlashInfer, and our example's."""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch

from . import ours
from .harness import report
from .harness.spec import Benchmark, Contender, NoData
from .peers import flashinfer_modules
from .peers.flashinfer_modules import CAUSAL_MASK, Module
from .problems import example_model, mini_sglang
from .problems.mini_sglang import BATCHES, CONTEXTS, GRAPH, SAMPLINGS

_ATTENTION = torch.bfloat16, torch.bfloat16, (128, 128)
NEEDS = {
    "ours": ours.serving_needs(),
    "flashinfer": (
        flashinfer_modules.build,
        *map(Module, ("norm", "rope", "silu", "sampling")),
        Module("batch_fa2", *_ATTENTION, mask_mode=CAUSAL_MASK),
        # The engine decodes with the first from four query heads a KV head, and else the second.
        Module("batch_fa2", *_ATTENTION),
        Module("batch_decode", *_ATTENTION),
    ),
}


@functools.cache
def _process(module: ModuleType, *arguments: str) -> subprocess.CompletedProcess:
    """One engine serves all cells of its model, since starting it takes longer than they do."""
    command = [sys.executable, "-m", module.__name__, *arguments]
    root = Path(__file__).parents[1]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    if process.returncode:
        print(process.stderr[-4000:], file=sys.stderr)
    return process


def _samples(cell: str, module: ModuleType, *arguments: str) -> list[float]:
    process = _process(module, *arguments)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
    return json.loads(process.stdout.splitlines()[-1])[cell]


def contenders(model: str, batch: int, sampling: str = GRAPH) -> list[Contender]:
    def contender(library: str) -> Contender:
        packages = ["minisgl"] if library == "ours" else ["minisgl", library]
        reasons = [f"{p} is not installed" for p in packages if not importlib.util.find_spec(p)]
        reasons += [f"the engine runs batches of {BATCHES}"] * (batch not in BATCHES)
        call = functools.partial(_samples, f"{batch} {sampling}", mini_sglang, model, library)
        return Contender(library, NoData(), lambda: call, next(iter(reasons), None), NEEDS[library])

    return [contender(library) for library in NEEDS]


def whole_step(model: str, batch: int) -> list[Contender]:
    """The model of six launches a layer, against the engine's graph on FlashInfer."""
    call = functools.partial(_samples, f"{batch} {GRAPH}", example_model, model)
    reason = None if importlib.util.find_spec("transformers") else "transformers is not installed"
    _, peer = contenders(model, batch)
    return [Contender("ours", NoData(), lambda: call, reason, NEEDS["ours"]), peer]


def table(measured: report.Measured) -> str:
    """Tokens a second, with the milliseconds of a step's graph in brackets."""
    cells = {(b.name, cell.label): cell for b, found in measured for cell in found}
    rows = []
    for label, axes in STEP.cells().items():
        if step := cells.get((STEP.name, label)):
            graph = cells.get((STEP_GRAPH.name, label.rpartition(" ")[0]))
            row = [
                f"Qwen3-{axes['model']}",
                CONTEXTS[axes["model"]],
                axes["batch"],
                axes["sampling"],
            ]
            for library in NEEDS:
                us, graph_us = step.time(library, "engine"), graph and graph.time(library, "engine")
                rate = f"{1e6 * axes['batch'] / us:.0f}" if us else ""
                row.append(f"{rate} ({graph_us / 1e3:.2f})" if graph_us else rate)
            rows.append([*row, report.ratio(step.speedup("engine"))])
    header = ["Shape", "Context", "Batch", "Sampling", "flashinfer_lite", "FlashInfer", "Speed-up"]
    return report.table(header, rows)


_AXES = {"model": list(CONTEXTS), "batch": list(BATCHES)}
STEP = Benchmark(
    "engine_step",
    "mini-sglang, a decode step",
    _AXES | {"sampling": list(SAMPLINGS)},
    contenders,
    "engine",
)
STEP_GRAPH = Benchmark("engine_graph", "mini-sglang, a step's graph", _AXES, contenders, "engine")
WHOLE_STEP = Benchmark(
    "whole_step",
    "A whole step with linear, against mini-sglang's",
    _AXES | {"batch": list(example_model.BATCHES)},
    whole_step,
    "engine",
)
BENCHMARKS = [STEP, STEP_GRAPH, WHOLE_STEP]
