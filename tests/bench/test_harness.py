"""The benchmark harness from its command line to its page, on a simulated GPU."""

import json
import multiprocessing
import os
import re
import time
import weakref
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import __main__ as command
from benchmarks import compare_nvbench, load
from benchmarks.harness import measure, report, runner
from benchmarks.harness.pool import Pool, PoolExhausted
from benchmarks.harness.results import Cell, Result, Timing, read_csv, write_csv
from benchmarks.harness.spec import Benchmark, Contender, select
from benchmarks.peers import flashinfer_modules
from tests.support.simulated_gpu import BYTES_PER_MS, LAUNCH_MS, SimulatedGpu

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
CPU = torch.device("cpu")
PRODUCT_WIDTH = 128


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
    """Workers are forked, so that they inherit the simulation."""
    gpu, threads = SimulatedGpu(monkeypatch), torch.get_num_threads()
    monkeypatch.setattr(runner, "PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    monkeypatch.setattr(measure, "DEVICE", CPU)
    monkeypatch.setattr(measure, "POOL_BYTES", 1 << 20)
    monkeypatch.setattr(measure, "PRODUCT_WIDTH", PRODUCT_WIDTH)
    monkeypatch.setattr(measure, "F", SimpleNamespace(linear=lambda x, weight: gpu.read(weight)))
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    yield gpu
    torch.set_num_threads(threads)


@pytest.fixture
def run(gpu, tmp_path, monkeypatch):
    def run(benchmark, *arguments, status=0):
        monkeypatch.setattr(command, "load", lambda modules: [benchmark])
        assert command.main(["--results", str(tmp_path), *arguments]) == status
        return read_csv(tmp_path / "toy.csv")

    return run


def reader(gpu, name, size, slowness, factor=2):
    def call(x):
        gpu.read(x, slowness)
        return factor * x

    return Contender(name, Doubling(size), lambda x: lambda: call(x))


def raising(name, error):
    def bind(x):
        raise error

    return Contender(name, Doubling(512), bind)


def toy(gpu, others=lambda size, kind: [], measure="graph"):
    def contenders(size, kind):
        rivals = {"ours": 2, "floor_read": 1, "torch": 8, "fa3": 4 if kind == "won" else 1}
        return [reader(gpu, name, size, n) for name, n in rivals.items()] + others(size, kind)

    axes = {"size": [4096, 8192], "kind": ["won", "lost"]}
    return Benchmark("toy", "Toy", axes, contenders, measure)


def alone(*contenders, measure="graph"):
    return Benchmark("toy", "Toy", {"n": [1]}, lambda n: list(contenders), measure)


def statuses(cells, name):
    return [r.status for cell in cells for r in cell.results if r.contender == name]


def test_every_gpu_measure_is_cold_and_the_products_are_taken_off(gpu, run, capsys):
    cells = run(toy(gpu, measure="between"))
    for cell, size in zip(cells, [4096, 4096, 8192, 8192], strict=True):
        cold_read_us = 1e3 * (size / BYTES_PER_MS + LAUNCH_MS)
        for name in ("between", "graph", "isolated"):
            assert cell.time("floor", name) == pytest.approx(cold_read_us, rel=0.06)
        assert cell.time("products", "between") > 1e3 * 2 * PRODUCT_WIDTH**2 / BYTES_PER_MS
    printed = capsys.readouterr().out
    assert "| Toy | 4 | between products | 1.00x | **0.50x** | 1.00x |" in printed
    assert "| FlashAttention-3, PyTorch |" in printed
    assert "**Toy**, to FlashAttention-3: `size=" in printed


def test_between_products_a_call_cannot_reuse_what_the_last_one_left_in_l2(gpu, run):
    table = torch.ones(4096)
    shared = Contender("ours", Doubling(512), lambda x: lambda: gpu.read(table) or 2 * x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measure, "PRODUCT_WIDTH", 2 * PRODUCT_WIDTH)
        (cell,) = run(alone(shared, measure="between"))
    assert cell.time("ours", "between") > 10 * cell.time("ours", "graph")


def test_bad_peers_are_listed_and_never_the_best(gpu, run, tmp_path):
    missing = raising("flashinfer", ModuleNotFoundError("no module"))
    bad = [
        reader(gpu, "triton", 512, 1, factor=3),
        reader(gpu, "triton_nan", 512, 1, factor=torch.nan),
        missing,
        replace(missing, name="flashinfer_tc", skip_reason='a | "b", c'),
    ]
    cells = run(toy(gpu, lambda *_: bad), "--md", str(tmp_path / "toy.md"))
    assert {cell.best("peers", "graph").contender for cell in cells} == {"fa3"}
    assert [statuses(cells, c.name)[0] for c in bad] == ["failed", "failed", "skipped", "skipped"]
    assert cells[0].results[-1].reason == bad[-1].skip_reason
    text = (tmp_path / "toy.md").read_text(encoding="utf-8")
    assert "`triton` failed in 4: `ValueError: the relative error is 0.5" in text
    assert 'skipped: a \\| "b", c |' in text


def test_a_prebuilt_run_compiles_no_module_and_shows_who_lacks_one(gpu, run, monkeypatch, capsys):
    def peer(size, kind):
        needs = flashinfer_modules.build, "built", kind
        return [replace(reader(gpu, "flashinfer", size, 1), needs=needs)]

    builds = []
    monkeypatch.setattr(flashinfer_modules, "build", lambda *arguments: builds.append(arguments))
    monkeypatch.setattr(flashinfer_modules, "lacks", lambda module, capability: module == "lost")
    assert statuses(run(toy(gpu, peer), "--prebuilt"), "flashinfer") == ["ok", "skipped"] * 2
    assert not builds and "`flashinfer` was not built for 2." in capsys.readouterr().out


def cell_of(label="n=1", **times):
    """A time of None is a failure, and a double underscore in a name is a colon."""
    results = [Result(name.replace("__", ":")) for name in times]
    for result, us in zip(results, times.values(), strict=True):
        result.times = {"graph": Timing(us, 0, 3)} if us else {}
        result.status, result.reason = ("ok", "") if us else ("failed", "it crashed")
    return Cell(label, {"GPU": "H100", "date": "today"}, results)


def test_a_failed_peer_can_lower_the_mean_but_never_raise_it():
    even, hollow = cell_of(ours=1, fa3=1), cell_of(ours=1, fa3=None, torch=9)
    lost, one_option = cell_of(ours=4, fa3=None, torch=1), cell_of(ours=1, fa3=4, fa3__split=None)
    assert report.mean_speedup([even, hollow], "graph") == 1
    assert report.mean_speedup([even, lost], "graph") == pytest.approx(0.5)
    assert report.mean_speedup([even, one_option], "graph") == pytest.approx(2)
    measured = [(replace(alone(), axes={"n": [1, 2, 3]}), [even, hollow, lost])]
    assert "| 2 of 3 |" in report.summary(measured)
    assert "| FlashAttention-3 (1), PyTorch (1) |" in report.summary(measured)
    assert "Left out of the mean: 1, at 9.00x" in report.failures(measured)


def test_our_other_contenders_stay_out_of_the_mean_and_get_rows_of_their_own():
    cells = [cell_of(ours=4, ours_easier=us, fa3=8) for us in (1, 4)]
    assert report.mean_speedup(cells, "graph") == 2
    row = "| Toy | `ours_easier` | 2.00x (1.00 to 4.00) | 4.00x (2.00 to 8.00) |"
    assert report.our_others([(alone(), cells)]).endswith(row)


def test_a_difference_below_zero_is_no_speedup():
    assert report.mean_speedup([cell_of(ours=-0.1, fa3=1), cell_of(ours=1, fa3=2)], "graph") == 2


def test_our_own_failure_fails_the_run(run):
    assert statuses(run(alone(raising("ours", ImportError("no"))), status=1), "ours") == ["failed"]


def ruin_cuda():
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access")

    torch.cuda.synchronize = fail


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(ruin_cuda, "illegal"), (lambda: os._exit(1), "crashed"), (lambda: time.sleep(99), "hung")],
)
def test_a_fault_costs_only_its_contender_in_its_cell(fault, reason, gpu, run, monkeypatch):
    def faulty(size, kind):
        bad = (size, kind) == (4096, "lost")
        return [Contender("triton", Doubling(512), lambda x: lambda: bad and fault() or 2 * x)]

    monkeypatch.setattr(runner, "SILENT_SECONDS", 5 if reason == "hung" else 60)
    cells = run(toy(gpu, faulty))
    assert statuses(cells, "triton") == ["ok", "failed", "ok", "ok"]
    assert reason in cells[1].results[-1].reason and all(c.speedup("graph") for c in cells)


