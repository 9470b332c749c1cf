"""The engine benchmark's own arithmetic. tests/engines runs the engines."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import engine
from benchmarks.harness.results import Cell, Result, Timing
from benchmarks.problems import mini_sglang


def test_only_steady_steps_of_the_whole_batch_are_timed(monkeypatch):
    """This engine takes 1 s for a prefill and for its first and last steps, and 2 ms otherwise."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(mini_sglang, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setitem(sys.modules, "minisgl.core", SimpleNamespace(SamplingParams=dict))

    def generate(prompts, options):
        steady = [(0.002, 3)] * (options["max_tokens"] - 5)
        for seconds, count in [(1, 2), (1, 1), (1, 3), (1, 3), *steady, (1, 3), (1, 3)]:
            clock.now += seconds
            llm.send_result([0] * count)

    llm = SimpleNamespace(generate=generate, offline_send_result=len)
    assert mini_sglang.step_seconds(llm, [[0]] * 3) == pytest.approx([0.002] * mini_sglang.SAMPLES)
    with pytest.raises(RuntimeError, match="fewer than 4 requests"):
        mini_sglang.step_seconds(llm, [[0]] * 4)


def test_one_process_serves_all_cells_even_if_it_fails(monkeypatch):
    started = []

    def run(command, **_):
        started.append(command[-1])
        output = "a log\n" + json.dumps({"16 greedy": [1.0], "1 graph": [2.0]})
        return subprocess.CompletedProcess(command, command[-1] != "ours", output, "a\nreason\n")

    monkeypatch.setattr(engine, "subprocess", SimpleNamespace(run=run))
    engine._process.cache_clear()
    for cell, seconds in [((16, "greedy"), [1.0]), ((1,), [2.0])]:
        own, peer = engine.contenders("8B", *cell)
        assert own.bind()() == seconds
        with pytest.raises(RuntimeError, match="^reason$"):
            peer.bind()()
    engine._process.cache_clear()
    assert started == ["ours", "flashinfer"]


def test_the_table_has_tokens_a_second_and_the_graphs_time():
    def cell(label, **us):
        return Cell(
            label, {}, [Result(n, times={"engine": Timing(t, 0, 1)}) for n, t in us.items()]
        )

    steps = [cell("model=8B batch=16 sampling=greedy", ours=8000, flashinfer=10000)]
    graphs = [cell("model=8B batch=16", ours=7500)]
    table = engine.table([(engine.STEP, steps), (engine.STEP_GRAPH, graphs)])
    assert table.splitlines()[2:] == [
        "| Qwen3-8B | 1024 | 16 | greedy | 2000 (7.50) | 1600 | 1.25x |"
    ]
    assert engine.table([]) == ""
