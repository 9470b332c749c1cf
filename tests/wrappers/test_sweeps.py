"""Seeded sweeps of FlashInfer's wrappers and batch functions."""

import pytest
import torch
import torch.nn.functional as F

from tests.attention.batches import Batch, Capacity
from tests.attention.draws import (
    BATCH_KERNELS,
    INDEX_TYPES,
    LAYOUTS,
    OUT_TYPES,
    heads,
    logit_options,
    page_size,
    requests,
    scale,
    scatter_batch,
    sinks,
)
from tests.attention.problems import DEFAULT, Variant
from tests.support.checking import BF16, E4M3, F16, F32, describe, poisoned
from tests.support.sweeping import sweep
from tests.support.wrappers import (
    WRAPPERS,
    Graph,
    Wrapped,
    check,
    deepseek,
    deepseek_lse,
    lengths_of,
    mask_of,
    on_host,
    problem_for,
    trtllm_context,
    trtllm_decode,
)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
@pytest.mark.parametrize("kind", WRAPPERS)
@sweep
def test_wrappers(draw, device, kind, graph):
    form = {"page_size": page_size(draw)}
    if kind != "decode":
        form |= {"causal": draw.flip(), "padding_tokens": draw.randint(0, 2)}
    if kind == "mla":
        p = problem_for(kind, device, requests(draw), heads=draw.randint(1, 20), **form)
        p.using(sm_scale=scale(draw, p, unit=0.04))
    else:
        variant, position, modifiers = draw.choice(BATCH_KERNELS[:5])
        form |= {"heads": heads(draw), "variant": variant, "layout": draw.choice(LAYOUTS)}
        form["stacked"] = kind != "ragged" and draw.flip()
        p = problem_for(kind, device, requests(draw), **form)
        p.using(**logit_options(draw, p, position, modifiers))
        p.using(**draw.some_of(**{f"{x}_scale": scale(draw, p) for x in "qkv"}))
    if kind != "ragged":
        p.using(**draw.some_of(sinks=sinks(draw, p)))
    scatter_batch(draw, p.using(batch_invariant=draw.random() < 0.2))
    wrapped, mask = Wrapped(kind, p, graph), {}
    if kind in ("paged", "ragged") and modifiers and not graph:
        mask = mask_of(p.masked("flat"), packed=draw.flip())
    wrapped.plan(p, on_host(p) if draw.flip() else None, **mask)
    p.run = lambda **outputs: wrapped.run(p, **outputs)
    p.check()


@pytest.mark.parametrize("kind", WRAPPERS)
@sweep
def test_wrappers_in_a_graph(draw, device, kind):
    batch, size = draw.randint(1, 5), page_size(draw)
    slots = (700 + size) * batch + 4 * size
    capacity = Capacity(batch if kind == "decode" else 40 * batch, 0, slots)
    form = {"page_size": size, "capacity": capacity, "index": draw.choice(INDEX_TYPES)}
    if kind != "decode":
        form["causal"] = draw.flip()
    if kind != "mla":
        form |= {"layout": draw.choice(LAYOUTS), **draw.some_of(window_left=draw.length() - 1)}
    is_masked = kind in ("paged", "ragged") and draw.flip()
    has_lengths = kind != "mla" and draw.flip()
    wrapped = graph = None
    for _ in range(3):
        most = 9 if is_masked else 40  # The masks have to fit their buffer.
        sizes = [
            (draw.randint(0, most), draw.one_of(0, *[draw.length()] * 5)) for _ in range(batch)
        ]
        p = problem_for(kind, device, sizes, **form)
        options = mask_of(p.masked("flat"), packed=draw.flip()) if is_masked else {}
        # Ragged keys take seq_lens only if the captured plan had them.
        if kind != "mla" and (has_lengths if not graph else draw.flip()):
            if has_lengths or kind != "ragged":
                options["seq_lens"] = lengths_of(p, draw.one_of("cpu", device))
        wrapped = wrapped or Wrapped(kind, p, graph=True)
        wrapped.plan(p, on_host(p) if draw.flip() else None, **options)
        graph = graph or Graph(wrapped, p)
        check(p, graph.replay(p))


@pytest.mark.parametrize("function", ["decode", "ragged decode", "tree decode", "context"])
@sweep
def test_trtllm(draw, device, function):
    uniform, layout = function in ("decode", "tree decode"), draw.choice(LAYOUTS)
    form = {"page_size": page_size(draw), "stacked": draw.flip(), "layout": layout}
    form |= {"q": "uniform" if uniform else "ragged", "causal": True}
    variant = DEFAULT if "tree" in function else draw.one_of(DEFAULT, Variant(F16, E4M3))
    p = Batch(device, requests(draw, function != "decode", uniform), heads(draw), variant, **form)
    options = draw.some_of(window_left=draw.length() - 1, sinks=sinks(draw, p))
    p.using(**options, sm_scale=scale(draw, p, unit=0.1), v_scale=scale(draw, p))
    options |= {"bmm1_scale": p.options["sm_scale"], "bmm2_scale": p.options["v_scale"]}
    if function == "tree decode":
        tree = p.masked("packed tree").metadata["tree_mask"]
        options["mask"] = F.pad(tree, (0, -tree.shape[-1] % 4)).view(torch.uint16)
        if p.queries[0] == 1:
            p.masks = None
    scatter_batch(draw, p)
    if uniform:
        options["q_len_per_req"] = p.queries[0]
    elif function == "context":
        options["causal"] = p.options["causal"] = draw.flip()
    else:
        options["cum_seq_lens_q"] = p.metadata["q_indptr"]
    call = trtllm_context if function == "context" else trtllm_decode
    p.run = lambda **outputs: call(p, kv_layout=layout, **options, **outputs)
    p.check()


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=describe)
@sweep
def test_deepseek(draw, device, dtype):
    sizes = [(draw.randint(33, 300), draw.length())] * draw.randint(1, 3)
    form = {"q": "4-D", "kv": "padded", "causal": True, "o_dtype": draw.choice(OUT_TYPES)}
    p = Batch(device, sizes, heads(draw, 2), Variant(dtype, dtype, 192), **form)
    scatter_batch(draw, p)
    p.using(sm_scale=scale(draw, p, unit=0.07), v_scale=scale(draw, p))

    def run(out, lse):
        pairs = poisoned((*lse.shape, 2), F32, device)
        given = {"scale_bmm1": p.options["sm_scale"], "scale_bmm2": p.options["v_scale"]}
        deepseek(p, out=out, lse=pairs, **given)
        lse.copy_(deepseek_lse(pairs, dtype))

    p.run = run
    p.check()
