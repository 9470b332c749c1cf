"""With `batch_invariant`, a row's bits depend on its own q, keys and options alone.

A prompt is prefilled by itself and checked for accuracy. Its rows must then come out the same in
chunks and in decodes, among any neighbours, in every form of the cache, and from every function.
"""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from flashinfer_lite import decode, flash_attn, single_prefill_with_kv_cache
from flashinfer_lite.reference._common import CPU_PATHS
from tests.attention import draws
from tests.attention.batches import KV_FORMS, PAGED_FORMS, Batch, Mla
from tests.attention.masks import mask_like
from tests.attention.model_data import update
from tests.attention.problems import ALIBI, ROPE, Variant
from tests.support.checking import BF16, E4M3, F16, assert_same_bits, bits
from tests.support.running import planned
from tests.support.sweeping import Draw, sweep
from tests.support.wrappers import WRAPPERS, Wrapped, entry_point, problem_for, workspace

FP8_KV = Variant(F16, E4M3)


class Prompt:
    """One causal request, and the results of prefilling it whole under each choice of kernel."""

    def __init__(self, target, length, configure=lambda p: p, kind=Batch, **form):
        self.target, self.kind, self.form = target, kind, form
        self.whole = p = kind(target, [(length, length)], causal=True, batch_invariant=True, **form)
        # Logits rise or fall along the keys, at a rate of each row's and head's own. So some rows
        # rescale at a tile, others come close to it, and their neighbours never do.
        rates = torch.tensor([0, 0, 0, 1, 2, 5, 8, -3])[torch.randint(8, p.q.shape[:2])]
        p.q[..., 0] = rates
        p.dense_k[..., 0].copy_(torch.linspace(0, length / 10, length)[:, None])
        p.store()
        configure(p)
        p.check([{}])
        kernels = {"cpu": [None], "warp": ["warp"], "hopper": [None, "hopper"]}[target]
        self.expected = {}
        for kernel in kernels:
            with planned(kernel=kernel):
                self.expected[kernel] = p.run()

    def check(self, case, run, spans, **plan):
        """`run` must give the rows of these (start, end) spans of the prompt, one after another."""
        __tracebackhide__ = True
        for kernel, whole in self.expected.items():
            with planned(kernel=kernel, **plan):
                results = run()
            expected = [torch.cat([x[start:end] for start, end in spans]) for x in whole]
            assert_same_bits(f"{kernel=} {plan} rows {spans} of {case}", results, expected)

    def check_in_a_batch(self, draw, spans, neighbours=(), **form):
        """Each span is a request of its own, at a random place among the `neighbours`."""
        __tracebackhide__ = True
        whole, count = self.whole, len(spans) + len(neighbours)
        places, requests = sorted(draw.sample(range(count), len(spans))), [*neighbours]
        for place, (start, end) in zip(places, spans, strict=True):
            requests.insert(place, (end - start, end))
        p = self.kind(self.target, requests, **self.form | form).using(**whole.options)
        q, sequences = p.q.flatten(0, -3), p.sequences()
        update(q, lambda x: x * draw.one_of(1, 100))  # The neighbours' logits may be huge.
        rows = []
        for place, (start, end) in zip(places, spans, strict=True):
            rows.append(p.first_rows[place] + torch.arange(end - start))
            bits(q)[rows[-1]] = bits(whole.q)[start:end]
            for own, source in zip(sequences[place][1:], whole.sequences()[0][1:], strict=True):
                bits(own).copy_(bits(source)[:end])
        p.store()
        p.with_nan_before_the_window().with_garbage_pages_before_the_window()
        if whole.masks:
            masks = [mask_like("blocks of 50", m, n) for m, n in requests]
            for place, (start, end) in zip(places, spans, strict=True):
                masks[place] = whole.masks[0][start:end, :end].cpu()
            p.masked(draw.one_of("flat", "packed"), masks=masks)
        if "block_tables" in p.metadata:
            spare = draw.one_of(0, 1, 4000)
            p.metadata["block_tables"] = F.pad(p.metadata["block_tables"], (0, spare), value=-1)

        def run():
            out, lse = p.run()
            return out.flatten(0, -3)[torch.cat(rows)], lse.flatten(0, -2)[torch.cat(rows)]

        plan = draw.some_of(splits=3, schedule=draw.one_of("grid", "stream_k"), pairs=True)
        self.check(p, run, spans, **plan, sm_count=draw.one_of(0, 0, 5))

    def check_alone(self, start, end):
        """The functions for a single request, on its keys and on a longer buffer with a length."""
        __tracebackhide__ = True
        p = self.whole
        for length, limit in (end, None), (p.keys[0], p.tensor(end, torch.int32)):
            given = p.options | {"k": p.dense_k[:length], "v": p.dense_v[:length], "kv_len": limit}
            mask = p.masks and p.masks[0][start:end, :length]
            prefill = partial(single_prefill_with_kv_cache, custom_mask=mask, **given)
            run = partial(prefill, p.q[start:end], return_lse=True)
            self.check(f"a single prefill, kv_len {limit}", run, [(start, end)])
            if mask is None:
                del given["causal"]
                run = partial(decode_one, p.q[end - 1], **given)
                self.check(f"a single decode, kv_len {limit}", run, tokens(end - 1))


