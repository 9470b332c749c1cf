"""Results as Markdown: every figure, a compact table of cells, and a summary."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .results import Cell, Run, role_of

FLOOR_ALLOWANCE = 1.03
_MOST_CELLS_IN_A_LIST = 32
_WORST_CELLS_SHOWN = 5
_UNITS = {"self": "Seconds", "wall": "ms"}  # By clock. The others are in µs.

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples": ("Samples", str),
    "time": ("Time", lambda seconds: duration(seconds)),
    "noise": ("Noise", "{:.1%}".format),
    "bandwidth": ("GB/s", lambda rate: f"{rate / 1e9:.0f}"),
    "share_of_peak": ("Of peak", "{:.0%}".format),
    "flop_rate": ("TFLOP/s", lambda rate: f"{rate / 1e12:.1f}"),
    "speedup": ("vs best peer", "{:.2f}x".format),
    "isolated_samples": ("Isolated samples", str),
    "isolated_time": ("Isolated time", lambda seconds: duration(seconds)),
    "isolated_noise": ("Isolated noise", "{:.1%}".format),
}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1e6:.2f} µs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Leaves out the columns that are empty in every row."""
    lines = [[str(entry).replace("|", "\\|") for entry in row] for row in [header, *rows]]
    kept = [i for i in range(len(header)) if any(line[i] for line in lines[1:])]
    lines.insert(1, ["---"] * len(header))
    return "\n".join("| " + " | ".join(line[i] for i in kept) + " |" for line in lines)


def full_table(run: Run) -> str:
    """A row for each contender in each cell, as nvbench prints them."""
    rows = []
    for cell in run.cells:
        for result in cell.results:
            figures = run.columns(cell, result)
            shown = ["" if v is None else _COLUMNS[name][1](v) for name, v in figures.items()]
            rows.append([*cell.axes.values(), result.contender, *shown, result.skip_reason or ""])
    titles = [title for title, _ in _COLUMNS.values()]
    return table([*run.cells[0].axes, "Contender", *titles, "Skipped"], rows)


def cell_tables(run: Run) -> str:
    """Every cell, compactly: a list with each contender's time, or else a grid of ours.

    Where there are too many cells for a list and no axis for a grid, the summary has the worst.
    """
    if _is_survey(run):
        return ""
    if len(run.cells) <= _MOST_CELLS_IN_A_LIST:
        return _cell_list(run)
    legend = "µs (speed-up over the best peer, µs over the floor)"
    grids = [f"In a graph, {legend}:", _cell_grid(run, "graph")]
    if any(cell.time("ours", "isolated") for cell in run.cells):
        grids += [f"Isolated, {legend}:", _cell_grid(run, "isolated")]
    return "\n\n".join(grids)


def _is_survey(run: Run) -> bool:
    return len(run.cells) > _MOST_CELLS_IN_A_LIST and not run.along


def series(run: Run) -> dict[tuple, list[Cell]]:
    """The cells that differ only along the run's main axis."""
    rows: dict[tuple, list[Cell]] = {}
    for cell in run.cells:
        others = tuple((name, value) for name, value in cell.axes.items() if name != run.along)
        rows.setdefault(others, []).append(cell)
    return rows


def speedup(cell: Cell, rival: str, measure: str) -> float | None:
    ours, theirs = cell.time("ours", measure), cell.time(rival, measure)
    return ours and theirs and theirs / ours


def over_floor(cell: Cell, measure: str, allowance: float = 1) -> float | None:
    """In microseconds."""
    ours, floor = cell.time("ours", measure), cell.time("floor", measure)
    return ours and floor and (ours - allowance * floor) * 1e6


def share_of_regular(cell: Cell, measure: str) -> float | None:
    """Our FLOP rate, over our rate on the cell's regular shape."""
    ours, regular = cell.best("ours", measure), cell.best("regular", measure)
    work = ours.flops / regular.flops if ours and regular and regular.flops else 1
    return ours and regular and speedup(cell, "regular", measure) * work


def summary(run: Run) -> str:
    """Geometric means, worst cells and the distance to the floor, overall and for each group."""
    groups = {"all": run.cells}
    for cell in run.cells:
        if cell.group:
            groups.setdefault(cell.group, []).append(cell)
    header = ["Cells", "Timed", "vs best peer", "Worst", "Isolated", "Mean µs over floor"]
    header += ["Most µs over floor + 3%", "TFLOP/s of regular shape", "Worst"]
    parts = [table(header, [_summary_row(name, cells, run) for name, cells in groups.items()])]
    peers = [name for name in _contenders(run) if role_of(name) == "peer"]
    versus = {name: _over(run.cells, speedup, name, run.measure) for name in peers}
    if versus:
        means = [f"{name} {_mean(found)} ({len(found)})" for name, found in versus.items() if found]
        parts.append(f"Speed-up over each peer (cells): {', '.join(means) or 'none timed'}.")
    ranked = sorted(_over(run.cells, speedup, "peer", run.measure), key=lambda entry: entry[0])
    if _is_survey(run) and ranked:
        worst = replace(run, cells=[cell for _, cell in ranked[:_WORST_CELLS_SHOWN]])
        parts.append(f"The cells with the least speed-up, {_cell_list(worst)}")
    skips = Counter(
        ("**Failed**" if result.failed else "Skipped", result.contender, result.skip_reason)
        for cell in run.cells
        for result in cell.results
        if result.skip_reason
    )
    notes = [
        f"- {outcome} in {count} cell(s), {name}: `{reason.replace('`', ' ')}`"
        for (outcome, name, reason), count in skips.items()
    ]
    parts.append("\n".join(notes))
    return "\n\n".join(filter(None, parts))


