"""The benchmark harness from its command line to its files, on a simulated GPU."""

import csv
import json
import re
import subprocess
import time
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_gpu import BYTES_PER_MS, SimulatedGpu

from benchmarks import __main__ as runner
from benchmarks import compare_nvbench
from benchmarks.harness import cli, measure, report
from benchmarks.harness.pool import Pool, PoolExhausted
from benchmarks.harness.results import read_json
from benchmarks.harness.spec import Benchmark, Contender, select

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Doubling:
    bytes: int
    flops: int = 1000

    def inputs(self, pool):
        return (pool.take((self.bytes // 4,), torch.float32),)

    def error(self, inputs, call):
        return measure.relative_error(call(), 2 * inputs[0])


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(cli, "DEVICE", CPU)
    monkeypatch.setattr(cli, "_describe_software", lambda: {"torch": "any"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(measure, "POOL_BYTES", 1 << 20)
    return SimulatedGpu(monkeypatch)


def reader(gpu, name, size, slowness, factor=2):
    def call(x):
        gpu.read(x, slowness)
        return factor * x

    return Contender(name, Doubling(size), lambda x: lambda: call(x))


def raising(name, error):
    def bind(x):
        raise error

    return Contender(name, Doubling(512), bind)


def toy(gpu, *others):
    def contenders(size, kind):
        rivals = {"ours": 2, "floor_read": 1, "torch": 8, "fa3": 4 if kind == "won" else 1}
        return [reader(gpu, name, size, slowness) for name, slowness in rivals.items()] + [*others]

    axes = {"size": [4096, 8192], "kind": ["won", "lost"]}
    return [Benchmark("toy", axes, contenders, along="size", group=lambda size, kind: kind)]


def run(benchmarks, tmp_path, *arguments, status=0):
    path = tmp_path / "bench_toy.json"
    assert cli.main(benchmarks, ["--json", str(path), *arguments]) == status
    return read_json([path])[0]


def test_both_measures_are_cold_and_the_summary_finds_the_loss(gpu, tmp_path):
    result = run(toy(gpu), tmp_path)
    for cell in result.cells:
        for name in ("graph", "isolated"):
            cold_read = cell.axes["size"] / BYTES_PER_MS / 1e3
            assert cell.time("floor", name) == pytest.approx(cold_read, rel=0.06)
        assert {r.times["graph"].calls_per_sample for r in cell.results} == {32}
    rows = {line.split(" | ")[0]: line for line in report.summary(result).splitlines()}
    assert "| 4/4 | 1.00x | 0.50x (size=" in rows["| all"] and "kind=lost" in rows["| all"]
    assert "| 2/2 | 2.00x |" in rows["| won"]
    assert "**0.50x**" in report.cell_tables(result)


def test_bad_peers_are_visible_skips_and_never_the_best(gpu, tmp_path):
    wrong = reader(gpu, "triton", 512, 1, factor=3)
    not_a_number = reader(gpu, "triton_nan", 512, 1, factor=torch.nan)
    missing = raising("flashinfer", ModuleNotFoundError("no module"))
    unable = replace(missing, name="flashinfer_tc", skip_reason="a | b")
    markdown = tmp_path / "toy.md"
    result = run(toy(gpu, wrong, not_a_number, missing, unable), tmp_path, "--md", str(markdown))
    assert {cell.best("peer", "graph").contender for cell in result.cells} == {"fa3"}
    text = markdown.read_text(encoding="utf-8")
    assert "**Failed** in 4 cell(s), triton: `ValueError: wrong result" in text
    assert "**Failed** in 4 cell(s), triton_nan" in text
    assert "Skipped in 4 cell(s), flashinfer: `ModuleNotFoundError" in text and "a \\| b |" in text


def test_our_own_failure_fails_the_run(gpu, tmp_path):
    broken = [Benchmark("toy", {"n": [1]}, lambda n: [raising("ours", ImportError("no"))])]
    assert "| 0/1 |" in report.summary(run(broken, tmp_path, status=cli.OURS_FAILED))


def test_a_run_resumes_after_a_cuda_error_without_its_culprit(gpu, tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access")

    with monkeypatch.context() as patch:
        fault = Contender(
            "triton",
            Doubling(512),
            lambda x: lambda: patch.setattr(torch.cuda, "synchronize", fail) or x,
        )
        assert len(run(toy(gpu, fault), tmp_path, status=cli.CUDA_BROKE).cells) == 1
    first, *rest = run(toy(gpu, fault), tmp_path, "--resume").cells
    assert all(result.skip_reason for result in first.results) and len(rest) == 3
    assert all(
        c.time("ours", "graph") and "earlier cell" in c.results[-1].skip_reason for c in rest
    )


def test_switches_and_csv(gpu, tmp_path):
    table = tmp_path / "a b.csv"
    switches = ["--peers", "floor", "--no-isolated", "--min-samples", "11", "--csv", str(table)]
    run(toy(gpu), tmp_path, "-a", "size[pow2]=[13]", "-a", "kind=won", *switches)
    ours, floor = csv.DictReader(table.read_text().splitlines())
    assert (ours["size"], ours["samples"], ours["isolated_time"]) == ("8192", "11", "")
    assert float(floor["share_of_peak"]) == pytest.approx(1, rel=0.03)


def test_host_and_self_timed_clocks(gpu, tmp_path):
    host = run([replace(toy(gpu)[0], clock="host")], tmp_path, "-a", "size=512", "--peers", "none")
    assert host.cells[0].results[0].times["host"].calls_per_sample == measure.HOST_BURST
    seconds = Contender("ours", Doubling(512), lambda x: lambda: [3.0, 1.0, 2.0])
    own = run([Benchmark("toy", {"n": [1]}, lambda n: [seconds], clock="self")], tmp_path)
    assert own.cells[0].time("ours", "host") == 2 and "| 2.00 |" in report.cell_tables(own)


def test_the_wall_clock_divides_a_sample_by_its_calls(gpu, tmp_path):
    def bind(x):
        return lambda: time.sleep(0.08) or 2 * x

    eight = Contender("ours", Doubling(512), bind, calls=8)
    wall = run([Benchmark("toy", {"n": [1]}, lambda n: [eight], clock="wall")], tmp_path)
    assert 0.01 <= wall.cells[0].time("ours", "host") < 0.08
    assert report.cell_tables(wall).startswith("ms a call")


def test_a_survey_lists_only_its_five_worst_cells(gpu, tmp_path):
    def contenders(n):
        return [reader(gpu, "ours", 512, 1 + n * 7 % 33), reader(gpu, "fa3", 512, 1)]

    survey = run([Benchmark("toy", {"n": range(33)}, contenders)], tmp_path, "--no-isolated")
    listed = [int(n) for n in re.findall(r"^\| (\d+) \|", report.summary(survey), re.MULTILINE)]
    assert [n * 7 % 33 for n in listed] == [32, 31, 30, 29, 28] and not report.cell_tables(survey)


def test_a_graph_outlives_nothing_that_its_calls_own(gpu, tmp_path):
    owned, lost = [], []

    def bind(x):
        plan = torch.ones(1)
        owned.append(weakref.ref(plan))
        return lambda: gpu.read(x) or 2 * plan * x

    def watch(x):
        lost.extend(plan for plan in owned if plan() is None)
        return reader(gpu, "fa3", 512, 1).bind(x)

    makers = {"ours": bind, "torch": bind, "fa3": watch}
    contenders = [Contender(name, Doubling(512), make) for name, make in makers.items()]
    run([Benchmark("toy", {"n": [1]}, lambda n: contenders)], tmp_path)
    assert len(owned) > 4 and not lost


def test_json_has_what_nvbench_compare_reads(gpu, tmp_path):
    run(toy(gpu), tmp_path)
    root = json.loads((tmp_path / "bench_toy.json").read_text())
    assert root["meta"]["version"]["json"]["string"] == "1.0.0"
    (benchmark,) = root["benchmarks"]
    assert benchmark["devices"] == [device["id"] for device in root["devices"]]
    assert [axis["name"] for axis in benchmark["axes"]] == ["size", "kind", "contender"]
    assert len({state["name"] for state in benchmark["states"]}) == 16
    summaries = {s["tag"]: s["data"][0] for s in benchmark["states"][0]["summaries"]}
    for tag in ("nv/cold/time/gpu/mean", "nv/cold/time/gpu/stdev/relative"):
        assert summaries[tag]["type"] == "float64" and float(summaries[tag]["value"]) >= 0


def test_rendering_replaces_only_the_sections_that_were_run(gpu, tmp_path):
    pytest.importorskip("matplotlib")
    run(toy(gpu), tmp_path, "-a", "size=[512:8704:512]")
    page = tmp_path / "page.md"
    other = "<!-- begin other -->kept<!-- end -->"
    page.write_text(f"Prose\n<!-- begin toy -->stale<!-- end -->\n{other}")
    render = ["--render", str(tmp_path), "--page", str(page)]
    assert runner.main(render) == 0
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Prose") and text.endswith(other) and "stale" not in text
    assert text.count("x, +") + text.count("x**, +") == 2 * 34
    assert (tmp_path / "plots/toy.png").stat().st_size > 0
    assert runner.main(render) == 0 and page.read_text(encoding="utf-8") == text
    page.write_text(other)
    with pytest.raises(SystemExit, match="has no section"):
        runner.main(render)
    assert page.read_text() == other


def test_the_runner_resumes_a_broken_script_and_outlives_a_hung_one(gpu, tmp_path, monkeypatch):
    started = []

    def call(command, **options):
        started.append(command[2].removeprefix("benchmarks.bench_"))
        if started[-1] == "norm":
            raise subprocess.TimeoutExpired(command, 1)
        return cli.CUDA_BROKE if started == ["decode"] else 0

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(cli, "build", lambda *_: None)
    unwritten = ["--page", str(tmp_path / "absent.md")]
    assert runner.main(["host", "decode", "norm", "--results", str(tmp_path), *unwritten]) == 1
    assert started == ["decode", "decode", "norm", "host"]


TWO = [Benchmark("a", {"n": [1], "kind": ["x", "y"]}, list), Benchmark("b", {"n": [2]}, list)]


def test_an_axis_applies_to_the_benchmark_before_it_or_to_all():
    options = [("-a", "n=[4, 5]"), ("-b", "1"), ("-a", "n[pow2]=[1:5:2]"), ("-b", "a")]
    assert [(b.name, b.axes["n"]) for b in select(TWO, options)] == [
        ("b", [2, 8, 32]),
        ("a", [4, 5]),
    ]


@pytest.mark.parametrize(
    "arguments",
    ["-b c", "-a m=1", "-a n", "-a n=[]", "-a n=x", "-a n=[5:1]", "-a kind=z", "-b b -a kind=x"]
    + ["--peers nobody", "--min-samples 0", "--resume", "--json no/such/folder.json"],
)
def test_bad_command_lines_are_usage_errors(arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main(TWO, ["--list", *arguments.split()])
    assert exit.value.code == 2


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 20000))
def test_input_sets_never_share_a_cache_line(words):
    pool = Pool(CPU, 1 << 16)
    if 4 * words > 1 << 16:
        with pytest.raises(PoolExhausted):
            pool.input_sets(Doubling(4 * words), 8)
        return
    starts = [x.storage_offset() for (x,) in pool.input_sets(Doubling(4 * words), 8)]
    assert all(start % 128 == 0 for start in starts) and 1 <= len(starts) <= 8
    assert all(after - before >= words for before, after in zip(starts, starts[1:], strict=False))


def test_the_comparison_with_nvbench(gpu, monkeypatch, capsys):
    def state(size, seconds):
        median = {"tag": "nv/cold/time/gpu/median", "data": [{"name": "value", "value": seconds}]}
        axes = [{"name": "size", "type": "int64", "value": str(size)}]
        return {"is_skipped": False, "axis_values": axes, "summaries": [median]}

    dirty = []

    def flush_by_writing(tensor):
        gpu.read(tensor)
        dirty.append(tensor)

    def kernel(x):
        gpu.read(x, slowness=2 if dirty else 1)
        dirty.clear()

    def grid(size):
        return [Contender("ours", Doubling(size), lambda x: lambda: kernel(x))]

    # These agree after both flushes, after the one that writes, and after the clean one.
    states = [state(512, "1e-6"), state(32768, "70e-6"), state(32768, "35e-6")]
    times = compare_nvbench.nvbench_times({"benchmarks": [{"states": states}]})
    monkeypatch.setattr(torch.Tensor, "zero_", flush_by_writing)
    monkeypatch.setattr(compare_nvbench, "POOL_BYTES", 1 << 20)
    monkeypatch.setattr(compare_nvbench, "grid", grid)
    assert compare_nvbench.compare(times[:2])
    assert "of 2 cells: 1 with our flush, 2 with one like nvbench's" in capsys.readouterr().out
    assert not compare_nvbench.compare(times[::2])
    assert "of 2 cells: 2 with our flush, 1 with one like nvbench's" in capsys.readouterr().out


def test_each_builder_runs_once_and_only_a_real_failure_counts():
    requests = []

    def builder(items, capability):
        requests.append((items, capability))
        if 3 in items:
            raise RuntimeError("nvcc failed")

    def absent(items, capability):
        raise ModuleNotFoundError("no peer")

    def contenders(n):
        ours = Contender("ours", Doubling(4), list, needs=(builder, n))
        return [
            ours,
            replace(ours, name="fa3", needs=(absent, n)),
            replace(ours, name="torch", needs=(builder, 3)),
        ]

    benchmarks = [Benchmark("toy", {"n": [1, 2]}, contenders)]
    assert cli.build(benchmarks, ["fa3"], 90) and not cli.build(benchmarks, ["torch"], 90)
    assert requests == [({1, 2}, 90), ({1, 2, 3}, 90)]
