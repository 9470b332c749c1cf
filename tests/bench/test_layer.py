"""The layer benchmarks' checks, with our package standing in for FlashInfer."""

import functools
from dataclasses import replace

import pytest
import torch

import flashinfer_lite
from benchmarks import layer, ours
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.peers import flashinfer, flashinfer_modules, torch_compile
from benchmarks.problems.layer import Gated, Indexing, Mask, Projected
from tests.bench.test_problems import error_of

FORMS = [
    Projected(form, 0, 4, 2) for form in ("table", "pos_ids", "llama31", "paged", "mla", "fused")
]
FORMS += [Gated(form, 0, 96) for form in ("silu", "gelu", "gelu_tanh")]


def small(problem):
    if isinstance(problem, Mask):
        return replace(problem, elements=1008)
    return replace(problem, tokens=problem.tokens % 100)


@pytest.mark.parametrize(
    "problem",
    [*(replace(p, tokens=n) for p in FORMS for n in (1, 70)), *map(small, layer.UNTUNED.values())],
    ids=str,
)
def test_the_check_passes_us_and_catches_a_wrong_result(problem, monkeypatch):
    monkeypatch.setattr(flashinfer_modules, "load", lambda: flashinfer_lite)
    own = ours.layer(problem)
    assert error_of(own) < 0.03 and error_of(flashinfer.layer(problem)) < 0.03
    if isinstance(problem, Projected):
        assert error_of(replace(own, bind=lambda _: lambda: None)) > LARGEST_ERROR
    elif isinstance(problem, Indexing):
        assert error_of(own, lambda x: x + 1 if torch.is_tensor(x) else x[::-1]) > LARGEST_ERROR
    else:
        assert (
            error_of(own, lambda x: x.flip(-1) if torch.is_tensor(x) else [~x[0]]) > LARGEST_ERROR
        )


@pytest.mark.parametrize("problem", [p for p in FORMS if torch_compile.layer(p)], ids=str)
def test_two_compiled_graphs_serve_every_size(problem, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    for tokens in 1, 32, 70:
        assert error_of(*torch_compile.layer(replace(problem, tokens=tokens))) < 0.01
    assert len(graphs) == 2


def test_bytes_count_each_access_once():
    q, kv = 2 * 32 * 128, 2 * 8 * 128
    assert Projected("pos_ids", 3, rotated_share=0.5).bytes == 3 * (q + kv)
    assert Projected("paged", 3, cache_dtype=torch.float8_e4m3fn).bytes == 3 * 3 * kv
    assert Projected("fused", 3).bytes == 3 * (2 * q + 5 * kv + 4 * 128)