def decode_one(q, **arguments):
    return [x[None] for x in decode.single_decode_with_kv_cache(q, return_lse=True, **arguments)]


def tokens(*positions):
    return [(position, position + 1) for position in positions]


def with_a_mask(p):
    return p.masked("flat", masks=[mask_like("blocks of 50", *p.requests[0]).tril()])


def with_sinks(p):
    return p.using(sinks=p.tensor(torch.linspace(-3, 9, p.heads)))


# Each is the form of a batch, and what sets its options.
LAYERS = {
    "fp16": ({}, lambda p: p),
    "bf16": ({"variant": Variant(BF16, BF16)}, lambda p: p),
    "one head a group": ({"heads": (2, 2)}, lambda p: p.using(sm_scale=0.2, v_scale=0.3)),
    "window and sinks": ({"heads": (7, 1)}, lambda p: with_sinks(p).using(window_left=200)),
    "short window": ({}, lambda p: p.using(window_left=9)),
    "fp8": ({"variant": FP8_KV}, lambda p: p.using(k_scale=p.tensor(0.7), v_scale=1.3)),
    "rope": ({}, lambda p: p.using(**ROPE)),
    "soft cap": ({}, lambda p: p.using(logits_soft_cap=30.0)),
    "alibi": ({}, lambda p: p.using(**ALIBI)),
    "mask": ({}, with_a_mask),
    "mla": ({"kind": Mla}, with_sinks),
    "mla of 128 heads": ({"kind": Mla, "heads": 128}, lambda p: p),
}


