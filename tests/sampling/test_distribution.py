"""Seeded goodness-of-fit tests on each path of the kernel, which a slightly wrong filter fails."""

import dataclasses
import math

import pytest
import torch

import flashinfer_lite as fl
from flashinfer_lite.reference import filtered_probs
from tests.sampling.cases import DRAWN, IN_SCRATCH, as_kind, sample
from tests.support.checking import BF16, F32, describe, placed

FALSE_ALARMS = 1e-7  # The chance that right draws fail one test, for a new seed.


def misfit(tokens, probs):
    """Nothing if the tokens could be independent draws from `probs`, else a line on why not.

    A G-test finds a small bias in many tokens. A Chernoff bound on each finds one that is missing.
    """
    counts, expected = tokens.long().bincount(minlength=len(probs)).double(), probs * len(tokens)
    if counts[probs == 0].any():
        return f"token {(counts * (probs == 0)).argmax()} is drawn, but is not kept"
    is_rare = expected < 20
    pools = ((expected * is_rare).cumsum(0) // 40).long()
    counts, expected = (
        torch.cat([x[~is_rare], x.new_zeros(len(tokens)).index_add(0, pools, x * is_rare)])
        for x in (counts, expected)
    )
    counts, expected = counts[expected > 0].cpu(), expected[expected > 0].cpu()
    deviances = torch.xlogy(counts, counts / expected) - counts + expected
    if deviances.max() > math.log(2 * len(counts) / FALSE_ALARMS):
        worst = deviances.argmax()
        return f"a token or pool is drawn {counts[worst]:.0f} times, not {expected[worst]:.0f}"
    chance = torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), deviances.sum())
    return f"a fit this bad has a chance of {chance:.2g}" if chance < FALSE_ALARMS else None


@dataclasses.dataclass(frozen=True)
class Path:
    vocabulary: int
    k: int = -1
    kept_by_p: int = 0  # p is chosen so that this many tokens stay.
    order: str = "top_k_first"
    is_crowded: bool = False  # The likely tokens are neighbours, so a few chunks hold them all.
    draws: int = 2**16

    def row(self, device):
        """Likely tokens of distinct values, even in bf16, and a tail with much of the mass."""
        likely = 600 if self.is_crowded else 2 * max(self.k, self.kept_by_p, 10)
        tail = self.vocabulary - likely
        lower = torch.rand(tail) - 3 - max(math.log(tail / likely) - 1, 0)
        logits = torch.cat([-torch.linspace(0, 1, likely), lower])
        return (logits if self.is_crowded else logits[torch.randperm(len(logits))]).to(device)

    def settings(self, probs, more_k=0, more_by_p=0):
        settings = {"top_k": self.k + more_k, "filter_apply_order": self.order}
        if self.kept_by_p:
            running, kept = probs.sort(descending=True).values.cumsum(0), self.kept_by_p + more_by_p
            total = running[self.k - 1] if self.k > 0 and self.order != "joint" else 1
            settings["top_p"] = float(running[kept - 2 : kept].mean() / total)
        return settings


PATHS = {
    "one chunk": Path(100, 20, 12, draws=3000),
    "one chunk k": Path(100, 20, draws=3000),
    "one chunk joint": Path(100, 20, 12, "joint", draws=3000),
    "shortlist k": Path(32000, 50),
    "shortlist": Path(32000, 50, 40),
    "shortlist joint": Path(32000, 50, 40, "joint"),
    "overflow k": Path(32000, 50, is_crowded=True),
    "overflow": Path(32000, 50, 40, is_crowded=True),
    "rejection k": Path(8000, 100),
    "rejection p": Path(32000, kept_by_p=100),
    "rejection joint": Path(8000, 100, 70, "joint"),
    "histogram": Path(8000, 100, 70),
    "strided": Path(8003, 100, 70),
    "several chunks a thread": Path(151936, kept_by_p=30, draws=2**14),
    "scratch": Path(IN_SCRATCH, kept_by_p=12, draws=2048),
}
each_type = pytest.mark.parametrize("kind, dtype", DRAWN, ids=describe)


def draws(kind, row, count, **settings):
    indices = torch.zeros(count, dtype=torch.int32, device=row.device)
    return sample(kind, placed(row[None]), indices=indices, **settings)


