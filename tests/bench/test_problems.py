"""The benchmarks' cells and checks, with real arithmetic at tiny sizes."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import batch, build_time, host, interfaces, load, norm, ours, survey
from benchmarks.harness import measure
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.harness.pool import Pool
from benchmarks.harness.results import read_csv
from benchmarks.problems import mla
from benchmarks.problems.attention import Attention
from benchmarks.problems.batch import RAGGED, TABLE_KEYS, Batch, Requests, decoding
from benchmarks.problems.cascade import SharedPrefix
from benchmarks.problems.norm import Norm

BENCHMARKS = {benchmark.name: benchmark for benchmark in load()}
SMALL = Attention(70, heads=4, kv_heads=2, head_dims=(64, 64))
PLAIN = [
    SMALL,
    replace(SMALL, layout="HND", dtype="fp16"),
    replace(SMALL, queries=1),
    replace(SMALL, queries=70, causal=True),
    replace(SMALL, queries=21, causal=True, layout="HND"),
    replace(SMALL, queries=21),
]
WITH_OPTIONS = [
    replace(SMALL, rope=True, kv_dtype="e5m2"),
    replace(SMALL, window=9),
    replace(SMALL, queries=21, mask=True),
    replace(SMALL, queries=21, rope=True),
    replace(SMALL, queries=21, causal=True, rope=True, window=9),
]
FP8 = replace(SMALL, queries=21, causal=True, fp8=True)
FORM = Attention(0, heads=8, kv_heads=2)
DECODE = decoding(70, 1, 33, 16)
PREFILL = Requests((70, 21, 33), (30, 21, 2))
BATCHES = [
    Batch(DECODE, FORM),
    Batch(replace(DECODE, page_size=1), replace(FORM, kv_dtype="e4m3")),
    Batch(DECODE, replace(FORM, layout="HND")),
    Batch(DECODE, replace(FORM, window=9)),
    Batch(DECODE, replace(FORM, window=9, sinks=True)),
    Batch(PREFILL, FORM),
    Batch(DECODE.padded(3), FORM),
    Batch(replace(PREFILL, page_size=1).padded(3), replace(FORM, kv_dtype="e4m3", window=9)),
    Batch(PREFILL, replace(FORM, fp8=True)),
    Batch(replace(PREFILL, page_size=RAGGED), FORM),
]
PADDED = Batch(decoding(70, 5).padded(2), FORM)
SHARED = SharedPrefix.of(3, 48, 21, form=FORM)
LATENT = [
    mla.Absorbed.of(replace(DECODE, page_size=64), 8),
    mla.Absorbed.of(decoding(70, 2, tokens=2, page_size=64), 8),
]
EXPANDED = [mla.expanded(2, 21, 2, fp8) for fp8 in (False, True)]
POOL = Pool(torch.device("cpu"), 1 << 24)


def error_of(contender, spoil=lambda result: result, pool=POOL):
    (inputs,) = pool.input_sets(contender.problem, 1)
    call = contender.bind(*inputs)
    return contender.problem.error(inputs, lambda: spoil(contender.as_ours(call())))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_cell_reaches_a_worker_with_distinct_contenders_and_kernels_that_exist(name):
    benchmark, selections = pickle.loads(pickle.dumps(BENCHMARKS[name])), set()
    for axes in benchmark.cells().values():
        own, *others = benchmark.contenders(**axes)
        assert own.name == "ours" and len({"ours", *(c.name for c in others)}) == 1 + len(others)
        selections.update((own.needs or ())[1:])
    assert all(replace(each, capabilities=[90]).variants() for each in selections)


@pytest.mark.parametrize("problem", [*PLAIN, *WITH_OPTIONS, FP8])
def test_the_attention_check_passes_us_and_catches_swapped_heads(problem):
    assert error_of(ours.single(problem)) < 0.01
    assert error_of(ours.single(problem), lambda out: out.flip(-2)) > LARGEST_ERROR


@pytest.mark.parametrize(
    "own",
    [
        *map(ours.batch, BATCHES),
        ours.cascade(SHARED),
        *batch.invariant(Batch(PREFILL, FORM)),
        *map(ours.absorbed, LATENT),
        *map(ours.expanded, EXPANDED),
    ],
)
def test_the_batch_check_passes_us_and_catches_shifted_rows(own):
    assert error_of(own) < 0.01
    assert error_of(own, lambda out: out.roll(1, 0)) > LARGEST_ERROR


def test_the_check_catches_ignored_sinks():
    problem = Batch(decoding(2048), replace(FORM, sinks=True))
    without = ours.batch(Batch(problem.requests, FORM)).bind

    def bind(q, k, v, metadata):
        return without(q, k, v, {name: x for name, x in metadata.items() if name != "sinks"})

    assert error_of(replace(ours.batch(problem), bind=bind)) > LARGEST_ERROR


def test_each_call_has_its_own_wide_table_of_shuffled_pages():
    first, second = (inputs[-1] for inputs in POOL.input_sets(PADDED, 2))
    pages = first["page_indices"].tolist()
    assert pages != sorted(pages) == list(range(6))
    assert first["block_tables"].shape == (4, TABLE_KEYS // 16)
    assert all(first[name].data_ptr() != second[name].data_ptr() for name in first)


def test_counts_leave_out_padding_and_hidden_keys_and_read_the_latent_once():
    assert replace(SMALL, keys=5000, window=69).bytes == SMALL.bytes == 2 * 64 * (2 * 4 + 4 * 70)
    assert PADDED.bytes == 2 * 128 * (2 * 2 * 8 + 2 * 75 * 2)
    assert SHARED.bytes == 2 * 128 * (2 * 3 * 8 + 2 * (48 + 3 * 21) * 2)
    assert LATENT[0].bytes == 2 * (120 * 576 + 4 * 8 * (576 + 512))
    assert LATENT[0].flops == 2 * 120 * 8 * (576 + 512)


@pytest.mark.parametrize("form", ["rmsnorm", "fused_add_rmsnorm", *norm.OTHER_FORMS])
def test_the_norm_check_passes_us_and_catches_a_call_that_does_nothing(form):
    own = ours.norm(Norm(form, 70, 256))
    assert error_of(own) < LARGEST_ERROR
    idle = replace(own, bind=lambda *inputs: lambda: None)
    assert error_of(idle) > LARGEST_ERROR


def test_every_host_call_is_valid():
    for benchmark in host.BENCHMARKS:
        for axes in benchmark.cells().values():
            error = error_of(benchmark.contenders(**axes)[0])
            assert error is None if "plan" in axes["call"] else error < LARGEST_ERROR, axes


def test_build_stages_run_in_fresh_processes(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text(
        "import os, pathlib, time\n"
        "built = pathlib.Path(os.environ['SLOW_CACHE'], 'built')\n"
        "def single_decode_with_kv_cache(q, k, v):\n"
        "    time.sleep(0 if built.exists() else 1)\n"
        "    built.touch()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(measure, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(build_time, "CACHED_SAMPLES", 1)
    monkeypatch.setitem(
        build_time.LIBRARIES, "slow", ("slow_library", "SLOW_CACHE", ["first_call"])
    )
    seconds = build_time._samples("slow")
    assert seconds["first_call"][0] >= 1 > seconds[build_time.CACHED][0]


def test_the_survey_is_seeded_and_its_cells_can_be_selected():
    for benchmark in survey.BENCHMARKS:
        shapes = benchmark.axes["shape"]
        assert len(set(shapes)) == 50 and not any(set(shape) & set(",[]") for shape in shapes)
    assert list(survey.shapes.__wrapped__(survey.mla)) == survey.BENCHMARKS[-1].axes["shape"]


@pytest.mark.parametrize("operator", interfaces.OPERATORS)
def test_every_operator_compiles_as_the_benchmark_calls_it(operator, monkeypatch):
    def compile_quickly(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    monkeypatch.setattr(interfaces, "_compile", compile_quickly)
    (compiled,) = interfaces.through(operator, "compile")
    assert error_of(compiled) < 0.01


@pytest.mark.gpu
@pytest.mark.exclusive
def test_cells_run_on_the_gpu(tmp_path):
    cells = {"decode": "kv_heads=4 -a kv_len=1024", "paged_decode": "case=8x1024"}
    cells |= {"norm": "rows=32 -a width=4096", "host_norm": "call=rmsnorm+out"}
    peers = "floor" if shutil.which("nvcc") else "none"
    selection = " ".join(f"-b {name} -a {axes}" for name, axes in cells.items()).split()
    command = [sys.executable, "-m", "benchmarks", "--peers", peers, "--results", tmp_path]
    subprocess.run(command + selection, cwd=Path(__file__).parents[2], check=True)
    for name in cells:
        results = [r for cell in read_csv(tmp_path / f"{name}.csv") for r in cell.results]
        assert all(result.times[BENCHMARKS[name].measure].us > 0 for result in results), name
