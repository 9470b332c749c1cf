"""Seeded sweeps of every function over shapes, strides, types, options and plans.

They keep to variants that other tests build. --sweep-cases and --sweep-seed go further.
"""

import pytest
import torch
import torch.nn.functional as F
from batches import KV_FORMS, MASKS, Batch, Mla
from checking import BF16, E4M3, F16, F32, describe, poisoned
from hypothesis import strategies as st
from problems import (
    ALIBI,
    DECODE,
    DEFAULT,
    MERGES,
    NORM_TYPES,
    NORMS,
    ROPE,
    Attention,
    Norm,
    Variant,
    check_merge,
    merge_inputs,
    pack_bits,
)
from sweeping import lengths, one_of, scattered, strided, sweep
from test_adapters import (
    LN2,
    WRAPPERS,
    Wrapped,
    deepseek,
    mask_of,
    on_host,
    problem_for,
    trtllm_context,
    trtllm_decode,
)

import flashinfer_lite

FP8 = Variant(E4M3, E4M3)
# (variant, position, modifiers)
BATCH_KERNELS = [
    (DEFAULT, {}, False),
    (DEFAULT, {}, True),
    (DEFAULT, ROPE, False),
    (Variant(BF16, BF16), {}, False),
    (Variant(F16, E4M3), {}, False),
    (Variant(BF16, BF16, 192), {}, False),
    (Variant(dim=64), {}, False),
]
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

layouts = one_of("NHD", "HND")
index_types = one_of(torch.int32, torch.int64)
page_sizes = st.integers(1, 40) | one_of(16, 64, 128, 256)
windows = lengths | st.integers(0, 9)
plans = st.fixed_dictionaries(
    {},
    optional={
        "splits": st.integers(1, 20),
        "merge": one_of("cluster", "kernel"),
        "sm_count": st.integers(1, 200),
    },
)
batch_plans = st.integers(1, 300).map(lambda count: [{}, {"sm_count": count}])


def some_of(draw, **optional):
    return draw(st.fixed_dictionaries({}, optional=optional))


def scales(p, heads=0, unit=1.0):
    """A float, a tensor, or a tensor of one for each of `heads`."""
    values = one_of(0.5, 1.25, -1.0, 0.0).map(lambda value: unit * value)
    per_head = [st.lists(values, min_size=heads, max_size=heads).map(p.tensor)] if heads else []
    return st.one_of(values, values.map(p.tensor), *per_head)


def sinks(p):
    return one_of(F32, F16, BF16).map(lambda dtype: p.tensor(3 * torch.randn(p.heads), dtype))


def draw_logits(draw, p, position, modifiers):
    """The options that every form of attention but MLA has."""
    optional = {"window_left": windows, "sm_scale": scales(p, unit=p.q.shape[-1] ** -0.5)}
    if position:
        optional |= {"rope_scale": one_of(0.5, 8.0), "rope_theta": one_of(500.0, 1e6)}
    if not modifiers:
        return position | some_of(draw, **optional)
    soft_cap = {"logits_soft_cap": draw(one_of(1.0, 30.0))}
    chosen = draw(one_of(soft_cap, ALIBI, soft_cap | ALIBI, {}))
    return chosen | position | some_of(draw, **optional)


def draw_heads(draw, most_group=9):
    group, kv_heads = draw(st.integers(1, most_group)), draw(st.integers(1, 3))
    return group * kv_heads, kv_heads


