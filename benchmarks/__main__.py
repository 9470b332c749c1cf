"""Measures flashinfer_lite and its peers, and writes a CSV file for each benchmark."""

import argparse
import functools
import json
import math
import sys
import time
from pathlib import Path

import torch

from . import MODULES, engine, load
from .harness import nvbench, report, runner
from .harness.measure import DEVICE
from .harness.spec import PEERS, library, select
from .peers import flashinfer_modules

LIBRARIES = (*PEERS, "floor")


def _libraries(text: str) -> list[str]:
    names = {"all": list(LIBRARIES), "none": []}.get(text, text.split(","))
    if not set(names) <= set(LIBRARIES):
        raise argparse.ArgumentTypeError(
            f"it is {text!r}; expected all, none or some of {LIBRARIES}"
        )
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("modules", nargs="*", metavar="MODULE", help=f"default: {' '.join(MODULES)}")
    add("-l", "--list", action="store_true", help="list the benchmarks and their axes")
    for short, long, help in [
        ("-b", "--benchmark", "run this benchmark, by name or index"),
        ("-a", "--axis", "name=value, name=[a,b], name=[start:stop:step] or name[pow2]=[5:10]"),
    ]:
        shared = {"dest": "selection", "action": "append", "default": [], "help": help}
        add(short, long, metavar=long[2:].upper(), type=lambda text, f=short: (f, text), **shared)
    add("--peers", type=_libraries, default="all", help=f"all, none or {','.join(LIBRARIES)}")
    add("--min-samples", type=int, default=3, metavar="N", help="default: 3")
    add("--timeout", type=float, default=math.inf, metavar="SECONDS", help="stop measuring then")
    add("--results", type=Path, default=Path("build/results"), metavar="FOLDER")
    add("--json", type=Path, metavar="FILE", help="also write the results in nvbench's format")
    add("--md", type=Path, metavar="FILE", help="also write every figure as Markdown")
    add("--build-only", action="store_true", help="only build our kernels and the peers")
    add("--prebuilt", action="store_true", help="skip FlashInfer where its module is not built")
    add("--capability", type=int, help="as in 90, for --build-only without a GPU")
    return parser


def main(argv: list[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(argv)
    if unknown := set(options.modules) - set(MODULES):
        parser.error(f"the module is {unknown.pop()!r}; expected one of {', '.join(MODULES)}")
    if options.min_samples < 1 or not options.timeout > 0:
        parser.error("--min-samples and --timeout must be positive")
    if options.capability and not options.build_only:
        parser.error("--capability goes with --build-only")
    for path in filter(None, (options.json, options.md)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write the file {path}")
    available = load(options.modules or MODULES)
    try:
        benchmarks = select(available, options.selection)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        for index, benchmark in enumerate(benchmarks if options.selection else available):
            optional = ", only with -b" * benchmark.optional
            print(f"[{index}] {benchmark.name}: {len(benchmark.cells())} cells{optional}")
            for name, values in benchmark.axes.items():
                print(f"    {name}: {', '.join(map(str, values))}")
        return 0
    if not benchmarks:
        parser.error("these benchmarks are all optional; expected -b with one that --list names")
    if not (options.capability or torch.cuda.is_available()):
        parser.error("the benchmarks need a CUDA GPU, and PyTorch sees none")
    try:
        options.results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    gpu = None if options.capability else torch.cuda.get_device_properties(DEVICE)
    capability = options.capability or 10 * gpu.major + gpu.minor
    lacks = functools.partial(flashinfer_modules.lacks, capability=capability)
    not_run = {flashinfer_modules.build: lacks} if options.prebuilt else {}
    built = runner.build(benchmarks, options.peers, capability, not_run)
    print(f"Built in {time.monotonic() - start:.0f} s", file=sys.stderr)
    if options.build_only:
        return 0 if built else 1
    deadline = start + options.timeout
    settings = runner.Settings(
        options.peers, options.results, options.min_samples, deadline, not_run
    )
    runs = runner.run(benchmarks, settings)
    _report([(run.benchmark, run.cells) for run in runs if run.cells], options)
    if unfinished := [run.benchmark.name for run in runs if run.pending]:
        print(f"Unfinished: {', '.join(unfinished)}", file=sys.stderr)
    results = (result for run in runs for cell in run.cells for result in cell.results)
    failed = {library(result.contender) for result in results if result.status == "failed"}
    return int(bool(unfinished) or "ours" in failed)


def _report(measured: report.Measured, options: argparse.Namespace) -> None:
    tables = "".join(f"## {b.name}\n\n{report.full_table(b, cells)}\n\n" for b, cells in measured)
    sections = report.summary, report.our_others, engine.table, report.losses, report.failures
    parts = [section(measured) for section in sections]
    summary = "\n\n".join(filter(None, parts))
    print(tables + summary if len(measured) == 1 else summary)
    if options.md:
        options.md.write_text(f"{tables}## Summary\n\n{summary}\n", encoding="utf-8")
    if options.json:
        options.json.write_text(json.dumps(nvbench.as_json(measured)), encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
