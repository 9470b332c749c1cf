"""The benchmarks' grids, checks and adapters, with real arithmetic on the CPU."""

import importlib
import re
import subprocess
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import flashinfer_lite
from benchmarks import attention, bench_host, bench_jit, bench_norm, flashinfer_peer, floors, norms
from benchmarks.__main__ import ROOT, SCRIPTS
from benchmarks.harness import cli
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.harness.pool import Pool
from benchmarks.harness.results import read_json
from flashinfer_lite import _native

MODULES = {script: importlib.import_module(f"benchmarks.bench_{script}") for script in SCRIPTS}
BENCHMARKS = {b.name: b for module in MODULES.values() for b in module.BENCHMARKS}
SMALL = attention.Attention(70, heads=4, kv_heads=2, head_dims=(64, 64))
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
    replace(SMALL, capacity=100),
    replace(SMALL, queries=21, mask=True),
    replace(SMALL, queries=21, rope=True),
    replace(SMALL, queries=21, causal=True, rope=True, window=9),
]
FP8 = replace(SMALL, queries=21, causal=True, fp8=True)


@pytest.fixture(scope="module")
def pool():
    return Pool(torch.device("cpu"), 1 << 24)


def error_of(contender, pool, spoil=lambda result: result):
    (inputs,) = pool.input_sets(contender.problem, 1)
    call = contender.bind(*inputs)
    return contender.problem.error(inputs, lambda: spoil(contender.as_ours(call())))


def test_the_page_has_a_section_for_each_benchmark():
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"<!-- begin (\w+) -->", page)) == sorted(BENCHMARKS)
    assert len(list(BENCHMARKS["decode"].cells())) == 192


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_cell_has_distinct_contenders_and_kernels_that_exist(name):
    benchmark = BENCHMARKS[name]
    for axes in benchmark.cells():
        ours, *others = benchmark.contenders(**axes)
        assert ours.name == "ours" and len({"ours", *(c.name for c in others)}) == 1 + len(others)
        assert isinstance(benchmark.group(**axes), str)
        for function, *arguments in (ours.needs or ())[1:]:
            assert getattr(_native, function)(90, *arguments)


@pytest.mark.parametrize("problem", [*PLAIN, *WITH_OPTIONS, FP8])
def test_the_attention_check_passes_us_and_catches_swapped_heads(problem, pool):
    assert error_of(attention.our_call(problem, kernel="warp"), pool) < 0.01
    assert error_of(attention.our_call(problem), pool, lambda out: out.flip(-2)) > LARGEST_ERROR


