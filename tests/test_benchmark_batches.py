"""The batch, MLA, model and survey benchmarks, with real arithmetic at tiny sizes."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from test_benchmark_problems import error_of

import flashinfer_lite
from benchmarks import (
    batches,
    bench_interfaces,
    bench_model,
    bench_survey,
    flashinfer_peer,
    llama,
    mla,
)
from benchmarks.attention import Attention
from benchmarks.batches import RAGGED, Batch, Requests, decoding
from benchmarks.harness import cli
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.harness.pool import Pool

FORM = Attention(0, heads=8, kv_heads=2)
DECODE = decoding(70, 1, 33, 16)
PREFILL = Requests((70, 21, 33), (30, 21, 2))
UNIFORM = Requests((21,) * 3, (21,) * 3, RAGGED)
PROBLEMS = [
    Batch(DECODE, FORM),
    Batch(replace(DECODE, page_size=1, page_list=True), replace(FORM, kv_dtype="e4m3")),
    Batch(DECODE, replace(FORM, layout="HND")),
    Batch(PREFILL, FORM),
    Batch(replace(PREFILL, page_size=RAGGED), FORM),
    Batch(UNIFORM, FORM),
]
PADDED = Batch(decoding(70, 5, 0, 0, capacity=4096), FORM)
LATENT = [
    mla.Absorbed.of(DECODE, 8),
    mla.Absorbed.of(decoding(70, 2, tokens=2, page_size=1, page_list=True), 8, packed=True),
]
TINY = llama.Shape(layers=2, heads=4, kv_heads=2, mlp_width=96, vocabulary=200)


@pytest.fixture(scope="module")
def pool():
    return Pool(torch.device("cpu"), 1 << 24)


@pytest.fixture
def ours_as_flashinfer(monkeypatch):
    monkeypatch.setattr(flashinfer_peer, "load", lambda: flashinfer_lite)


@pytest.mark.parametrize(
    "ours",
    [
        *map(batches.our_call, [*PROBLEMS, PADDED]),
        *map(mla.our_call, LATENT),
        *(mla.our_prefill(mla.expanded(2, 21, 2, fp8)) for fp8 in (False, True)),
    ],
)
def test_the_check_passes_us_and_catches_shifted_rows(ours, pool):
    assert error_of(ours, pool) < 0.01
    assert error_of(ours, pool, lambda out: out.roll(1, 0)) > LARGEST_ERROR


def test_pages_are_shuffled_and_each_call_has_its_own_metadata(pool):
    first, second = (inputs[-1] for inputs in pool.input_sets(PADDED, 2))
    pages = first["page_indices"].tolist()
    assert pages != sorted(pages) == list(range(6)) and first["block_tables"].shape == (4, 256)
    assert all(first[name].data_ptr() != second[name].data_ptr() for name in first)


def test_counts_leave_out_padding_and_read_the_latent_once():
    assert PADDED.bytes == 2 * 128 * (2 * 2 * 8 + 2 * 75 * 2)
    assert LATENT[0].bytes == 2 * (120 * 576 + 4 * 8 * (576 + 512))
    assert LATENT[0].flops == 2 * 120 * 8 * (576 + 512)


@pytest.mark.parametrize(
    ("make", "requests"),
    [
        (batches.dense_prefill, PREFILL),
        (batches.dense_prefill, replace(UNIFORM, page_size=16)),
        (batches.two_halves, Requests((70, 9, 40, 21), (1, 1, 12, 21))),
    ],
)
def test_a_regular_contender_does_the_same_work(make, requests, pool):
    problem = Batch(requests, FORM)
    assert make(problem).problem.flops == problem.flops and error_of(make(problem), pool) < 0.01


@pytest.mark.parametrize("problem", PROBLEMS)
def test_flashinfer_gets_the_same_batch(problem, pool, ours_as_flashinfer):
    for peer in batches.flashinfer_paths(problem):
        assert peer.skip_reason or error_of(peer, pool) < 0.01, peer.name


@pytest.mark.parametrize("problem", LATENT)
def test_flashinfer_gets_the_same_latent_batch(problem, pool, monkeypatch):
    class Wrapper:
        def __init__(self, workspace, backend):
            self.options = {}

        def plan(self, metadata, causal, sm_scale, **_):
            names = ("q_indptr", "kv_indptr", "page_indices", "kv_lens", "causal", "sm_scale")
            self.options = dict(zip(names, (*metadata, causal, sm_scale), strict=True))

        def run(self, query, kv_cache):
            return flashinfer_lite.mla_attention(*query, *kv_cache, **self.options)

    metadata = SimpleNamespace(csr=lambda *tensors: tensors)
    module = SimpleNamespace(BatchMLAPagedAttentionWrapper=Wrapper, MLAPlanMetadata=metadata)
    monkeypatch.setattr(flashinfer_peer, "load", lambda: SimpleNamespace(mla=module))
    assert error_of(mla.flashinfer_paths(problem)[0], pool) < 0.01


@pytest.mark.parametrize("problem", PROBLEMS[-2:])
def test_flash_attention_3_gets_the_same_batch(problem, pool, monkeypatch):
    def fa3(q, k, v, is_causal, num_splits, cu_seqlens_q=None, cu_seqlens_k=None, **_):
        offsets = {"q_indptr": cu_seqlens_q, "kv_indptr": cu_seqlens_k}
        return (flashinfer_lite.batch_attention(q, k, v, causal=is_causal, **offsets),)

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", ModuleType("fa3_fwd_interface"))
    monkeypatch.setattr(torch.ops.fa3_fwd, "fwd", fa3, raising=False)
    assert error_of(batches.flash_attention_3(problem), pool) < 0.01


def test_cudnn_gets_the_same_batch(pool, monkeypatch):
    monkeypatch.setattr(batches, "sdpa_kernel", lambda backend: torch.no_grad())
    assert error_of(batches.cudnn(mla.expanded(2, 21, 2, fp8=False)), pool) < 0.01


def test_the_survey_is_seeded_and_its_cells_can_be_selected():
    for benchmark in bench_survey.BENCHMARKS:
        shapes = benchmark.axes["shape"]
        assert len(set(shapes)) == 50 and not any(set(shape) & set(",[]") for shape in shapes)
    assert bench_survey.survey("mla", bench_survey.latent).axes == bench_survey.BENCHMARKS[-1].axes


@pytest.mark.parametrize("operator", bench_interfaces.OPERATORS)
def test_every_operator_compiles_as_the_benchmark_calls_it(operator, pool, monkeypatch):
    def compile_quickly(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    monkeypatch.setattr(bench_interfaces, "_compile", compile_quickly)
    (compiled,) = bench_interfaces.through(operator, "compile")
    assert error_of(compiled, pool) < 0.01


@pytest.fixture
def tiny_model(monkeypatch, ours_as_flashinfer):
    """Two chunks of two requests, whose next token starts a new page."""
    monkeypatch.setattr(bench_model, "SHAPE", TINY)
    monkeypatch.setitem(bench_model.WORKLOADS, "tiny", llama.Workload(4, 32, TINY, chunk_tokens=64))
    yield bench_model.WORKLOADS["tiny"]
    bench_model._engines.cache_clear()


@pytest.mark.parametrize("time_to", ["first_token", "next_token"])
@pytest.mark.parametrize(
    ("where", "mode"), [("cpu", "eager"), pytest.param("cuda", "graph", marks=pytest.mark.gpu)]
)
def test_every_back_end_gives_the_same_logits(where, mode, time_to, tiny_model):
    for contender in bench_model.contenders("tiny", time_to, mode):
        assert error_of(contender, Pool(torch.device(where), 0)) < 0.02, contender.name


def test_the_logits_check_catches_a_lost_cache(tiny_model, pool):
    ours = bench_model.contenders("tiny", "next_token", "eager")[0]
    (engines,) = inputs = ours.problem.inputs(pool)
    call = ours.bind(engines)
    engines["ours"]._caches[-1][1].zero_()
    assert ours.problem.error(inputs, call) > LARGEST_ERROR


def test_a_decode_step_continues_its_prompt(tiny_model):
    def engine(workload):
        weights = llama.weights(TINY, torch.device("cpu"))
        return llama.Engine(llama.PlainTorch(workload), workload, weights)

    short, longer = engine(llama.Workload(1, 32, TINY)), engine(llama.Workload(1, 33, TINY))
    short.first_token(short.prefill)
    whole = longer.prefill(torch.cat([*short.prompt_chunks, short.next_tokens], 1))
    assert F.cosine_similarity(short.decode(short.next_tokens).float(), whole.float()) > 0.999


@pytest.mark.gpu
@pytest.mark.exclusive
def test_the_profile_finds_a_read_back_and_none_in_our_steps(tiny_model):
    one = torch.ones(1, device=cli.DEVICE)
    assert bench_model.copies_and_waits(lambda: (one + one).item())
    assert bench_model.profile_our_steps(tiny_model) == []