def test_a_contender_that_keeps_crashing_is_left_out(gpu, run):
    crashing = Contender("triton", Doubling(512), lambda x: os._exit(1))
    reasons = [cell.results[-1].reason for cell in run(toy(gpu, lambda *_: [crashing]))]
    assert ["earlier" in reason for reason in reasons] == [False, False, True, True]


def test_a_crash_that_is_nobodys_loses_one_cell(gpu, run):
    parent = os.getpid()

    def crash_once(*axes):
        return os._exit(1) if os.getpid() != parent and axes == (8192, "won") else []

    assert statuses(run(toy(gpu, crash_once), status=1), "ours") == ["ok", "ok", "failed", "ok"]


def test_a_timeout_keeps_the_finished_cells(gpu, run):
    slow = Contender("triton", Doubling(512), lambda x: time.sleep(99))
    cells = run(toy(gpu, lambda size, _: [slow] * (size > 4096)), "--timeout", "6", status=1)
    assert len(cells) == 2 and not multiprocessing.active_children()


def test_selection_and_nvbenchs_json(gpu, run, tmp_path):
    switches = ["--peers", "floor", "--min-samples", "17", "--json", str(tmp_path / "a b.json")]
    (cell,) = run(toy(gpu), "-a", "size[pow2]=[13]", "-a", "kind=won", *switches)
    assert [(r.contender, r.times["graph"].samples) for r in cell.results] == [
        ("ours", 17),
        ("floor_read", 17),
    ]
    (benchmark,) = json.loads((tmp_path / "a b.json").read_text())["benchmarks"]
    assert [axis["name"] for axis in benchmark["axes"]] == ["size", "kind", "contender"]
    summaries = {s["tag"]: s["data"][0]["value"] for s in benchmark["states"][0]["summaries"]}
    seconds = float(summaries["nv/cold/time/gpu/mean"])
    assert seconds == pytest.approx(cell.time("ours", "isolated") / 1e6)


