"""The filters' rules, rows with little or nothing to draw, shapes and types, and chains."""

import math
import random

import pytest
import torch

import flashinfer_lite as fl
from flashinfer_lite.reference import filtered_probs
from tests.sampling.cases import CALLS, DRAWN, as_kind, sample
from tests.support.bad_arguments import assert_refused
from tests.support.checking import F16, F32, assert_same_bits, describe, placed, randn
from tests.support.running import run_in_new_process

each_type = pytest.mark.parametrize("kind, dtype", DRAWN, ids=describe)
each_size = pytest.mark.parametrize("vocabulary", [77, 32000])
FILTERS = [{}, {"top_k": 20}, {"top_k": 2**30}, {"top_p": 0.9}, {"top_k": 600, "top_p": 0.9}]
FILTERS += [{"top_k": 600, "top_p": 0.9, "filter_apply_order": "joint"}, {"top_k": 0}]


def support(kind, rows, **settings):
    """The tokens that 500 draws from the first row give."""
    indices = torch.zeros(500, dtype=torch.int64, device=rows.device)
    return set(sample(kind, rows, indices=indices, **settings).tolist())


def test_the_reference_keeps_what_the_rule_says():
    source = random.Random(0)
    for _ in range(300):
        values = [source.choice([0, 1, 1, 2, 3, 5, 8]) for _ in range(source.randint(0, 9))] + [1]
        k, p = source.randint(1, 11), source.randint(1, 16) / 16
        order = source.choice(["top_k_first", "joint"])
        by_k = [x * (sum(other > x for other in values) < k) for x in values]
        total = sum(values if order == "joint" else by_k)
        kept = [x * (sum(other for other in values if other > x) < p * total) for x in by_k]
        got = filtered_probs(torch.tensor(values), top_k=k, top_p=p, filter_apply_order=order)
        assert got.tolist() == pytest.approx([x / sum(kept) for x in kept]), (values, k, p, order)


@pytest.mark.on_cpu(vocabulary=[77])
@each_size
@pytest.mark.parametrize("p, kept", [(0.5, 1), (0.75, 2), (0.875, 4), (0.9375, 4)])
def test_a_p_exactly_on_a_boundary(device, vocabulary, p, kept):
    """These sums are exact. The next float above a boundary keeps the next value and its ties."""
    places = torch.randperm(vocabulary)[:6].tolist()
    row = torch.zeros(1, vocabulary, device=device)
    row[0, places] = torch.tensor([16.0, 8, 3, 3, 1, 1], device=device) / 32
    above = {0.5: 2, 0.75: 4, 0.875: 4, 0.9375: 6}[p]
    for top_p, count in (p, kept), (p + 2**-24, above):
        expected = set(places[:count])
        assert set(fl.top_p_renorm_probs(row, top_p)[0].nonzero()[:, 0].tolist()) == expected
        for top_k in -1, 6, vocabulary - 1:
            for order in "top_k_first", "joint":
                settings = {"top_k": top_k, "top_p": top_p, "filter_apply_order": order}
                assert support("probs", row, **settings) == expected, settings


@each_type
@each_size
def test_invalid_rows_give_token_0_and_leave_the_others_alone(device, vocabulary, kind, dtype):
    rows = as_kind(randn((7, vocabulary), F32, device), kind, dtype)
    spoiled = placed(rows)
    spoiled[1], spoiled[2], spoiled[3] = math.nan, -math.inf, 0 if kind == "probs" else math.nan
    spoiled[4, 50], spoiled[5, 60], spoiled[5, :60] = math.inf, math.inf, math.nan
    flag = {"return_valid" if kind == "probs" else "return_logprob": True}
    for filters in FILTERS:
        tokens, extra = sample(kind, spoiled, seed=1, **filters, **flag)
        expected = sample(kind, rows, seed=1, **filters).tolist()
        assert tokens.tolist() == [expected[0], 0, 0, 0, 50, 60, expected[6]], filters
        valid = extra if kind == "probs" else ~extra.isnan()
        assert valid.tolist() == [True, False, False, False, True, True, True]