def _summary_row(name: str, cells: list[Cell], run: Run) -> list[object]:
    def worst(found: list[tuple[float, Cell]], pick: Callable, form: str) -> str:
        if not found:
            return ""
        value, cell = pick(found, key=lambda entry: entry[0])
        varying = [axis for axis in cell.axes if len({c.axes[axis] for c in cells}) > 1]
        where = " ".join(f"{axis}={cell.axes[axis]}" for axis in varying)
        return form.format(value) + (f" ({where})" if where else "")

    speedups = _over(cells, speedup, "peer", run.measure)
    gaps = [gap for gap, _ in _over(cells, over_floor, run.measure)]
    shares = _over(cells, share_of_regular, run.measure)
    return [
        name,
        f"{len(_over(cells, Cell.time, 'ours', run.measure))}/{len(cells)}",
        _mean(speedups),
        worst(speedups, min, "{:.2f}x"),
        _mean(_over(cells, speedup, "peer", "isolated")),
        f"{statistics.fmean(gaps):+.2f}" if gaps else "",
        worst(_over(cells, over_floor, run.measure, FLOOR_ALLOWANCE), max, "{:+.2f}"),
        _mean(shares),
        worst(shares, min, "{:.2f}x"),
    ]


def _over(cells: list[Cell], figure: Callable, *arguments: object) -> list[tuple[float, Cell]]:
    figures = ((figure(cell, *arguments), cell) for cell in cells)
    return [(value, cell) for value, cell in figures if value is not None]


def _mean(found: list[tuple[float, Cell]]) -> str:
    return f"{statistics.geometric_mean(value for value, _ in found):.2f}x" if found else ""


def _contenders(run: Run) -> list[str]:
    """Those timed anywhere."""
    results = itertools.chain.from_iterable(cell.results for cell in run.cells)
    return list(dict.fromkeys(result.contender for result in results if result.times))


def _time(seconds: float | None, run: Run) -> str:
    if seconds is None:
        return ""
    if run.clock in _UNITS:
        return f"{seconds * (1e3 if run.clock == 'wall' else 1):.2f}"
    return f"{seconds * 1e6:.{2 if seconds < 1e-5 else 1 if seconds < 1e-3 else 0}f}"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"


def _cell_list(run: Run) -> str:
    names = [name for name in _contenders(run) if role_of(name) == "peer"]
    names = ["ours", *names, "floor", "regular"]
    rows = []
    for cell in run.cells:
        ours = cell.best("ours", run.measure)
        figures = run.columns(cell, ours) if ours else {}
        rates = [(figures.get(key), _COLUMNS[key][1]) for key in ("bandwidth", "flop_rate")]
        rows.append(
            [
                *cell.axes.values(),
                *(_time(cell.time(name, run.measure), run) for name in names),
                _ratio(speedup(cell, "peer", run.measure)),
                *(show(rate) if rate else "" for rate, show in rates),
                _time(cell.time("ours", "isolated"), run),
                _ratio(speedup(cell, "peer", "isolated")),
            ]
        )
    header = [*run.cells[0].axes, *names, "Speed-up", "GB/s", "TFLOP/s", "Isolated", "Speed-up"]
    return f"{_UNITS.get(run.clock, 'µs')} a call:\n\n{table(header, rows)}"


def _cell_grid(run: Run, measure: str) -> str:
    def entry(cell: Cell) -> str:
        gap = over_floor(cell, measure)
        notes = [_ratio(speedup(cell, "peer", measure)), "" if gap is None else f"{gap:+.1f}"]
        note = ", ".join(filter(None, notes))
        return (_time(cell.time("ours", measure), run) or "skipped") + (note and f" ({note})")

    across = list(dict.fromkeys(cell.axes[run.along] for cell in run.cells))
    rows = []
    for others, cells in series(run).items():
        entries = {cell.axes[run.along]: entry(cell) for cell in cells}
        rows.append([*(value for _, value in others), *(entries.get(v, "") for v in across)])
    names = [name for name in run.cells[0].axes if name != run.along]
    return table([*names, f"{run.along}={across[0]}", *map(str, across[1:])], rows)
