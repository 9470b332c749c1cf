"""Merges results into benchmarks/results, and renders docs/performance.md and its plots from it."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from . import engine, load, plots
from .harness import report
from .harness.results import Cell, read_csv, write_csv

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs/performance.md"
# Each plot's function, and the benchmarks that it shows.
PLOTS = {
    plots.headline: [
        *("whole_step", "decode_layer", "engine_step"),
        *("decode", "paged_decode", "mla"),
        *("prefill", "paged_prefill", "sampling"),
        *("norm", "rope_append", "host_attention"),
    ],
    plots.decode: ["decode"],
    plots.paged_decode: ["paged_decode"],
    plots.prefill: ["prefill_short", "prefill"],
}


def merge(folders: Sequence[Path]) -> report.Measured:
    """The latest results of each cell that the benchmarks define, in their order."""
    measured = []
    for benchmark in load():
        paths = [folder / f"{benchmark.name}.csv" for folder in folders]
        found = {cell.label: cell for path in paths if path.exists() for cell in read_csv(path)}
        if cells := [found[label] for label in benchmark.cells() if label in found]:
            measured.append((benchmark, cells))
    return measured


def render(measured: report.Measured) -> dict[str, str]:
    """Draws the plots, and returns the text of each generated part of the page."""
    compared = [
        (b, cells) for b, cells in measured if any(c.best("peers", b.measure) for c in cells)
    ]
    builds = [cell for b, cells in measured if b.measure == "build" for cell in cells]
    setups = dict.fromkeys(_setup(cell) for _, cells in measured for cell in cells)
    parts = {
        "summary": report.summary([pair for pair in compared if pair[0].measure != "build"]),
        "others": report.our_others(measured),
        "setup": "\n\n".join(setups),
        "losses": report.losses(measured) or "None in these results.",
        "failures": report.failures(measured) or "None in these results.",
        "engine": engine.table(measured),
        "build_time": "\n".join(map(_build_time, builds)),
    }
    by_name = {b.name: (b, cells) for b, cells in measured if report.counted(cells, b.measure)}
    for draw, names in PLOTS.items():
        name = draw.__name__
        path, parts[name] = PAGE.parent / f"plots/{name}.png", ""
        if shown := [by_name[each] for each in names if each in by_name]:
            path.parent.mkdir(exist_ok=True)
            draw(shown).savefig(path, dpi=110)
            parts[name] = f"![{'; '.join(b.title for b, _ in shown)}](plots/{path.name})"
    return parts


def _setup(cell: Cell) -> str:
    versions = {
        name: v for name, v in cell.setup.items() if name not in ("GPU", "peak GB/s", "date")
    }
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"Measured on {cell.setup['date']} on an {cell.setup['GPU']}, with {software}."


def _build_time(cell: Cell) -> str:
    times = {plots.NAMES[name]: cell.time(name, "build") for name in ("ours", "flashinfer")}
    shown = ", ".join(f"{name} {report.duration(us)}" for name, us in times.items() if us)
    return f"- `{cell.label.removeprefix('stage=')}`: {shown or 'failed'}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="of new results; later ones win")
    folders = parser.parse_args(argv).folders
    try:
        for folder in folders:
            if not any(folder.glob("*.csv")):
                raise ValueError(f"{folder} has no CSV files; expected a folder of results")
        text, measured = PAGE.read_text(encoding="utf-8"), merge([RESULTS, *folders])
        if not measured:
            raise ValueError("there are no results; expected a folder that a run wrote")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    parts = render(measured)

    def fill(match: re.Match) -> str:
        return "\n\n".join(filter(None, [match[1], parts[match[2]], "<!-- end -->"]))

    text = re.sub(r"(<!-- begin (\w+) -->).*?<!-- end -->", fill, text, flags=re.DOTALL)
    PAGE.write_text(text, encoding="utf-8")
    RESULTS.mkdir(exist_ok=True)
    for benchmark, cells in measured:
        write_csv(RESULTS / f"{benchmark.name}.csv", cells)


if __name__ == "__main__":
    main()
