"""Runs the benchmark scripts and regenerates docs/performance.md."""

import argparse
import importlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .harness import cli, report
from .harness.results import read_json
from .harness.spec import FAMILIES
from .publish import publish

ROOT = Path(__file__).resolve().parent.parent
GPU_SCRIPTS = (
    *("decode", "decode_via_prefill", "prefill", "batch", "mla", "norm", "survey", "scaling"),
)
HOST_SCRIPTS = ("host", "interfaces", "model")  # These time the host too, so they run alone.
SCRIPTS = (*GPU_SCRIPTS, "jit", *HOST_SCRIPTS)
ATTEMPTS = 3


def run_script(script: str, options: argparse.Namespace) -> bool:
    """Each script has its own process, and after a CUDA error another that resumes its work."""
    results = options.results.resolve() / f"bench_{script}.json"
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"benchmarks.bench_{script}", "--quiet", "--resume"]
    command += ["--json", str(results), "--peers", ",".join(options.peers) or "none"]
    command += ["--min-samples", str(options.min_samples)] + ["--no-isolated"] * options.no_isolated
    start = time.monotonic()
    for _ in range(ATTEMPTS):
        try:
            left = start + options.timeout - time.monotonic()
            status = subprocess.call(command, cwd=ROOT, stdout=subprocess.DEVNULL, timeout=left)
        except subprocess.TimeoutExpired:
            status = "timed out"
        if status != cli.CUDA_BROKE:
            break
    outcome = "done" if status == 0 else f"FAILED ({status})"
    print(f"bench_{script}: {outcome} after {time.monotonic() - start:.0f} s", flush=True)
    return status == 0


def run_scripts(options: argparse.Namespace) -> bool:
    """The JIT script mostly waits for compilers, so it runs beside those that time the GPU."""
    options.results.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(1) as background:
        jit = [background.submit(run_script, s, options) for s in options.scripts if s == "jit"]
        passed = [run_script(s, options) for s in options.scripts if s in GPU_SCRIPTS]
    passed += [job.result() for job in jit]
    return all(passed + [run_script(s, options) for s in options.scripts if s in HOST_SCRIPTS])


def build(options: argparse.Namespace) -> bool:
    start = time.monotonic()
    modules = [importlib.import_module(f"benchmarks.bench_{script}") for script in options.scripts]
    benchmarks = [benchmark for module in modules for benchmark in module.BENCHMARKS]
    built = cli.build(benchmarks, options.peers, options.capability or cli.capability())
    print(f"Built in {time.monotonic() - start:.0f} s", flush=True)
    return built


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scripts", nargs="*", metavar="SCRIPT", help=f"default: {' '.join(SCRIPTS)}"
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build/results", metavar="FOLDER")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md", metavar="FILE")
    parser.add_argument(
        "--timeout", type=float, default=180, help="seconds a script (default: 180)"
    )
    cli.add_measuring_options(parser)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--build-only", action="store_true", help="build the kernels and the peers")
    only.add_argument(
        "--render",
        type=Path,
        nargs="+",
        metavar="RESULTS",
        help="only write the page, from these JSON files or folders; later ones win",
    )
    parser.add_argument("--capability", type=int, help="as in 90, for --build-only without a GPU")
    options = parser.parse_args(argv)
    if unknown := set(options.scripts) - set(SCRIPTS):
        parser.error(f"no script {unknown.pop()!r}; there are {', '.join(SCRIPTS)}")
    if options.capability and not options.build_only:
        parser.error("--capability goes with --build-only")
    if not (options.render or options.capability or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. Only --render and --build-only --capability work")
    options.scripts = options.scripts or SCRIPTS
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    passed, files = True, options.render
    if not options.render:
        built = build(options)
        if options.build_only:
            return 0 if built else 1
        passed = run_scripts(options)
        paths = [options.results / f"bench_{script}.json" for script in options.scripts]
        files = [path for path in paths if path.exists()]
    try:
        runs = [run for run in read_json(files) if run.cells]
        for run in runs:
            print(f"\n## {run.name}\n\n{report.summary(run)}")
        if options.render and not runs:
            raise ValueError("there are no results to render")
        if options.render or (
            passed and len(options.peers) == len(FAMILIES) and not options.no_isolated
        ):
            publish(runs, options.page)
            print(f"\nWrote {options.page}")
        else:
            print(f"\nThe run was partial, so {options.page} is unchanged. --render writes it.")
    except (OSError, ValueError) as error:
        sys.exit(f"python -m benchmarks: {error}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
