"""Results as Markdown: every figure of a benchmark, and summaries of several."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .results import GPU_MEASURES, MEASURES, NOT_BUILT, Cell
from .spec import PEERS, Benchmark, library

Measured = Sequence[tuple[Benchmark, list[Cell]]]
LOSS = 0.98  # A speed-up between this and 1 is within the noise.


def duration(us: float) -> str:
    scale, unit = (1e6, "s") if us >= 999_500 else (1e3, "ms") if us >= 999.5 else (1, "µs")
    return f"{us / scale:.3g} {unit}"


def ratio(speedup: float | None) -> str:
    return "" if not speedup else f"**{speedup:.2f}x**" if speedup < LOSS else f"{speedup:.2f}x"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Leaves out the columns that are empty in every row."""
    lines = [[str(entry).replace("|", "\\|") for entry in row] for row in [header, *rows]]
    kept = [i for i in range(len(header)) if any(line[i] for line in lines[1:])]
    lines.insert(1, ["---"] * len(header))
    return "\n".join("| " + " | ".join(line[i] for i in kept) + " |" for line in lines if kept)


def counted(cells: Iterable[Cell], measure: str) -> list[Cell]:
    """The cells that enter a mean. Where a peer failed, a loss counts and a win does not."""
    return [c for c in cells if (gain := c.speedup(measure)) and (c.is_fair or gain < 1)]


def mean_speedup(cells: Iterable[Cell], measure: str, over: str = "peers") -> float | None:
    speedups = [gain for cell in counted(cells, measure) if (gain := cell.speedup(measure, over))]
    return statistics.geometric_mean(speedups) if speedups else None


def summary(measured: Measured) -> str:
    rows = []
    for benchmark, all_cells in measured:
        measure, total = benchmark.measure, len(benchmark.cells())
        cells = counted(all_cells, measure)
        ran = Counter(name for c in cells for peer, name in PEERS.items() if c.best(peer, measure))
        peers = [name if n == len(cells) else f"{name} ({n})" for name, n in ran.most_common()]
        times = [us for cell in all_cells if (us := cell.time("ours", measure))]
        rows.append(
            [
                benchmark.title,
                len(cells) if len(cells) == total else f"{len(cells)} of {total}",
                MEASURES[measure],
                ratio(mean_speedup(cells, measure)),
                ratio(min((cell.speedup(measure) for cell in cells), default=None)),
                *(ratio(mean_speedup(all_cells, m)) * (m != measure) for m in GPU_MEASURES[1:]),
                " to ".join(map(duration, (min(times), max(times)))) if times else "",
                ", ".join(peers) or "none",
            ]
        )
    header = ["Work", "Cells", "Measure", "Speed-up", "Worst cell", "In a graph", "Isolated"]
    return table([*header, "Our time", "Peers that ran"], rows)


def our_others(measured: Measured) -> str:
    """A row for each further contender of ours: its time beside that of "ours" and the peers'."""
    rows = []
    for benchmark, cells in measured:
        names = dict.fromkeys(result.contender for cell in cells for result in cell.results)
        for name in (name for name in names if name.startswith("ours_")):
            spreads = (
                _spread([cell.speedup(benchmark.measure, over, of=name) for cell in cells])
                for over in ("ours", "peers")
            )
            rows.append([benchmark.title, f"`{name}`", *spreads])
    return table(["Work", "Contender", "Speed-up over `ours`", "Over the best peer"], rows)


def _spread(speedups: Iterable[float | None]) -> str:
    if not (known := list(filter(None, speedups))):
        return ""
    return f"{statistics.geometric_mean(known):.2f}x ({min(known):.2f} to {max(known):.2f})"


def losses(measured: Measured) -> str:
    """A line for each benchmark and each peer that beats us in it, with the worst cell first."""
    lost = defaultdict(list)
    for benchmark, cells in measured:
        measure = benchmark.measure
        for cell in sorted(counted(cells, measure), key=lambda cell: cell.speedup(measure)):
            if (gain := cell.speedup(measure)) < LOSS:
                peer = PEERS[library(cell.best("peers", measure).contender)]
                lost[benchmark.title, peer].append(f"`{cell.label}` {gain:.2f}x")
    lines = (
        f"- **{title}**, to {peer}: {', '.join(notes)}." for (title, peer), notes in lost.items()
    )
    return "\n".join(lines)


def failures(measured: Measured) -> str:
    """Who failed and why, the speed-up in the cells that this kept out, and who was not built."""
    lines = []
    for benchmark, cells in measured:
        reasons = defaultdict(list)
        for result in (r for cell in cells for r in cell.results if r.status == "failed"):
            reasons[result.contender].append(result.reason.replace("`", "'"))
        notes = [f"`{name}` failed in {len(why)}: `{why[0]}`." for name, why in reasons.items()]
        gains = (cell.speedup(benchmark.measure) for cell in cells if not cell.is_fair)
        if apart := [gain for gain in gains if gain and gain >= 1]:
            mean = ratio(statistics.geometric_mean(apart))
            notes.append(f"Left out of the mean: {len(apart)}, at {mean} over the other peers.")
        unbuilt = Counter(r.contender for c in cells for r in c.results if r.reason == NOT_BUILT)
        notes += [f"`{name}` was not built for {count}." for name, count in unbuilt.items()]
        if notes:
            lines.append(f"- **{benchmark.title}**, of {len(cells)} cells. {' '.join(notes)}")
    return "\n".join(lines)


def full_table(benchmark: Benchmark, cells: Sequence[Cell]) -> str:
    """A row for each contender in each cell, as nvbench prints them."""
    rows = []
    for cell in cells:
        best = cell.time("peers", benchmark.measure)
        for result in cell.results:
            times = [duration(result.times[m].us) if m in result.times else "" for m in MEASURES]
            figures = [""] * 6
            if (main := result.times.get(benchmark.measure)) and main.us > 0:
                figures[:3] = main.samples, f"{main.noise:.1%}", ratio(best and best / main.us)
            if graph := result.times.get("graph"):
                rate, flop_rate = result.bytes / graph.us / 1e3, result.flops / graph.us / 1e6
                share = rate / float(cell.setup["peak GB/s"])
                figures[3:] = f"{rate:.0f}", f"{share:.0%}", f"{flop_rate:.1f}" * bool(flop_rate)
            note = f"{result.status}: {result.reason}" if result.reason else ""
            rows.append([cell.label, result.contender, *times, *figures, note])
    figures = ["Samples", "Noise", "Speed-up", "GB/s", "Of peak", "TFLOP/s"]
    return table(["Cell", "Contender", *map(str.capitalize, MEASURES.values()), *figures, ""], rows)