@pytest.mark.parametrize("problem", [*PLAIN, FP8])
def test_peers_get_the_same_problem(problem, pool, monkeypatch):
    def flash(q, k, v, is_causal):
        mask = causal_lower_right(q.shape[2], k.shape[2]) if is_causal else None
        return (F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    def descaled(x, scale):
        assert x.dtype == torch.float8_e4m3fn and scale.shape == (1, problem.kv_heads)
        return (
            x.float() * scale.repeat_interleave(x.shape[2] // scale.numel())[:, None]
        ).bfloat16()

    def fa3(q, k, v, is_causal, num_splits, q_descale=None, k_descale=None, v_descale=None):
        if problem.fp8:
            q, k, v = map(descaled, (q, k, v), (q_descale, k_descale, v_descale))
        assert q.dtype == torch.bfloat16
        return (flash(*(x.transpose(1, 2) for x in (q, k, v)), is_causal)[0].transpose(1, 2),)

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", ModuleType("fa3_fwd_interface"))
    monkeypatch.setattr(torch.ops.fa3_fwd, "fwd", fa3, raising=False)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention", flash)
    monkeypatch.setattr(flashinfer_peer, "load", lambda: flashinfer_lite)
    peers = [peer for peer in attention.all_peers(problem) if peer.name != "torch_cudnn"]
    peers.append(attention.sdpa(problem))
    for peer in [attention.flash_attention_3(problem)] if problem.fp8 else peers:
        assert peer.skip_reason is None and error_of(peer, pool) < 0.01, peer.name


@pytest.mark.parametrize("problem", WITH_OPTIONS)
def test_peers_without_an_option_are_skipped(problem):
    able = {peer.name for peer in attention.all_peers(problem) if not peer.skip_reason}
    assert able <= {"flashinfer", "flashinfer_tc"}


def test_bytes_count_only_the_visible_keys():
    assert replace(SMALL, keys=5000, window=69).bytes == replace(SMALL, capacity=5000).bytes
    assert SMALL.bytes == 2 * 64 * (2 * 4 + 2 * 2 * 70)


@pytest.mark.parametrize("form", ["rmsnorm", "fused_add_rmsnorm", *bench_norm.OTHER_FORMS])
def test_the_norm_check_passes_us_and_catches_a_call_that_does_nothing(form, pool):
    ours = norms.our_call(norms.Norm(form, 70, 256))
    assert error_of(ours, pool) < LARGEST_ERROR
    idle = replace(ours, bind=lambda *inputs: lambda: None)
    assert error_of(idle, pool) > LARGEST_ERROR


@pytest.mark.parametrize(
    "problem",
    [norms.Norm("rmsnorm", 3, 128, per_head=True), norms.Norm("fused_add_rmsnorm", 3, 96)],
)
def test_pytorch_gets_the_same_norm(problem, pool):
    assert error_of(norms.pytorch(problem), pool) < 0.01


def test_every_host_call_is_valid(pool):
    for benchmark in bench_host.BENCHMARKS:
        for axes in benchmark.cells():
            error = error_of(benchmark.contenders(**axes)[0], pool)
            assert error is None if "plan" in axes["call"] else error < LARGEST_ERROR, axes


def test_jit_stages_run_in_fresh_processes(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text(
        "import os, pathlib, time\n"
        "built = pathlib.Path(os.environ['SLOW_CACHE'], 'built')\n"
        "def single_decode_with_kv_cache(q, k, v):\n"
        "    time.sleep(0 if built.exists() else 1)\n"
        "    built.touch()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(cli, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(bench_jit, "CACHED_SAMPLES", 1)
    monkeypatch.setitem(bench_jit.LIBRARIES, "slow", ("slow_library", "SLOW_CACHE", ["first_call"]))
    seconds = bench_jit._measure("slow")
    assert seconds["first_call"][0] >= 1 > seconds[bench_jit.CACHED][0]


def test_flashinfer_builds_each_module_once_with_only_the_masks_in_use(tmp_path, monkeypatch):
    builds = []

    def spec(*_):
        names = [f"kernel_mask_{mode}" for mode in range(4)] + ["a_ragged_kernel_mask_1", "host"]
        sources = [tmp_path / f"{name}.cu" for name in names]
        paths = {"sources": sources, "jit_library_path": tmp_path / "module.so"}
        return SimpleNamespace(name="module", extra_ldflags=None, **paths)

    def build_jit_specs(specs, skip_prebuilt):
        (only,) = specs
        builds.append([source.stem for source in only.sources])
        only.jit_library_path.touch()

    env = SimpleNamespace(FLASHINFER_AOT_DIR=tmp_path / "built")
    jit = SimpleNamespace(env=env, gen_single_prefill_module=spec, build_jit_specs=build_jit_specs)
    monkeypatch.setattr(flashinfer_peer, "load", lambda: SimpleNamespace(jit=jit))
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0")
    for mode in (1, 1, 2, 1):
        flashinfer_peer.build([flashinfer_peer.Module("fa2", mask_mode=mode)], 90)
    assert builds == [["kernel_mask_1", "host"], ["kernel_mask_1", "kernel_mask_2", "host"]]
    flashinfer_peer.build([flashinfer_peer.Module("fa2", mask_mode=1, ragged=True)], 90)
    assert builds[2:] == [["kernel_mask_1", "kernel_mask_2", "a_ragged_kernel_mask_1", "host"]]
    assert (tmp_path / "built/module/module.so").exists()


def test_the_floors_compile_and_export_their_entry_points():
    library = floors.library_path(90)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    assert {"flashinfer_lite_stream", "flashinfer_lite_empty"} <= set(symbols)


@pytest.mark.gpu
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("words", [4, 4 * 257, 20_000_004])
def test_the_floors_touch_every_byte_once(words, persistent):
    source = torch.randint(0, 1 << 30, (words,), dtype=torch.int32, device="cuda")
    checksum, target = source.new_zeros(1), source.new_full((words + 4,), -1)
    floors.stream(source, persistent=persistent, checksum=checksum)
    assert checksum.item() % 2**32 == source.sum().item() % 2**32
    floors.stream(source, target, persistent=persistent)
    assert torch.equal(target[:words], source) and (target[words:] == -1).all()


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("script", "selection"),
    [
        ("decode", "-b decode_models -a model=llama3-8b -a kv_len=1024"),
        ("batch", "-b batch_decode -a kv_dtype=bf16 -a batch=8x1k"),
        ("norm", "-b norm -a width=4096 -a rows=32"),
        ("host", "-b host_norm -a call=rmsnorm+out"),
    ],
)
def test_a_cell_runs_on_the_gpu(script, selection, tmp_path):
    path = tmp_path / "results.json"
    arguments = [*selection.split(), "--peers", "floor", "--json", str(path)]
    assert cli.main(MODULES[script].BENCHMARKS, arguments) == 0
    (run,) = read_json([path])
    assert all(result.times for cell in run.cells for result in cell.results)
