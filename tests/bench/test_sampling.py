"""The sampling benchmarks' checks, with our package standing in for FlashInfer."""

from dataclasses import replace

import pytest
import torch

import flashinfer_lite
from benchmarks import ours, real_logits, sampling
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.peers import flashinfer, flashinfer_modules
from benchmarks.problems.sampling import FORMS, Sampled
from tests.bench.test_problems import POOL, error_of

PROBLEMS = {form: Sampled(form, 0) for form in FORMS} | sampling.INPUTS


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_check_passes_us_and_catches_a_wrong_result(name, monkeypatch, tmp_path):
    monkeypatch.setattr(flashinfer_modules, "load", lambda: flashinfer_lite)
    problem = replace(PROBLEMS[name], rows=32, vocabulary=2000)
    if name.startswith("real"):
        problem = replace(problem, source=tmp_path / "logits.pt")
        torch.save(3 * torch.randn(5, 2000), problem.source)
    own = ours.sampling(problem)
    assert error_of(own) < 1e-6 and error_of(flashinfer.sampling(problem)) < 1e-6

    def spoil(result):
        return result.roll(1, 0) if torch.is_tensor(result) else (result[0].roll(1, 0), *result[1:])

    # Where nearly all tokens are kept and equally likely, any token could have been drawn.
    assert error_of(own, spoil) > LARGEST_ERROR or name == "flat_top_p"


def test_each_call_in_a_graph_has_another_seed():
    own = ours.sampling(Sampled("top_p", 1, 100))
    seeds = {own.bind(*inputs).keywords["seed"] for inputs in POOL.input_sets(own.problem, 8)}
    assert len(seeds) == 8


def test_real_logits_are_skipped_until_they_are_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(real_logits, "FILE", tmp_path / "logits.pt")
    assert all(contender.skip_reason for contender in sampling.inputs("real", 1))
    real_logits.FILE.touch()
    assert not any(contender.skip_reason for contender in sampling.inputs("real", 1))
