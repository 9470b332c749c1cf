"""Skipping the empty tiles of a custom mask, and not masking its full ones, changes no result."""

import pytest
import torch

from tests.attention.batches import Batch
from tests.attention.masks import PATTERNS, mask_like
from tests.attention.problems import Attention, Variant, pack_bits
from tests.support.checking import E4M3, F16, assert_no_faults, placed
from tests.support.running import capture, planned

# On 3 SMs a persistent block runs many work items, of which some have no tile at all.
PLANS = [{}, {"sm_count": 3, "pairs": True}, {"splits": 3, "merge": "kernel"}]
BATCH_PLANS = [{}, {"sm_count": 3, "pairs": True}]
REQUESTS = [(150, 777), (1, 900), (0, 30), (333, 333), (20, 0), (129, 257), (40, 9)]
bool_and_packed = pytest.mark.parametrize("kind", ["flat", "packed"])


def single(target, pattern, queries, keys, kind="flat", heads=(4, 2), **options):
    p = Attention(target, queries, keys, heads, **options)
    mask = mask_like(pattern, queries, keys).to(p.device)
    if kind == "packed":
        return p.using(packed_custom_mask=placed(pack_bits(mask)))
    return p.using(custom_mask=placed(mask))


def batch(target, pattern, kind="flat", requests=REQUESTS, **form):
    masks = [mask_like(pattern, m, n) for m, n in requests]
    return Batch(target, requests, **{"heads": (4, 2)} | form).masked(kind, masks=masks)


def check_values_and_keys(p, plans):
    __tracebackhide__ = True
    p.check(plans)
    p.check_visible_keys(plans)


@pytest.mark.on_cpu(pattern=["documents", "empty rows"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(target, pattern):
    for kind in "flat", "packed":
        check_values_and_keys(single(target, pattern, 640, 1024, kind, (2, 2)), PLANS)
        check_values_and_keys(single(target, pattern, 301, 907, kind, (6, 2)), PLANS)
        check_values_and_keys(batch(target, pattern, kind, padding_tokens=1), BATCH_PLANS)


@pytest.mark.gpu
@bool_and_packed
def test_odd_lengths(target, kind):
    for queries, keys in (1, 1), (129, 1), (1, 129), (127, 255), (130, 31), (65, 385), (257, 130):
        for pattern in "full", "only the last key", "blocks of 50":
            single(target, pattern, queries, keys, kind).check_visible_keys(PLANS[:2])


@pytest.mark.gpu
@bool_and_packed
def test_more_tiles_than_a_word_has_bits(target, kind):
    for pattern in "blocks of 128", "sliding with sinks":
        check_values_and_keys(single(target, pattern, 130, 128 * 131 + 5, kind), PLANS)


def test_layouts_of_a_mask(target):
    p = single(target, "documents", 200, 656)
    mask = p.options.pop("custom_mask")
    layouts = [
        *(placed(mask, offset=offset) for offset in (1, 8)),
        *(placed(mask, strides) for strides in [(661, 1), (672, 1), (1, 200), (1400, 2)]),
        mask[-1:].expand_as(mask),
        mask[:, 500:501].expand_as(mask),
    ]
    for layout in layouts:
        p.using(custom_mask=layout).check_visible_keys(PLANS[:1])
    del p.options["custom_mask"]
    for offset in 1, 2, 7:
        p.using(packed_custom_mask=placed(pack_bits(mask), offset=offset))
        p.check_visible_keys(PLANS[:1])


@pytest.mark.on_cpu(kind=["flat"])
@bool_and_packed
def test_requests_that_read_the_same_mask(target, kind):
    """Together they have far more elements than the mask. The last ones read only its start."""
    requests = [(140, 500)] * (3 if target == "cpu" else 40) + [(70, 500), (100, 333)]
    whole = mask_like("blocks of 128", 140, 500)
    p = Batch(target, requests, (2, 1))
    p.masked(kind, masks=[whole.flatten()[: m * n].view(m, n) for m, n in requests])
    name = "packed_custom_mask" if kind == "packed" else "custom_mask"
    first, second = p.metadata["mask_indptr"][:2].tolist()
    p.metadata[name] = placed(p.metadata[name][:second])
    p.metadata["mask_indptr"].fill_(first)
    check_values_and_keys(p, BATCH_PLANS)


OPTIONS = {
    "left window": lambda p: {"window_left": 190},
    "both windows": lambda p: {"window_left": 300, "window_right": 7},
    "causal, which a mask replaces": lambda p: {"causal": True},
    "soft cap": lambda p: {"logits_soft_cap": 2.0},
    "alibi": lambda p: {"pos_encoding_mode": "ALIBI"},
    "sinks": lambda p: {"sinks": p.tensor(range(p.heads))},
    "negative scale": lambda p: {"sm_scale": -0.1},
    "invariance": lambda p: {"batch_invariant": True},
}


@pytest.mark.on_cpu(option=["both windows"])
@pytest.mark.parametrize("option", OPTIONS)
def test_options_apply_to_full_tiles_too(target, option):
    for pattern in "full", "blocks of 128":
        for p, plans in (single(target, pattern, 300, 700), PLANS), (batch(target, pattern), [{}]):
            p.using(**OPTIONS[option](p)).with_nan_before_the_window().check(plans)


@pytest.mark.on_cpu(kind=["packed"])
@bool_and_packed
def test_a_length_on_the_device(target, kind):
    """The mask shows keys past the length, in a tile that is otherwise full or empty."""
    for pattern in "full", "blocks of 128", "only the last key":
        for length in 0, 256, 333:
            single(target, pattern, 150, 700, kind).limited_to(length).check(PLANS)


@pytest.mark.gpu
def test_forms_of_the_keys(target):
    forms = [{"kv": "list", "page_size": 3}, {"page_size": 256}, {"kv": "ragged lens"}]
    forms += [{"kv": "padded ends"}, {"variant": Variant(F16, E4M3), "page_size": 64}]
    for form in forms:
        batch(target, "blocks of 128", **form).check(BATCH_PLANS)
    many = [(1 + b % 40, 100 + 3 * b) for b in range(140)]
    batch(target, "blocks of 50", "packed", many).check(BATCH_PLANS)


@pytest.mark.gpu
def test_a_graph_follows_the_mask(target):
    p = batch(target, "empty")
    with planned(kernel=target):
        p.run()
        graph, results = capture(p.run)
    for pattern in "documents", "full", "empty", "blocks of 128":
        masks = [mask_like(pattern, m, n).cuda() for m, n in p.requests]
        start = int(p.metadata["mask_indptr"][0])
        p.metadata["custom_mask"][start:] = torch.cat([mask.flatten() for mask in masks])
        p.masks = masks
        graph.replay()
        assert_no_faults(pattern, *p.faults(results, *p.expectation()))