@few_and_many_rows
@pytest.mark.parametrize("variant, position, modifiers", SINGLE_KERNELS, ids=str)
@sweep
def test_attention(draw, target, variant, position, modifiers, many_rows):
    few = st.integers(1, 4) if variant == FP8 else st.just(DECODE) | st.integers(1, 4)
    queries = draw(st.integers(17, 200) if many_rows else few)
    heads = draw_heads(draw, 9 if many_rows else 16 // (queries or 1))
    p = Attention(target, queries, draw(lengths), heads, variant, kv_layout=draw(layouts))
    p.q, p.k, p.v = (scattered(draw, x) for x in (p.q, p.k, p.v))
    if draw(st.booleans()):
        p.limited_to(draw(st.integers(0, p.keys)), draw(index_types))
    p.using(**draw_logits(draw, p, position, modifiers))
    p.using(**some_of(draw, k_scale=scales(p), v_scale=scales(p), sinks=sinks(p)))
    if queries is DECODE:
        p.using(**some_of(draw, q_scale=scales(p)))
    else:
        per_head = {"scale_q": scales(p, p.heads), "scale_k": scales(p, p.kv_heads)}
        p.using(**some_of(draw, **per_head, scale_v=scales(p, p.kv_heads), causal=st.just(True)))
        if variant == FP8 or draw(st.booleans()):
            p.using(o_dtype=draw(one_of(F16, BF16)))
            p.function = flashinfer_lite.single_prefill_with_kv_cache_return_lse
        if modifiers and draw(st.booleans()):
            mask = p.mask(draw(one_of(0.02, 0.5)))
            if draw(st.booleans()):
                p.using(packed_custom_mask=scattered(draw, pack_bits(mask), 1))
            else:
                p.using(custom_mask=strided(draw, mask))
    p.check([{}, draw(plans)])


def draw_requests(draw, many_rows=True, uniform=False):
    queries = st.integers(0, 9) | st.integers(10, 150) if many_rows else st.integers(0, 4)
    request = st.tuples(st.just(1) | queries, lengths | st.integers(0, 20))
    requests = draw(st.lists(request, min_size=1, max_size=7))
    return [(max(requests)[0] or 1, keys) for _, keys in requests] if uniform else requests


def draw_form(draw, kv_forms, many_rows):
    q = draw(one_of("ragged", "ragged", "uniform", "4-D"))
    return {
        "requests": draw_requests(draw, many_rows, q != "ragged"),
        "q": q,
        "kv": draw(one_of(*kv_forms)),
        "page_size": draw(page_sizes),
        "margin": draw(st.integers(0, 3)) if q == "ragged" else 0,
        "max_q_len": draw(st.none() | st.integers(1, 20)),
        "causal": draw(st.booleans()),
    }


def scatter_batch(draw, p):
    """Lays the inputs out anew, and gives each index tensor its own type and strides."""
    p.q, p.k = scattered(draw, p.q), scattered(draw, p.k)
    if p.v is not None and not isinstance(p, Mla):
        p.v = scattered(draw, p.v)
    for name, x in p.metadata.items():
        if name != "kv_layout" and x.dtype != torch.uint8:
            x = x if x.dtype == torch.bool else x.to(draw(index_types))
            p.metadata[name] = strided(draw, x)


@few_and_many_rows
@pytest.mark.parametrize("variant, position, modifiers", BATCH_KERNELS, ids=str)
@sweep
def test_batch(draw, target, variant, position, modifiers, many_rows):
    form = draw_form(draw, KV_FORMS, many_rows) | {"layout": draw(layouts)}
    may_stack = "ragged" not in form["kv"] and variant.dim == variant.value_dim
    form["stacked"] = may_stack and draw(st.booleans())
    p = Batch(target, heads=draw_heads(draw), variant=variant, **form)
    if modifiers and any(p.queries) and draw(st.booleans()):
        p.masked(draw(one_of(*MASKS)))
    scatter_batch(draw, p)
    per_head = {"q_scale": scales(p, p.heads), "k_scale": scales(p, p.kv_heads)}
    p.using(**some_of(draw, **per_head, v_scale=scales(p, p.kv_heads), o_scale=scales(p)))
    p.using(**some_of(draw, sinks=sinks(p), o_dtype=one_of(F16, BF16)))
    p.using(**draw_logits(draw, p, position, modifiers)).check(draw(batch_plans))


@pytest.mark.parametrize("many_heads", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=describe)
@sweep
def test_mla(draw, target, dtype, many_heads):
    heads = draw(st.integers(21, 130) if many_heads else st.integers(1, 20))
    form = draw_form(draw, ["table", "list lens"], many_rows=not many_heads)
    p = Mla(target, heads=heads, dtype=dtype, separate=draw(st.booleans()), **form)
    scatter_batch(draw, p)
    p.using(**some_of(draw, sm_scale=scales(p, unit=0.04), v_scale=scales(p), sinks=sinks(p)))
    p.check(draw(batch_plans))


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
@pytest.mark.parametrize("kind", WRAPPERS)
@sweep
def test_wrappers(draw, device, kind, graph):
    form = {"page_size": draw(page_sizes), "index": draw(index_types)}
    if kind != "decode":
        form |= {"causal": draw(st.booleans()), "margin": draw(st.integers(0, 2))}
    if kind == "mla":
        p = problem_for(kind, device, draw_requests(draw), heads=draw(st.integers(1, 20)), **form)
        p.using(**some_of(draw, sm_scale=scales(p, unit=0.04)))
    else:
        variant, position, modifiers = draw(one_of(*BATCH_KERNELS[:5]))
        form |= {"heads": draw_heads(draw), "variant": variant, "layout": draw(layouts)}
        form["stacked"] = kind != "ragged" and draw(st.booleans())
        p = problem_for(kind, device, draw_requests(draw), **form)
        p.using(**draw_logits(draw, p, position, modifiers))
        p.using(**some_of(draw, q_scale=scales(p), k_scale=scales(p), v_scale=scales(p)))
    if kind != "ragged":
        p.using(**some_of(draw, sinks=sinks(p)))
    scatter_batch(draw, p)
    wrapped, mask = Wrapped(kind, p, graph), {}
    if kind in ("paged", "ragged") and modifiers and not graph and draw(st.booleans()):
        mask = mask_of(p.masked("flat"), packed=draw(st.booleans()))
    wrapped.plan(p, on_host(p) if draw(st.booleans()) else None, **mask)
    p.run = lambda **outputs: wrapped.run(p, **outputs)
    p.check()


@pytest.mark.parametrize("function", ["decode", "ragged decode", "tree decode", "context"])
@sweep
def test_trtllm(draw, device, function):
    uniform, layout = function in ("decode", "tree decode"), draw(layouts)
    form = {"page_size": draw(page_sizes), "stacked": draw(st.booleans()), "layout": layout}
    form |= {"q": "uniform" if uniform else "ragged", "causal": True}
    variant = DEFAULT if "tree" in function else draw(one_of(DEFAULT, Variant(F16, E4M3)))
    requests = draw_requests(draw, function != "decode", uniform)
    p = Batch(device, requests, draw_heads(draw), variant, **form)
    p.using(**some_of(draw, window_left=windows, sinks=sinks(p)))
    options = {name: p.options[name] for name in p.options.keys() & {"window_left", "sinks"}}
    p.using(sm_scale=draw(scales(p, unit=0.1)), v_scale=draw(scales(p)))
    options |= {"bmm1_scale": p.options["sm_scale"], "bmm2_scale": p.options["v_scale"]}
    if function == "tree decode":
        tree = p.masked("packed tree").metadata["tree_mask"]
        options["mask"] = F.pad(tree, (0, -tree.shape[-1] % 4)).view(torch.uint16)
    scatter_batch(draw, p)
    if uniform:
        options["q_len_per_req"] = p.queries[0]
    elif function == "context":
        options["causal"] = p.options["causal"] = draw(st.booleans())
    else:
        options["cum_seq_lens_q"] = p.metadata["q_indptr"]
    call = trtllm_context if function == "context" else trtllm_decode
    p.run = lambda **outputs: call(p, kv_layout=layout, **options, **outputs)
    p.check()


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=describe)
@sweep
def test_deepseek(draw, device, dtype):
    requests = [(draw(st.integers(33, 300)), draw(lengths))] * draw(st.integers(1, 3))
    form = {"q": "4-D", "kv": "padded", "causal": True, "o_dtype": draw(one_of(BF16, F16))}
    p = Batch(device, requests, draw_heads(draw, 2), Variant(dtype, dtype, 192), **form)
    scatter_batch(draw, p)
    p.using(sm_scale=draw(scales(p, unit=0.07)), v_scale=draw(scales(p)))

    def run(out, lse):
        pairs = poisoned((*lse.shape, 2), F32, device)
        given = {"scale_bmm1": p.options["sm_scale"], "scale_bmm2": p.options["v_scale"]}
        deepseek(p, out=out, lse=pairs, **given)
        lse.copy_((pairs[..., 0] + pairs[..., 1].log()) / LN2)

    p.run = run
    p.check()