@pytest.mark.on_cpu(name=["one chunk", "one chunk k", "one chunk joint"], dtype=[F32])
@each_type
@pytest.mark.parametrize("name", PATHS)
def test_draws_fit_their_filter_and_no_neighbour_of_it(device, name, kind, dtype):
    path, has_logits = PATHS[name], kind == "logits"
    row = as_kind(path.row(device), kind, dtype)
    whole = filtered_probs(row, has_logits)
    right = path.settings(whole)
    expected = filtered_probs(row, has_logits, **right)
    assert expected.count_nonzero() == (path.kept_by_p or path.k)
    assert misfit(draws(kind, row, path.draws, **right), expected) is None

    more = "more_by_p" if path.kept_by_p else "more_k"
    wrong = [path.settings(whole, **{more: step}) for step in (-1, 1)]
    if path.kept_by_p and path.k > 0:
        other = "top_k_first" if path.order == "joint" else "joint"
        wrong.append(right | {"filter_apply_order": other})
    for settings in wrong:
        assert misfit(draws(kind, row, path.draws, **settings), expected), settings


@pytest.mark.on_cpu(vocabulary=[100], dtype=[F32])
@each_type
@pytest.mark.parametrize("vocabulary", [100, 5003, 151936])
def test_unfiltered_draws(device, vocabulary, kind, dtype):
    logits = 2 * torch.randn(vocabulary).to(device)
    row, count = as_kind(logits, kind, dtype), 10000 if device == "cpu" else 2**15
    warmth = {"temperature": 1.25} if kind == "logits" else {}
    tokens = draws(kind, row, count, **warmth)
    assert misfit(tokens, filtered_probs(row, kind == "logits", **warmth)) is None
    assert misfit(tokens, filtered_probs(logits, True, 1.0 if warmth else 1.25))


@pytest.mark.on_cpu(vocabulary=[100])
@pytest.mark.parametrize("vocabulary", [100, 32000])
def test_min_p(device, vocabulary):
    row = Path(vocabulary).row(device).softmax(0)
    falling = row.sort(descending=True).values
    fewer, right, more = (float(falling[n - 1 : n + 1].mean() / falling[0]) for n in (11, 12, 13))
    expected = filtered_probs(row, min_p=right)
    assert expected.count_nonzero() == 12
    for min_p in fewer, right, more:
        assert bool(misfit(draws("probs", row, 3000, min_p=min_p), expected)) == (min_p != right)


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [{"top_k": 50}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.1}])
def test_8000_ties_at_the_edge_of_a_filter_are_all_kept(device, filters):
    row = torch.cat([torch.full([20], 4.0), torch.ones(8000), torch.zeros(23980)])
    row = row[torch.randperm(32000)].to(device, BF16)
    expected = filtered_probs(row, True, **filters)
    assert expected.count_nonzero() == 8020
    assert misfit(draws("logits", row, 2**17, **filters), expected) is None


@pytest.mark.on_cpu(calls=[1])
@pytest.mark.parametrize("calls", [1, 200])
@pytest.mark.parametrize("varied", ["seed", "offset"])
def test_consecutive_seeds_and_offsets_are_independent(device, varied, calls):
    """With few rows in a call, a cluster takes each."""
    row = Path(100 if calls == 1 else 32000).row(device)
    keys = torch.arange(3200, device=device).view(calls, -1)
    fixed = {"seed": torch.full_like(keys[0], 5), "offset": 9, "top_p": 0.4}
    tokens = [draws("logits", row, len(part), **fixed | {varied: part}) for part in keys]
    assert misfit(torch.cat(tokens), filtered_probs(row, True, top_p=0.4)) is None


@pytest.mark.on_cpu(vocabulary=[20])
@pytest.mark.parametrize("vocabulary", [20, 1001, 8192])
def test_a_chain_follows_the_target_whatever_the_draft(device, vocabulary):
    requests, drafts = 10000 if device == "cpu" else 2**16, 3
    logits = 2 * torch.randn(drafts + 1, vocabulary).to(device)
    target, drafted = logits.softmax(1), (logits + torch.randn_like(logits))[:drafts].softmax(1)
    ids = drafted.multinomial(requests, replacement=True).T
    tokens, accepted, emitted = fl.chain_speculative_sampling(
        drafted.expand(requests, -1, -1), ids, target.expand(requests, -1, -1)
    )
    places = torch.arange(drafts + 1, device=device)
    assert torch.equal(tokens >= 0, places <= emitted[:, None]) and tokens.min() == -1
    assert (tokens[:, :drafts] == ids)[places[:drafts] < emitted[:, None]].all()
    for place in range(drafts + 1):
        assert misfit(tokens[emitted >= place, place], filtered_probs(target[place])) is None
    assert misfit(ids[:, 0], filtered_probs(target[0]))
    # A sum of three trials has a standard deviation under 1.
    passing = torch.minimum(drafted, target[:drafts]).sum()
    assert abs(accepted.float().mean() - passing) < 5 / math.sqrt(requests)
