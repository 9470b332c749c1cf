"""Every contender gets the mask that its cell names, and the check sees one that does not."""

from dataclasses import replace

import pytest
import torch

from benchmarks import ours
from benchmarks.harness.measure import LARGEST_ERROR
from benchmarks.peers import flex_attention
from benchmarks.problems import masks
from tests.bench.test_problems import SMALL, error_of

# The length fills neither a page, nor a block of the mask, nor its last byte.
PROMPT = replace(SMALL, keys=301, queries=301)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    for name in ("DOCUMENT", "PREFIX", "WINDOW"):
        monkeypatch.setattr(masks, name, 100)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("pattern", masks.PATTERNS)
def test_every_contender_gets_the_mask(pattern, monkeypatch):
    monkeypatch.setattr(flex_attention, "_compiled", lambda: flex_attention.flex_attention)
    problem = masks.Masked(pattern, PROMPT)
    for contender in [*ours.masked(problem), flex_attention.masked(problem)]:
        assert error_of(contender) < 0.01, contender.name


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pattern", masks.PATTERNS)
def test_the_check_catches_an_ignored_mask(pattern, causal):
    plain = ours.single(replace(PROMPT, causal=causal))
    ignoring = replace(
        plain,
        problem=masks.Masked(pattern, PROMPT),
        bind=lambda q, k, v, _: plain.bind(q, k, v, {}),
    )
    assert error_of(ignoring) > LARGEST_ERROR


def test_the_masks_and_their_work_are_as_described():
    def seen(pattern, query):
        row = masks.Masked(pattern, PROMPT).mask(torch.device("cpu"))[query]
        return row.nonzero().flatten().tolist()

    assert seen("documents", 202) == [200, 201, 202]
    assert seen("prefix_lm", 0) == [*range(100)] and seen("prefix_lm", 202) == [*range(203)]
    assert seen("sliding_with_sinks", 202) == [0, 1, 2, 3, *range(103, 203)]
    assert masks.Masked("documents", PROMPT).flops == (3 * 5050 + 1) * 4 * 2 * (64 + 64)