@pytest.mark.parametrize("name", NORMS)
@sweep
def test_norms(draw, device, name):
    width = draw(st.integers(1, 300) | st.integers(1, 2200).map(lambda n: 8 * n))
    shape = (*draw(st.lists(st.integers(1, 5), max_size=3)), width)
    optional = {"eps": one_of(1e-5, 0.5)}
    if "quant" in name:
        values = one_of(1.0, -0.5, 2e-3)
        optional["scale"] = values | values.map(lambda value: torch.tensor(value, device=device))
    problem = Norm(name, device, shape, draw(one_of(*NORM_TYPES)), **some_of(draw, **optional))
    unit = draw(one_of(16, 8, 1, None))
    for argument, x in problem.arguments.items():
        if isinstance(x, torch.Tensor) and x.dim():
            problem.arguments[argument] = scattered(draw, x, unit) if unit else strided(draw, x)
    problem.check()


@pytest.mark.parametrize("name", MERGES)
@sweep
def test_merges(draw, device, name):
    tokens, parts, heads = (draw(st.integers(1, most)) for most in (9, 40, 5))
    dim = draw(st.integers(1, 300) | st.integers(1, 80).map(lambda n: 8 * n))
    shape = tokens, parts if name == "merge_states" else 2, heads, dim
    v, s = merge_inputs(device, shape, draw(one_of(F16, BF16, F32)))
    mask = None
    if name == "merge_state_in_place" and draw(st.booleans()):
        mask = strided(draw, (torch.rand(tokens) < 0.5).to(device))
    elif draw(st.booleans()):
        empty = (torch.rand(s.shape) < 0.5).to(device)
        v.masked_fill_(empty[..., None], torch.nan), s.masked_fill_(empty, -torch.inf)
    check_merge(name, scattered(draw, v, draw(one_of(8, 1))), strided(draw, s), mask)