@each_size
def test_invalid_rows_are_written_as_nothing(device, vocabulary):
    rows = torch.tensor([[math.nan], [-math.inf], [0], [0]], device=device).repeat(1, vocabulary)
    rows[3, 50], rows[3, 60] = math.inf, math.nan
    only = torch.zeros_like(rows)
    only[3, 50] = 1
    for got in fl.top_k_renorm_probs(rows, 1), fl.top_p_renorm_probs(rows, 0.9):
        torch.testing.assert_close(got, only)
    only[2] = 1 / vocabulary
    expected = only.masked_fill(rows.isnan(), math.nan)
    torch.testing.assert_close(fl.softmax(rows), expected, equal_nan=True)
    assert torch.equal(fl.top_k_mask_logits(rows, 1), rows.masked_fill(only == 0, -math.inf))


@pytest.mark.on_cpu(vocabulary=[77])
@each_type
@each_size
def test_with_fewer_than_k_tokens_a_masked_one_is_never_drawn(device, vocabulary, kind, dtype):
    row = torch.full((1, vocabulary), -math.inf, device=device)
    row[0, ::2] = math.nan if kind == "logits" else -1
    row[0, 1::4] = -math.inf if kind == "logits" else 0
    row[0, [3, 40, -1]] = 0.333
    for filters in FILTERS[:-1]:
        assert support(kind, row.to(dtype), **filters) == {3, 40, vocabulary - 1}, filters


@pytest.mark.on_cpu(vocabulary=[77])
@each_size
@pytest.mark.parametrize(
    "kind, values",
    [
        ("probs", [3 * 2**-149, 2 * 2**-149, 2**-149]),
        ("probs", [3e37, 2e37, 1e37]),
        ("logits", [0.0, -0.0, -1.0]),
        ("logits", [2.0**24, 2.0**24 - 1, 2.0**24 - 2]),
    ],
)
def test_values_at_the_ends_of_float32(device, vocabulary, kind, values):
    row = torch.full((1, vocabulary), -math.inf, device=device)
    row[0, [70, 5, 33]] = torch.tensor(values, device=device)
    assert support(kind, row) == {70, 5, 33}
    assert support(kind, row, top_k=2) == support(kind, row, top_p=0.75) == {70, 5}


@pytest.mark.on_cpu(vocabulary=[77])
@each_type
@each_size
def test_greedy_takes_the_first_greatest_value_and_a_k_of_1_any(device, vocabulary, kind, dtype):
    logits = torch.rand(1, vocabulary, device=device)
    logits[0, [9, 10, -1]] = 2
    row = as_kind(logits, kind, dtype)
    for settings in [{"top_k": 0}, {"top_p": 0.0}] + [{"temperature": 0.0}] * (kind == "logits"):
        assert support(kind, row, **settings) == {9}, settings
    assert support(kind, row, top_k=1) == support(kind, row, top_p=1e-9) == {9, 10, vocabulary - 1}


def test_a_filter_of_none_keeps_everything(device):
    probs = torch.ones(1, 4, device=device).cumsum(1)
    assert support("probs", probs, top_k=None, top_p=None) == {0, 1, 2, 3}
    torch.testing.assert_close(fl.top_k_renorm_probs(probs, None), probs / 10)


def test_softmax_at_temperature_0(device):
    logits = torch.tensor([1, 3, 2, 3], dtype=F16, device=device)
    assert fl.softmax(logits, 0.0).tolist() == pytest.approx([0, 0.5, 0, 0.5])


def test_with_indices_a_filter_belongs_to_its_row_and_a_temperature_to_its_result(device):
    logits = torch.arange(8.0, device=device).repeat(3, 1) / 8
    top_k = torch.tensor([1, 1, 4], dtype=torch.int32, device=device)
    indices = torch.tensor([2, 2, 2] * 200, device=device)
    temperature = torch.tensor([1.0, 0.0, 1.0] * 200, device=device)
    tokens = sample("logits", logits, top_k, indices=indices, temperature=temperature)
    assert tokens.dtype == torch.int64
    assert [set(x) for x in tokens.view(-1, 3).T.tolist()] == [{4, 5, 6, 7}, {7}, {4, 5, 6, 7}]


