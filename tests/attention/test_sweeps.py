"""Seeded sweeps of attention over shapes, strides, types, options and plans.

They keep to variants that other tests build. --sweep-cases and --sweep-seed go further.
"""

import pytest

import flashinfer_lite
from tests.attention.batches import CLUSTER_GRID, KV_FORMS, MASKS, PAGED_FORMS, Batch, Mla
from tests.attention.draws import (
    BATCH_KERNELS,
    INDEX_TYPES,
    LAYOUTS,
    OUT_TYPES,
    heads,
    logit_options,
    page_size,
    requests,
    right_window_and_slopes,
    scale,
    scatter_batch,
    sinks,
)
from tests.attention.masks import any_mask
from tests.attention.model_data import like_a_model
from tests.attention.problems import DECODE, DEFAULT, ROPE, Attention, Variant, pack_bits
from tests.support.checking import BF16, E4M3, F16, describe
from tests.support.sweeping import sweep

FP8 = Variant(E4M3, E4M3)
SINGLE_KERNELS = [
    *BATCH_KERNELS,
    (DEFAULT, ROPE, True),
    (Variant(BF16, E4M3), {}, False),
    (Variant(dim=72), {}, False),
    (Variant(dim=256), {}, False),
    (Variant(dim=512), {}, False),
    (FP8, {}, False),
]
few_and_many_rows = pytest.mark.parametrize("many_rows", [False, True], ids=["few", "many"])


@pytest.mark.on_cpu(variant=[DEFAULT], many_rows=[False])
@few_and_many_rows
@pytest.mark.parametrize("variant, position, modifiers", SINGLE_KERNELS, ids=str)
@sweep
def test_attention(draw, target, variant, position, modifiers, many_rows):
    queries = draw.randint(17, 200) if many_rows else draw.randint(1, 4)
    if not many_rows and variant != FP8 and draw.flip():
        queries = DECODE
    counts = heads(draw, 9 if many_rows else 16 // (queries or 1))
    p = Attention(target, queries, draw.length(), counts, variant, kv_layout=draw.choice(LAYOUTS))
    p.q, p.k, p.v = map(draw.scattered, (p.q, p.k, p.v))
    if draw.flip():
        p.limited_to(draw.randint(0, p.keys), draw.choice(INDEX_TYPES))
    p.using(**logit_options(draw, p, position, modifiers))
    p.using(**right_window_and_slopes(draw, p, modifiers))
    p.using(**draw.some_of(k_scale=scale(draw, p), v_scale=scale(draw, p), sinks=sinks(draw, p)))
    if queries is DECODE:
        p.using(**draw.some_of(q_scale=scale(draw, p)))
    else:
        per_head = {"scale_q": p.heads, "scale_k": p.kv_heads, "scale_v": p.kv_heads}
        scales = {name: scale(draw, p, count) for name, count in per_head.items()}
        p.using(**draw.some_of(**scales, causal=True))
        if variant == FP8 or draw.flip():
            p.using(o_dtype=draw.choice(OUT_TYPES))
        if draw.flip():
            p.function = flashinfer_lite.single_prefill_with_kv_cache_return_lse
        if modifiers and draw.flip():
            mask = any_mask(draw, queries, p.keys).to(p.device)
            if draw.flip():
                p.using(packed_custom_mask=draw.scattered(pack_bits(mask), 1))
            else:
                p.using(custom_mask=draw.strided(mask))
    like_a_model(draw, p.using(batch_invariant=draw.random() < 0.2))
    plan = {"splits": draw.randint(1, 20), "merge": draw.one_of("cluster", "kernel")}
    p.check([{}, draw.some_of(**plan, pairs=True, sm_count=draw.randint(1, 200))])


def batch_form(draw, kv_forms, many_rows):
    q = draw.one_of("ragged", "ragged", "uniform", "4-D")
    return {
        "requests": requests(draw, many_rows, q != "ragged"),
        "q": q,
        "kv": draw.choice(kv_forms),
        "page_size": page_size(draw),
        "padding_tokens": draw.randint(0, 3) if q == "ragged" else 0,
        **draw.some_of(max_q_len=draw.randint(1, 20), causal=True),
    }


@pytest.mark.on_cpu(variant=[DEFAULT], many_rows=[False])
@few_and_many_rows
@pytest.mark.full_cross(target=["warp"], variant=[Variant(dim=64), Variant(BF16, BF16, 192)])
@pytest.mark.parametrize("variant, position, modifiers", BATCH_KERNELS, ids=str)
@sweep
def test_batch(draw, target, variant, position, modifiers, many_rows):
    form = batch_form(draw, KV_FORMS, many_rows) | {"layout": draw.choice(LAYOUTS)}
    may_stack = "ragged" not in form["kv"] and variant.dim == variant.value_dim
    p = Batch(target, heads=heads(draw), variant=variant, stacked=may_stack and draw.flip(), **form)
    if form["kv"] in PAGED_FORMS and draw.flip():
        p.sharing(draw.randint(0, draw.choice(p.keys)))
    if modifiers and any(p.queries) and draw.flip():
        p.masked(draw.choice(MASKS), masks=[any_mask(draw, m, n) for m, n in p.requests])
    if "padded" in form["kv"] and draw.flip():
        density = draw.one_of(0.002, 0.3)
        # Padding between keys has kernels of its own, which would double the builds of a variant.
        if not position and (variant == DEFAULT or draw.is_long and variant == Variant(BF16, BF16)):
            p.padded_between_keys(density)
    scatter_batch(draw, p)
    per_head = {"q_scale": p.heads, "k_scale": p.kv_heads, "v_scale": p.kv_heads, "o_scale": 0}
    scales = {name: scale(draw, p, count) for name, count in per_head.items()}
    p.using(**draw.some_of(**scales, sinks=sinks(draw, p), o_dtype=draw.choice(OUT_TYPES)))
    p.using(**logit_options(draw, p, position, modifiers))
    p.using(**right_window_and_slopes(draw, p, modifiers, len(p.requests)))
    p.using(batch_invariant=draw.random() < 0.2)
    if not p.shared_spans:  # The keys before one request's window may lie in another's.
        like_a_model(draw, p.with_garbage_pages_before_the_window())
    overrides = draw.some_of(schedule=draw.one_of("grid", "stream_k"), pairs=True)
    plans = [{}, {"sm_count": draw.randint(1, 300)} | overrides]
    p.check(plans if many_rows else [*plans, CLUSTER_GRID])


@pytest.mark.slow
@pytest.mark.on_cpu(dtype=[F16], many_heads=[False])
@pytest.mark.parametrize("many_heads", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=describe)
@sweep
def test_mla(draw, target, dtype, many_heads):
    count = draw.randint(21, 130) if many_heads else draw.randint(1, 20)
    form = batch_form(draw, ["table", "list lens"], many_rows=not many_heads)
    p = Mla(target, heads=count, dtype=dtype, separate=draw.flip(), **form)
    scatter_batch(draw, p)
    scales = {"sm_scale": scale(draw, p, unit=0.04), "v_scale": scale(draw, p)}
    p.using(**draw.some_of(**scales, sinks=sinks(draw, p)))
    like_a_model(draw, p.using(batch_invariant=draw.random() < 0.2))
    p.check([{}, {"sm_count": draw.randint(1, 300)}])