def test_the_host_and_build_measures(gpu, run):
    (host,) = run(alone(reader(gpu, "ours", 512, 1), measure="host"))
    assert host.results[0].times["host"].samples == measure.HOST_SAMPLES
    seconds = Contender("ours", Doubling(512), lambda x: lambda: [3.0, 1.0, 2.0])
    assert run(alone(seconds, measure="build"))[0].time("ours", "build") == 2e6


def test_a_graph_outlives_nothing_that_its_calls_own(gpu):
    owned, alive = [], []

    def bind(x):
        plan = torch.ones(1)
        owned.append(weakref.ref(plan))
        return lambda: gpu.read(x) or 2 * plan * x

    def announce(name):
        if name is None:
            alive.append(all(plan() is not None for plan in owned))

    contenders = [Contender(name, Doubling(512), bind) for name in ("ours", "torch")]
    measure.Session(3, announce).measure("between", contenders)
    assert alive == [True] * 3


@pytest.fixture
def publish(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    page = tmp_path / "page.md"
    page.write_text(
        "".join(f"<!-- begin {name} -->stale<!-- end -->\n" for name in publish.render([]))
    )
    monkeypatch.setattr(publish, "PAGE", page)
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results")
    return publish


def made_up_run(folder, names, peer_us, most_cells=None):
    folder.mkdir()
    for benchmark in (b for b in load() if b.name in names):
        labels = list(benchmark.cells())[:most_cells]
        cells = [cell_of(label, ours=10, flashinfer=peer_us) for label in labels]
        for result in (r for cell in cells for r in cell.results):
            result.flops, result.times = 10**9, {benchmark.measure: result.times["graph"]}
        write_csv(folder / f"{benchmark.name}.csv", cells)
    return str(folder)


def test_the_page_is_rendered_from_several_partial_runs_and_again_from_its_data(publish, tmp_path):
    names = ["decode", "paged_decode", "prefill", "build_time"]
    first = made_up_run(tmp_path / "first", names, peer_us=20, most_cells=4)
    second = made_up_run(tmp_path / "second", ["decode"], peer_us=5, most_cells=1)
    publish.main([first, second])
    text = publish.PAGE.read_text(encoding="utf-8")
    assert "| Decode | 4 of 12 | between products | 1.41x | **0.50x** |" in text
    assert "to FlashInfer: `kv_heads=32 kv_len=64` 0.50x." in text and "- `first_call`: " in text
    assert "stale" not in text
    for draw in publish.PLOTS:
        assert f"(plots/{draw.__name__}.png)" in text
        assert (tmp_path / f"plots/{draw.__name__}.png").stat().st_size > 0
    publish.main([])
    assert publish.PAGE.read_text(encoding="utf-8") == text


@pytest.mark.parametrize("content", [None, "", "a,b\n1,2\n"])
def test_a_folder_without_results_leaves_the_page_alone(content, publish, tmp_path):
    before = publish.PAGE.read_bytes()
    if content is not None:
        (tmp_path / "decode.csv").write_text(content)
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path)])
    assert publish.PAGE.read_bytes() == before