@pytest.mark.on_cpu(layer=["fp16", "window and sinks", "rope", "mask", "mla"])
@pytest.mark.parametrize("layer", LAYERS)
def test_prefilled_in_chunks_or_decoded(target, layer):
    form, configure = LAYERS[layer]
    # The CPU has no tiles whose edges matter, and 128 heads make many rows of few tokens.
    shrink = 25 if target == "cpu" else 4 if "128" in layer else 1
    draw, length = Draw(layer), 1500 // shrink
    prompt = Prompt(target, length, configure, **form)
    for edges in (1024,), (248, 1272):
        spans = [*itertools.pairwise([0, *(edge // shrink for edge in edges), length])]
        for span in spans:
            prompt.check_in_a_batch(draw, [span], page_size=draw.one_of(1, 16, 64, 256))
            if prompt.kind is Batch:
                prompt.check_alone(*span)
        prompt.check_in_a_batch(draw, spans, [(1, 700), (0, 0), (33, 90)], kv="list lens")
    decodes = tokens(*(n // shrink for n in (0, 63, 127, 128, 129, 700, 1023, 1024, 1499)))
    prompt.check_in_a_batch(draw, decodes[-1:], q="uniform")
    prompt.check_in_a_batch(draw, decodes, q="uniform")
    prompt.check_in_a_batch(draw, decodes, [(length // 8, length // 4)])
    speculated = [(end - 4, end) for end in (4, 130 // shrink, length)]
    prompt.check_in_a_batch(draw, speculated, q="4-D")


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["fp16", "window and sinks", "mla"])
def test_batches_of_1_to_300(target, layer):
    form, configure = LAYERS[layer]
    draw, prompt = Draw(layer), Prompt(target, 1100, configure, **form)
    for size in 1, 2, 7, 33, 128, 129, 300:
        neighbours = [(1, draw.randint(0, 300)) for _ in range(size - 1)]
        prompt.check_in_a_batch(draw, tokens(1099), neighbours, q="uniform")
        prompt.check_in_a_batch(draw, [(1000, 1100)], neighbours)


@pytest.mark.parametrize("family", ["plain", "other variants", "mla"])
@sweep
def test_sweep(draw, target, family):
    on_cpu = target == "cpu"
    length = draw.randint(1, 30) if on_cpu else draw.length()
    if family == "mla":
        form, configure = {"kind": Mla, "heads": draw.randint(1, 40)}, with_sinks
    else:
        kernels = draws.BATCH_KERNELS[:1] if family == "plain" else draws.BATCH_KERNELS[1:5]
        variant, position, modifiers = draw.choice(kernels)
        form = {"variant": variant, "heads": draws.heads(draw)}

        def configure(p):
            p.using(**draws.logit_options(draw, p, position, modifiers))
            p.using(**draw.some_of(sinks=draws.sinks(draw, p), v_scale=draws.scale(draw, p)))

    prompt = Prompt(target, length, configure, **form)
    edges = sorted({0, length, *(draw.randint(0, length) for _ in range(3))})
    spans = [*itertools.pairwise(edges), *tokens(*draw.choices(range(length), k=3))]
    for _ in range(2):
        neighbours = [(min(m, 3), n) if on_cpu else (m, n) for m, n in draws.requests(draw)]
        cache = {"kv": draw.choice(PAGED_FORMS[::2] if family == "mla" else KV_FORMS)}
        cache |= {"page_size": draws.page_size(draw), "index": draw.index_type()}
        if family != "mla":
            cache["layout"] = draw.choice(draws.LAYOUTS)
        some = draw.sample(spans, draw.randint(1, len(spans)))
        prompt.check_in_a_batch(draw, some, neighbours[: draw.randint(0, 7)], **cache)
    if family != "mla":
        prompt.check_alone(*draw.choice(spans))


def test_flash_attn_with_one_split(device):
    p = Batch(device, [(300, 300)] if device == "cuda" else [(20, 20)], q="4-D", kv="padded")
    edges = p.tensor([0, p.keys[0]], torch.int32)
    options = {"causal": True, "batch_invariant": True}
    whole = flash_attn.flash_attn_func(p.q, p.k, p.v, **options)
    ragged = flash_attn.flash_attn_varlen_func(
        p.q[0], p.k[0], p.v[0], edges, edges, 300, 300, **options
    )
    last = flash_attn.flash_attn_with_kvcache(p.q[:, -1:], p.k, p.v, causal=True, num_splits=1)
    assert_same_bits("flash-attn", [ragged, last], [whole[0], whole[:, -1:]])


@pytest.fixture
def asked(monkeypatch):
    """The `batch_invariant` of each call that reaches the reference."""
    given = []
    for operator in "batch_attention", "mla_attention":
        monkeypatch.setitem(
            CPU_PATHS, operator, lambda batch_invariant=False, **_: given.append(batch_invariant)
        )
    return given


@pytest.mark.parametrize(
    "name", ["trtllm decode", "trtllm context", "trtllm ragged", "xqa", "deepseek"]
)
def test_an_adapter_passes_it_on(asked, name):
    _, call = entry_point(name)
    call()
    call(batch_invariant=True)
    assert asked == [False, True]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_way_to_ask_a_wrapper(asked, kind):
    p = problem_for(kind, "cpu", [(1, 5), (1, 20)])
    wrapped, ways = Wrapped(kind, p), [({"batch_invariant": True}, True), ({}, False)]
    if kind != "mla":
        ways += [({"disable_split_kv": True}, True), ({"fixed_split_size": 2048}, True)]
        ways += [({"fixed_split_size": -1}, False)]
    for options, _ in ways:
        wrapped.plan(p, **options).run(p)
    wrapped.wrapper = WRAPPERS[kind][0](workspace("cpu"), batch_invariant=True)
    wrapped.plan(p).run(p)
    assert asked == [is_on for _, is_on in ways] + [True]


def test_fast_decode_plan_passes_it_on(asked):
    p = problem_for("decode", "cpu", [(1, 5), (1, 20)])
    wrapped = Wrapped("decode", p)
    arguments = wrapped.wrapper, *(p.metadata[name] for name in wrapped.names), 8, 2, 128, 16
    for options in {"batch_invariant": True}, {"fixed_split_size": 64}, {}:
        decode.fast_decode_plan(*arguments, **options)
        wrapped.run(p)
    assert asked == [True, True, False]
