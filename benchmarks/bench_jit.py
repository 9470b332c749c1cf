"""Build time from an empty cache, and import plus a first call from a full one."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .first_calls import STAGES
from .harness import cli
from .harness.spec import Benchmark, Contender, NoData

CACHED = "import_and_cached_call"
CACHED_SAMPLES = 3
# The module, its cache folder's variable, and the stages to time.
LIBRARIES = {
    "ours": ("flashinfer_lite", "FLASHINFER_LITE_CACHE_DIR", list(STAGES)),
    "flashinfer": ("flashinfer", "FLASHINFER_WORKSPACE_BASE", ["first_call", "next_decode"]),
}


def _measure(name: str) -> dict[str, list[float]]:
    module, variable, stages = LIBRARIES[name]

    def fresh_process(cache: str, *stages: str) -> dict[str, float]:
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.first_calls", module, str(cli.DEVICE), *stages],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {variable: cache, "FLASHINFER_DISABLE_JIT": ""},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
        return json.loads(process.stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as cache:
        samples = {stage: [seconds] for stage, seconds in fresh_process(cache, *stages).items()}
        cached = [fresh_process(cache, "first_call")["first_call"] for _ in range(CACHED_SAMPLES)]
    return samples | {CACHED: cached}


@functools.cache
def _started(name: str) -> Future:
    """The libraries are measured side by side, once for all stages."""
    return ThreadPoolExecutor(1).submit(_measure, name)


def contenders(stage: str) -> list[Contender]:
    def contender(name: str) -> Contender:
        def bind():
            samples = _started(name)
            return lambda: samples.result()[stage]

        timed = stage in (*LIBRARIES[name][2], CACHED)
        return Contender(name, NoData(), bind, None if timed else "left out to save time")

    return [contender(name) for name in LIBRARIES]


BENCHMARKS = [Benchmark("jit", {"stage": [*STAGES, CACHED]}, contenders, clock="self")]

if __name__ == "__main__":
    sys.exit(cli.main(BENCHMARKS))