def test_rows_may_have_any_leading_axes(device):
    logits = randn((4, 3, 2, 304), F32, device)[:, :, -1].transpose(0, 1)
    top_k, seeds = torch.randint(1, 9, (2, 3, 4), device=device)
    rows = logits.reshape(12, -1)
    tokens = sample("logits", logits, top_k, seed=seeds)
    assert torch.equal(
        tokens, sample("logits", rows, top_k.view(12), seed=seeds.view(12)).view(3, 4)
    )
    assert torch.equal(fl.softmax(logits), fl.softmax(rows).view(3, 4, -1))
    assert torch.equal(sample("logits", rows[0], top_k[0, 0], seed=seeds[0, 0]), tokens[0, 0])


def test_no_rows(device):
    rows = torch.ones(2, 9, device=device)
    assert fl.softmax(rows[:0]).shape == fl.top_p_renorm_probs(rows[:0], 0.5).shape == (0, 9)
    assert fl.sampling_from_probs(rows[:0]).shape == (0,)
    assert fl.sampling_from_probs(rows, rows[:0, 0].long()).shape == (0,)


def test_the_type_of_a_softmax(device):
    logits = randn((2, 64), F16, device)
    options = {}, {"out_dtype": F16}, {"batch_invariant": True}
    assert [fl.softmax(logits, **given).dtype for given in options] == [F32, F16, F16]
    assert fl.softmax(logits, batch_invariant=True, out_dtype=F32).dtype == F32


def test_a_chain_ends_at_its_first_rejected_or_negative_draft(device):
    """Drafts are certain here, and there are more than a warp has lanes."""
    drafts, ends = 40, [40, 0, 31, 32, 35, 32, 3]
    wanted = torch.randint(99, (len(ends), drafts + 1), device=device)
    ids = wanted[:, :drafts].clone()
    for request, end in enumerate(ends[1:], 1):
        ids[request, end] = 99 if request < 5 else -1
    drafted, target = (torch.eye(100, device=device)[x] for x in (ids, wanted))
    totals = torch.full((2, len(ends)), 100, device=device).unbind()
    tokens, *counts = fl.chain_speculative_sampling(drafted, ids, target, *totals)
    expected = [
        row[: n + 1] + [-1] * (drafts - n) for row, n in zip(wanted.tolist(), ends, strict=True)
    ]
    assert tokens.tolist() == expected
    assert counts[0] is totals[0] and (totals[0] - 100).tolist() == [40, 39, 39, 39, 39, 32, 3]
    assert counts[1] is totals[1] and (totals[1] - 100).tolist() == ends

    results = fl.chain_speculative_sampling(drafted[:, :0], ids[:, :0], target[:, :1])
    assert_same_bits("no drafts", results, [wanted[:, :1].int(), *[0 * totals[0].int()] * 2])


@each_size
def test_a_target_with_nothing_beyond_the_draft_is_drawn_from(device, vocabulary):
    target = torch.zeros(2, 2, vocabulary, device=device)
    target[0, :, 50] = 1
    ids = torch.full((2, 1), 7, device=device)
    tokens, _, _ = fl.chain_speculative_sampling(target[:, :1], ids, target)
    assert tokens.tolist() == [[50, -1], [0, -1]]


@pytest.mark.parametrize(
    "name, argument, entry, value, text",
    [
        ("sampling_from_probs", "indices", 4, 3, "[4] is 3"),
        ("sampling_from_probs", "indices", 0, -1, "[0] is -1"),
        ("chain_speculative_sampling", "draft_token_ids", (2, 1), 1000, "[2, 1] is 1000"),
    ],
)
def test_the_cpu_refuses_an_index_outside_its_tensor(name, argument, entry, value, text):
    call = CALLS[name]("cpu")
    call.arguments[argument][entry] = value
    assert_refused(call, {}, argument + text)


NAN_CALL = """
import flashinfer_lite
probs = torch.ones(3, 20000, device=device)
flashinfer_lite.sampling_from_probs(probs, check_nan=True).tolist()
probs[1, 19999] = torch.nan
flashinfer_lite.sampling_from_probs(probs, check_nan=True).tolist()
"""


@pytest.mark.slow
def test_check_nan_is_loud(device):
    text = "check_nan found NaN at token 19999 of row 1; expected none"
    if device == "cpu":
        with pytest.raises(ValueError, match=text):
            exec(NAN_CALL, {"torch": torch, "device": device})
    else:
        result = run_in_new_process(f"device = 'cuda'{NAN_CALL}")
        assert result.returncode != 0 and text in result.stderr, result.stderr[-600:]