TWO = [
    Benchmark("a", "", {"n": [1], "kind": ["x", "y"]}, list),
    Benchmark("b", "", {"n": [2]}, list, optional=True),
]


def test_an_optional_benchmark_runs_only_by_name():
    assert select(TWO, []) == TWO[:1] and select(TWO, [("-b", "b")]) == TWO[1:]


def test_an_axis_applies_to_the_benchmark_before_it_or_to_all():
    options = [("-a", "n=[4, 5]"), ("-b", "1"), ("-a", "n[pow2]=[1:5:2]"), ("-b", "a")]
    assert [(b.name, b.axes["n"]) for b in select(TWO, options)] == [
        ("b", [2, 8, 32]),
        ("a", [4, 5]),
    ]


@pytest.mark.parametrize(
    "arguments",
    ["-b c", "-a m=1", "-a n", "-a n=[]", "-a n=x", "-a n=[5:1]", "-a kind=z", "-b b -a kind=x"]
    + ["--peers nobody", "--min-samples 0", "--timeout 0", "nothing", "--json no/such/folder.json"],
)
def test_bad_command_lines_are_usage_errors(arguments, monkeypatch):
    monkeypatch.setattr(command, "load", lambda modules: TWO)
    with pytest.raises(SystemExit) as exit:
        command.main(["--list", *arguments.split()])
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
    monkeypatch.setattr(compare_nvbench, "DEVICE", CPU)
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

    benchmarks = [Benchmark("toy", "", {"n": [1, 2]}, contenders)]
    assert runner.build(benchmarks, ["fa3"], 90) and not runner.build(benchmarks, ["torch"], 90)
    assert requests == [({1, 2}, 90), ({1, 2, 3}, 90)]


def test_the_page_has_a_place_for_each_generated_part():
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    places = re.findall(r"<!-- begin (\w+) -->", publish.PAGE.read_text(encoding="utf-8"))
    assert sorted(places) == sorted(publish.render([]))
