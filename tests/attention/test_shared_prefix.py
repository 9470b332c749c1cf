"""`shared_prefix_len` is a hint: with it a batch still gives plain attention over all its keys."""

import math

import pytest
import torch

from tests.attention.batches import PAGED_FORMS, Batch, Capacity
from tests.attention.problems import ALIBI, DEFAULT, ROPE, Variant
from tests.support.checking import (
    BF16,
    E4M3,
    F16,
    assert_no_faults,
    assert_same_bits,
    bits,
    poisoned_scratch,
)
from tests.support.running import capture, no_waits, planned

PLANS = [{}, {"sm_count": 5}]
# Requests are (queries, keys). With the prefix of 320 the second has a suffix of just its token.
DECODES = [(1, 700), (1, 321), (1, 1500), *((1, 330 + 13 * b) for b in range(17))]
# Among these are padding, and requests whose first query lies in the prefix or right after it.
MIXED = [(1, 700), (0, 0), (3, 323), (1, 320), (40, 350), (1, 0), (0, 400), (70, 500), (2, 20)]


def sharing(target, requests, length=320, **form):
    return Batch(target, requests, **{"causal": True} | form).sharing(length)


@pytest.mark.on_cpu(length=[0, 327])
@pytest.mark.parametrize("length", [-5, 0, 15, 16, 128, 320, 327, 699, 700, 2**31 - 1])
def test_lengths_of_the_prefix(target, length):
    for requests, form in (DECODES, {"q": "uniform"}), (MIXED, {"padding_tokens": 2}):
        p = sharing(target, requests, length, **form)
        p.check(PLANS)
        p.check_visible_keys(PLANS)


@pytest.mark.gpu
def test_under_every_plan(target):
    sharing(target, DECODES, max_q_len=1).check()
    sharing(target, MIXED).check()


@pytest.mark.on_cpu(page_size=[3])
@pytest.mark.parametrize("page_size", [1, 3, 64, 256])
def test_forms_of_the_pages(target, page_size):
    others = {"layout": "HND"}, {"stacked": True}, {"index": torch.int64}
    for kv, form in zip(PAGED_FORMS, others, strict=True):
        p = sharing(target, MIXED + DECODES[:5], kv=kv, page_size=page_size, **form)
        p.check(PLANS)
        p.check_visible_keys(PLANS[:1])


@pytest.mark.on_cpu(q=["4-D"])
@pytest.mark.parametrize("q", ["ragged", "uniform", "4-D"])
def test_forms_of_q(target, q):
    requests = [(3, n) for n in (500, 323, 322, 0, 900)]
    for heads in (8, 2), (3, 3), (7, 1):
        sharing(target, requests, q=q, heads=heads).check(PLANS)


def test_a_suffix_of_0(target):
    """Without a causal mask a query need not have a key of its own."""
    sharing(target, [(1, 320)] * 5 + [(1, 400)], causal=False).check(PLANS)


def test_the_first_request_has_no_queries_or_no_keys(target):
    for first in (0, 400), (0, 0), (1, 0), (30, 330):
        sharing(target, [first, *DECODES[:4]]).check(PLANS)
    sharing(target, DECODES[:1]).check(PLANS)


@pytest.mark.gpu
@pytest.mark.parametrize("count, length", [(129, 320), (300, 1024), (16, 9000)])
def test_many_requests_and_long_prefixes(target, count, length):
    requests = [(1, length + 1 + b % 70) if b % 11 < 10 else (1, 0) for b in range(count)]
    p = sharing(target, requests, length, q="uniform")
    with poisoned_scratch(64):
        p.check(PLANS)
    p.check_visible_keys(PLANS[:1])


@pytest.mark.on_cpu(variant=[Variant(F16, E4M3)])
@pytest.mark.parametrize("variant", [DEFAULT, Variant(BF16, BF16), Variant(F16, E4M3)], ids=str)
def test_sinks_and_scales_count_once(target, variant):
    for requests in DECODES, MIXED:
        p = sharing(target, requests, variant=variant)
        p.using(sinks=p.tensor([-math.inf, 30, *range(3, 9)]), q_scale=p.tensor(range(1, 9)) / 4)
        p.using(k_scale=p.tensor([0.5, 1.5]), v_scale=p.tensor([0.25, 3]), o_scale=0.5)
        p.check(PLANS)


@pytest.mark.gpu
@pytest.mark.parametrize("nats", [-90, 90])
def test_a_prefix_that_outweighs_the_rest_or_vanishes(target, nats):
    p = sharing(target, DECODES)
    p.q[..., 0], p.dense_k[..., 0] = 8, 0
    p.dense_k[:320, :, 0] = nats / 8 * 128**0.5
    p.store()
    p.check(PLANS)


OPTIONS = {
    "a window that reaches into the prefix": lambda p: p.using(window_left=100),
    "a right window": lambda p: p.using(causal=False, window_right=1),
    "soft cap": lambda p: p.using(logits_soft_cap=2.0),
    "alibi": lambda p: p.using(**ALIBI),
    "rope": lambda p: p.using(**ROPE),
    "mask": lambda p: p.masked("flat"),
    "tree mask": lambda p: p.masked("tree"),
    "bf16 output": lambda p: p.using(o_dtype=BF16),
    "wrong max_q_len": lambda p: p.using(max_q_len=1),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_option(target, option):
    OPTIONS[option](sharing(target, MIXED)).check(PLANS[:1])


def test_invariant_bits_do_not_depend_on_the_hint(device):
    p = sharing(device, DECODES, batch_invariant=True)
    assert_same_bits("with the hint", p.run(), p.run(shared_prefix_len=None))


@pytest.mark.gpu
@pytest.mark.parametrize("q", ["uniform", "ragged"])
def test_one_graph_serves_steps_with_and_without_a_prefix(target, q):
    padded = DECODES[:12] + [(int(q == "uniform"), 0)] * 8
    steps = [(DECODES, 0), (DECODES, 320), (padded, 256), (DECODES[::-1], 0), (padded, 320)]
    form = {"q": q, "capacity": Capacity(20, 1600, 12000)}
    first, *later = (sharing(target, *step, **form) for step in steps)
    with planned(kernel=target):
        first.run()
        with no_waits():
            first.run()
        graph, results = capture(first.run)
    for p in later:
        for name, x in p.arguments.items():
            if isinstance(x, torch.Tensor):
                bits(first.arguments[name]).copy_(bits(x))
        graph.replay()
        assert_no_faults(p, *p.faults(results, *p.expectation()))


def test_the_cpu_reports_a_broken_promise():
    p = sharing("cpu", DECODES, 160)
    with pytest.raises(ValueError, match="shared_prefix_len is 200; expected at most 160"):
        p.run(shared_prefix_len=torch.tensor(200))
