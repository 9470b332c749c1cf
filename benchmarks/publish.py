"""Writes results into the marked sections of docs/performance.md, and draws its plots."""

import re
from collections.abc import Sequence
from pathlib import Path

from .harness import report
from .harness.results import Run


def publish(runs: Sequence[Run], page: Path) -> None:
    """Each run replaces its own section and plot. All other sections stay as they are."""
    text = page.read_text(encoding="utf-8")
    sections = {}
    for run in runs:
        name = re.escape(run.name)
        sections[run.name] = re.compile(f"(?<=<!-- begin {name} -->).*?(?=<!-- end -->)", re.DOTALL)
        if not sections[run.name].search(text):
            raise ValueError(
                f"{page} has no section between <!-- begin {run.name} --> and <!-- end -->"
            )
    for run in runs:
        software = ", ".join(f"{name} {version}" for name, version in run.context.items())
        parts = [report.summary(run), report.cell_tables(run), f"{run.device['name']}; {software}."]
        if run.along:
            image = f"plots/{run.name}.png"
            plot(run, page.parent / image)
            parts.insert(1, f"![{run.name}]({image})")
        start, end = sections[run.name].search(text).span()
        text = text[:start] + "\n\n" + "\n\n".join(filter(None, parts)) + "\n\n" + text[end:]
    page.write_text(text, encoding="utf-8")


def plot(run: Run, path: Path) -> None:
    """A panel for each figure that was measured, and a line for each row of the grid."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    def microseconds(cell) -> float | None:
        seconds = cell.time("ours", run.measure)
        return seconds and seconds * 1e6

    figures = {
        "µs a call": microseconds,
        "speed-up over the best peer": lambda cell: report.speedup(cell, "peer", run.measure),
        "time over the floor's": lambda cell: _inverse(report.speedup(cell, "floor", run.measure)),
    }
    figures = {title: f for title, f in figures.items() if any(map(f, run.cells))} or figures
    figure = Figure(figsize=(3 + 3.6 * len(figures), 4), layout="constrained")
    panels = figure.subplots(1, len(figures), squeeze=False)[0]
    for panel, (title, value) in zip(panels, figures.items(), strict=True):
        panel.set_prop_cycle(color=colormaps["tab20"].colors)
        for others, cells in report.series(run).items():
            label = " ".join(v if isinstance(v, str) else f"{name}={v}" for name, v in others)
            points = [value(cell) or float("nan") for cell in cells]
            panel.plot([cell.axes[run.along] for cell in cells], points, ".-", label=label)
        panel.set(xlabel=run.along, title=title)
        panel.set_xscale("log", base=2)
        panel.grid(alpha=0.3)
        if value is not microseconds:
            panel.axhline(1, color="black", linewidth=0.8)
        elif any(map(value, run.cells)):
            panel.set_yscale("log")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def _inverse(value: float | None) -> float | None:
    return value and 1 / value
