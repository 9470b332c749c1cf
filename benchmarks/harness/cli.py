"""The command line of every benchmark script."""

import argparse
import contextlib
import datetime
import importlib.metadata
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import flashinfer_lite
from flashinfer_lite.testing.timers import peak_bandwidth

from . import report
from .measure import Session
from .results import Cell, Result, Run, read_json, write_csv, write_json
from .spec import FAMILIES, Axes, Benchmark, Contender, family, select

DEVICE = torch.device("cuda", 0)
OURS_FAILED, CUDA_BROKE = 1, 3  # Exit codes
_SECONDS_BETWEEN_SAVES = 5
_PEER_PACKAGES = ("flashinfer-python", "fa3-fwd", "triton")


def add_measuring_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        type=_families,
        default="all",
        help=f"all, none, or some of {','.join(FAMILIES)} (default: all)",
    )
    parser.add_argument("--no-isolated", action="store_true", help="time in graphs only")
    parser.add_argument("--min-samples", type=int, default=3, help="default: 3")


def main(benchmarks: Sequence[Benchmark], argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        benchmarks = select(benchmarks, options.selection)
    except ValueError as error:
        parser.error(str(error))
    for path in filter(None, (options.json, options.csv, options.md)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write the file {path}")
    if options.min_samples < 1 or (options.resume and not options.json):
        parser.error("--min-samples must be at least 1, and --resume needs --json")
    if options.list:
        for index, benchmark in enumerate(benchmarks):
            print(f"[{index}] {benchmark.name}: {len(list(benchmark.cells()))} cells")
            for name, values in benchmark.axes.items():
                print(f"    {name}: {', '.join(map(str, values))}")
        return 0
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and PyTorch sees none")
    build(benchmarks, options.peers, capability())
    return _run(benchmarks, options)


def capability() -> int:
    properties = torch.cuda.get_device_properties(DEVICE)
    return 10 * properties.major + properties.minor


def build(benchmarks: Sequence[Benchmark], peers: Sequence[str], capability: int) -> bool:
    """Builds all that these cells need, side by side, and says whether that succeeded."""
    needs = defaultdict(set)
    for benchmark in benchmarks:
        for axes in benchmark.cells():
            for contender in _contenders(benchmark, axes, peers):
                if contender.needs and not contender.skip_reason:
                    needs[contender.needs[0]].update(contender.needs[1:])
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(builder, items, capability) for builder, items in needs.items()]
    # A missing peer is no failure: its cells list it as skipped.
    errors = [
        job.exception() for job in jobs if not isinstance(job.exception(), ImportError | None)
    ]
    for error in errors:
        print(f"A build failed, and so will its cells: {str(error)[-1500:]}", file=sys.stderr)
    return not errors


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("-l", "--list", action="store_true", help="list benchmarks and axes")
    for short, long, help in [
        ("-b", "--benchmark", "run this benchmark, by name or index"),
        ("-a", "--axis", "name=value, name=[a,b], name=[start:stop:step] or name[pow2]=[5:10]"),
    ]:
        parser.add_argument(
            short,
            long,
            dest="selection",
            metavar=long[2:].upper(),
            action="append",
            default=[],
            type=lambda text, flag=short: (flag, text),
            help=help,
        )
    for form in ("json", "csv", "md"):
        parser.add_argument(f"--{form}", type=Path, metavar="FILE", help=f"write a .{form} file")
    parser.add_argument("--resume", action="store_true", help="keep the cells already in --json")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the summaries")
    add_measuring_options(parser)
    return parser


def _families(text: str) -> list[str]:
    names = {"all": list(FAMILIES), "none": []}.get(text, text.split(","))
    if not set(names) <= set(FAMILIES):
        raise argparse.ArgumentTypeError(f"{text!r} is not all, none or some of {FAMILIES}")
    return names


def _contenders(benchmark: Benchmark, axes: Axes, peers: Sequence[str]) -> list[Contender]:
    return [c for c in benchmark.contenders(**axes) if family(c.name) in ("ours", *peers)]


def _run(benchmarks: Sequence[Benchmark], options: argparse.Namespace) -> int:
    earlier = read_json([options.json]) if options.resume and options.json.exists() else []
    runs = {run.name: run for run in earlier}
    session = Session(DEVICE, not options.no_isolated, options.min_samples)
    device, context = _describe_device(), _describe_software()
    start = saved = time.perf_counter()
    try:
        for benchmark in benchmarks:
            fresh = Run(benchmark.name, benchmark.clock, benchmark.along, device, context)
            run = runs.setdefault(benchmark.name, fresh)
            for progress in _measure_cells(benchmark, run, session, options.peers):
                if not options.quiet:
                    print(progress, file=sys.stderr, flush=True)
                if options.json and time.perf_counter() - saved > _SECONDS_BETWEEN_SAVES:
                    write_json(options.json, list(runs.values()))
                    saved = time.perf_counter()
    finally:
        _report([run for run in runs.values() if run.cells], options)
    spent = ", ".join(f"{name} {s:.1f}" for name, s in session.setup_seconds.most_common())
    print(f"Measured for {time.perf_counter() - start:.1f} s: {spent}", file=sys.stderr)
    if session.broken:
        print("A CUDA error ended the run; --resume continues it.", file=sys.stderr)
        return CUDA_BROKE
    results = [result for run in runs.values() for cell in run.cells for result in cell.results]
    return OURS_FAILED if any(r.failed and r.contender == "ours" for r in results) else 0


def _measure_cells(
    benchmark: Benchmark, run: Run, session: Session, peers: Sequence[str]
) -> Iterator[str]:
    """Adds the missing cells to `run`, and yields a line of progress after each."""
    cells, done = list(benchmark.cells()), [cell.axes for cell in run.cells]
    culprits = {r.contender for cell in run.cells for r in cell.results if r.broke_cuda} - {"ours"}
    for index, axes in enumerate(cells, 1):
        if axes in done or session.broken:
            continue
        entries = []
        for contender in _contenders(benchmark, axes, peers):
            result = Result(contender.name, contender.problem.flops, contender.problem.bytes)
            broke = (
                "it caused a CUDA error in an earlier cell" if contender.name in culprits else None
            )
            result.skip_reason = contender.skip_reason or broke
            entries.append((contender, result))
        session.measure(benchmark.clock, [entry for entry in entries if not entry[1].skip_reason])
        cell = Cell(axes, benchmark.group(**axes), [result for _, result in entries])
        notes = []
        for result in cell.results:
            if timing := result.times.get(run.measure):
                notes.append(f"{result.contender} {report.duration(timing.median)}")
            elif result.failed:
                notes.append(f"{result.contender} FAILED ({result.skip_reason})")
            elif not result.skip_reason:
                result.skip_reason = "a CUDA error ended its cell"
        run.cells.append(cell)
        yield f"[{index}/{len(cells)}] {run.name} {cell.label}: {', '.join(notes)}"


def _report(runs: list[Run], options: argparse.Namespace) -> None:
    if options.json:
        write_json(options.json, runs)
    if options.csv:
        write_csv(options.csv, runs)
    if options.md:
        sections = [f"## {r.name}\n\n{report.full_table(r)}\n\n{report.summary(r)}\n" for r in runs]
        options.md.write_text("\n".join(sections), encoding="utf-8")
    for run in runs:
        cells = "" if options.quiet else report.cell_tables(run) + "\n\n"
        print(f"## {run.name}\n\n{cells}{report.summary(run)}\n", flush=True)


def _describe_device() -> dict:
    """With nvbench's field names."""
    properties = torch.cuda.get_device_properties(DEVICE)
    return {
        "id": 0,
        "name": properties.name,
        "sm_version": 10 * capability(),
        "number_of_sms": properties.multi_processor_count,
        "l2_cache_size": properties.L2_cache_size,
        "global_memory_bus_bandwidth": peak_bandwidth(DEVICE),
    }


def _describe_software() -> dict[str, str]:
    versions = {"flashinfer_lite": flashinfer_lite.__version__, "torch": str(torch.__version__)}
    for package in _PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cudnn = str(torch.backends.cudnn.version())
    return versions | {"cuDNN": cudnn, "measured": datetime.date.today().isoformat()}
