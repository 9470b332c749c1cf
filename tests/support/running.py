"""Ways to run a call: with planner overrides, in a graph, with no waits, or in a new process."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from flashinfer_lite import _native, jit

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def planned(**plan):
    _native.override_plan(**plan)
    try:
        yield
    finally:
        _native.override_plan()


@dataclasses.dataclass
class Call:
    """A public function, its arguments by name, and the planner overrides to run it under."""

    function: Callable
    arguments: dict
    plan: dict = dataclasses.field(default_factory=dict)

    @property
    def tensors(self):
        return {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}

    def copy(self, device=None):
        """The same call on tensors of its own, since some calls work in place."""
        copies = {name: x.to(device or x.device, copy=True) for name, x in self.tensors.items()}
        return Call(self.function, self.arguments | copies, self.plan)

    def __call__(self):
        """Returns every tensor that the call gives or takes."""
        with planned(**self.plan):
            result = self.function(**self.arguments)
        results = result if isinstance(result, tuple) else [] if result is None else [result]
        return [*results, *self.tensors.values()]


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    # Torch resets a generator's offset on the capture's stream, which could overtake a replay.
    torch.cuda.synchronize()
    return graph, results


@contextlib.contextmanager
def no_waits():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_in_new_process(script):
    command = [sys.executable, "-c", f"import sys, torch\n{script}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def run_python(code, cwd=ROOT, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def lend_binding(folder):
    """Copies the binding to a new cache, as building it would be most of a test's time."""
    entry = Path(jit.binding().__file__).parent
    shutil.copytree(entry, folder / entry.name)
