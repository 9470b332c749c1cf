"""The calls of attention that the tests of every operator and the sanitizers run."""

import torch

from flashinfer_lite import _native
from tests.attention.batches import CLUSTER_GRID, DECODES, MIXED, PROMPTS, UNEVEN, Batch, Mla
from tests.attention.masks import mask_like
from tests.attention.problems import ALIBI, DECODE, DEFAULT, ROPE, Attention, Variant, pack_bits
from tests.support.checking import BF16, E4M3, F16, poisoned
from tests.support.running import Call

FP8_KV, FP8 = Variant(F16, E4M3), Variant(E4M3, E4M3)


def using(**options):
    return lambda p: p.using(**options)


def masked(p):
    p.using(custom_mask=p.mask(), logits_soft_cap=2.0)


def with_slopes(p):
    rows = [len(p.requests)] if isinstance(p, Batch) else []
    p.using(alibi_slopes=p.tensor(torch.rand(*rows, p.heads) / 8), window_right=5)


def short_window(p):
    p.limited_to(333).using(window_left=9)


def device_arguments(p):
    scales = {name: p.tensor(0.3) for name in ("sm_scale", "k_scale", "v_scale")}
    p.using(sinks=p.tensor(range(p.heads)), out=poisoned(p.q.shape, F16, p.device), **scales)
    p.using(kv_len=p.tensor(p.keys - 37, torch.int64))
    if p.queries is not DECODE:
        p.using(scale_q=p.tensor(range(p.heads)), scale_v=p.tensor([2, 3]), causal=True)


def attention(queries, keys, configure=lambda p: None, variant=DEFAULT, **plan):
    def make(device):
        p = Attention(device, queries, keys, variant=variant, return_lse=True)
        configure(p)
        return Call(p.function, {"q": p.q, "k": p.k, "v": p.v} | p.options, plan)

    return make


def batch_arguments(p):
    p.using(sm_scale=p.tensor(0.05), v_scale=p.tensor(0.3), sinks=p.tensor(range(p.heads)))
    p.using(out=poisoned((*p.q.shape[:-1], p.value_dim), F16, p.device), causal=True)


def head_scales(p):
    p.using(q_scale=p.tensor(range(p.heads)), k_scale=p.tensor([0.2, 0.3]), o_scale=p.tensor(2))


def batch(kind, requests, configure=lambda p: None, plan=None, **form):
    def make(device):
        p = kind(device, requests, return_lse=True, **form)
        configure(p)
        return Call(p.function, p.arguments, plan or {})

    return make


def shared_prefix(p):
    batch_arguments(p.sharing(300))


def documents(p):
    p.using(custom_mask=mask_like("documents", p.queries, p.keys).to(p.device))


STREAM_K = {"schedule": "stream_k"}
FIXED_GRID = {"splits": 4, "merge": "cluster"}
INVARIANT = using(batch_invariant=True, causal=True)
# The last request is padding, and the one before it is too short to share the prefix.
SHARING = [(1, 400), (1, 301), (3, 350), (1, 700), (1, 20), (0, 0)]

CALLS = {
    "decode": attention(DECODE, 20),
    "decode long": attention(DECODE, 5000, using(k_scale=0.5, v_scale=2.0)),
    "decode cluster": attention(DECODE, 1000, device_arguments, splits=4, merge="cluster"),
    "decode two kernels": attention(DECODE, 1000, device_arguments, splits=9, merge="kernel"),
    "decode alibi": attention(DECODE, 300, using(**ALIBI)),
    "decode slopes": attention(DECODE, 300, with_slopes),
    "decode rope": attention(DECODE, 300, using(**ROPE)),
    "prefill": attention(150, 300),
    "prefill warp": attention(150, 600, device_arguments, kernel="warp"),
    "prefill hopper": attention(150, 600, device_arguments, kernel="hopper"),
    "prefill split": attention(40, 600, device_arguments, splits=3),
    "prefill rope": attention(150, 300, using(**ROPE)),
    "prefill fp8": attention(150, 300, using(o_dtype=BF16), FP8),
    "prefill mask": attention(150, 300, lambda p: p.using(custom_mask=p.mask())),
    "prefill slopes": attention(150, 300, with_slopes),
    "prefill packed": attention(
        150, 300, lambda p: p.using(packed_custom_mask=pack_bits(p.mask()))
    ),
    "batch decode": batch(Batch, DECODES, head_scales, q="uniform", stacked=True),
    "batch stream-K": batch(Batch, DECODES, head_scales, STREAM_K, max_q_len=1),
    "batch fixed grid": batch(
        Batch, [(2, 300), (2, 0), (2, 77)], batch_arguments, FIXED_GRID, q="uniform"
    ),
    "batch cluster grid": batch(
        Batch,
        [*UNEVEN, (0, 9), (5, 300)],
        batch_arguments,
        CLUSTER_GRID,
        padding_tokens=1,
        max_q_len=2,
    ),
    "batch small": batch(Batch, MIXED, batch_arguments),
    "batch mixed": batch(Batch, MIXED, batch_arguments, STREAM_K | {"sm_count": 6}),
    "batch ragged grid": batch(
        Batch, MIXED, batch_arguments, {"schedule": "grid"}, padding_tokens=2
    ),
    "batch one launch": batch(Batch, MIXED, batch_arguments, {"sm_count": 6}, padding_tokens=2),
    "batch rope": batch(Batch, PROMPTS, using(**ROPE), {"kernel": "hopper"}, kv="list"),
    "batch warp": batch(Batch, MIXED, batch_arguments, {"kernel": "warp"}, kv="list", page_size=1),
    "batch ragged": batch(Batch, MIXED, lambda p: p.masked("packed"), kv="ragged lens"),
    "batch padded": batch(Batch, [(4, 90), (4, 700)], lambda p: p.masked("tree"), kv="padded ends"),
    "batch slopes": batch(Batch, MIXED, with_slopes, {"schedule": "grid"}, padding_tokens=2),
    "batch padding between keys": batch(
        Batch, MIXED, lambda p: p.padded_between_keys(), {"kernel": "hopper"}, kv="padded ends"
    ),
    "batch shared prefix": batch(Batch, SHARING, shared_prefix, padding_tokens=1),
    "batch invariant": batch(Batch, MIXED, INVARIANT),
    "mla decode": batch(Mla, DECODES, batch_arguments, q="uniform"),
    "mla mixed": batch(Mla, [(2, 700), (0, 9), (9, 70), (1, 0)], kv="list lens", page_size=1),
}

# Requests are (queries, keys). The keys of the first are split over several blocks.
SHORT = [(1, 700), (1, 0), (1, 19)]
LONG = [(20, 2100), (0, 5), (40, 45), (1, 200)]
# With few SMs, each persistent block runs several work items.
WARP, HOPPER = ({"kernel": kernel, "sm_count": 4} for kernel in ("warp", "hopper"))
FEW_SMS_STREAM_K = STREAM_K | {"sm_count": 7}


def shared_level(device):
    """As the cascade wrapper calls the operator. Its two groups share the first requests' pages."""
    p = Batch(device, SHARING, kv="list", return_lse=True)
    level = {
        "prefix_q_indptr": p.tensor([0, 2, 6], p.index),
        "prefix_kv_indptr": p.metadata["kv_indptr"][:3],
        "prefix_page_indices": p.metadata["page_indices"],
        "prefix_last_page_len": p.metadata["last_page_len"][:2],
    }
    return Call(_native.batch_attention, p.arguments | level)


KERNEL_PATHS = {
    "warp few rows": attention(DECODE, 300, splits=1),
    "warp cluster": attention(DECODE, 600, device_arguments, splits=4, merge="cluster"),
    "warp combine kernel": attention(3, 600, device_arguments, splits=3, merge="kernel", **WARP),
    "warp fp8 rope": attention(DECODE, 300, using(**ROPE), FP8_KV),
    "warp many rows": attention(40, 300, device_arguments, **WARP),
    "warp many rows masked": attention(40, 200, masked, splits=2, **WARP),
    "hopper one consumer": attention(10, 300, splits=2, **HOPPER),
    "hopper single": attention(90, 400, device_arguments, kernel="hopper", sm_count=3),
    "hopper paired": attention(130, 400, using(causal=True), pairs=True, **HOPPER),
    "hopper window": attention(40, 400, short_window, **HOPPER),
    "hopper masked": attention(40, 200, masked, **HOPPER),
    "prepass rope": attention(40, 100, using(**ROPE), **HOPPER),
    "prepass fp8": attention(40, 200, using(o_dtype=BF16), FP8, **HOPPER),
    "batch decode fixed grid": batch(Batch, SHORT, batch_arguments, FIXED_GRID, q="uniform"),
    "batch decode ragged grid": batch(Batch, SHORT, batch_arguments, FIXED_GRID, padding_tokens=1),
    "batch cluster grid fp8": batch(
        Batch, UNEVEN, using(window_left=999), CLUSTER_GRID, q="uniform", variant=FP8_KV
    ),
    "batch ragged grid many rows": batch(Batch, LONG, plan={"schedule": "grid"}, padding_tokens=1),
    "batch decode stream-K": batch(Batch, SHORT, batch_arguments, FEW_SMS_STREAM_K, max_q_len=1),
    "batch stream-K fp8": batch(
        Batch, SHORT, plan=FEW_SMS_STREAM_K, max_q_len=1, variant=FP8_KV, kv="list", page_size=3
    ),
    "batch list and stream-K": batch(
        Batch, LONG, batch_arguments, FEW_SMS_STREAM_K, padding_tokens=1
    ),
    "batch list warp": batch(Batch, LONG, batch_arguments, WARP),
    "batch list warp small pages": batch(Batch, LONG, plan=WARP, kv="list", page_size=3),
    "batch list hopper tma": batch(Batch, LONG, batch_arguments, HOPPER),
    "batch list hopper one launch": batch(
        Batch, LONG[1:], plan=HOPPER | {"sm_count": 2}, padding_tokens=1
    ),
    "batch list hopper many requests": batch(Batch, [(1, 3)] * 129, plan=HOPPER),
    "batch list hopper cp.async": batch(Batch, LONG, plan=HOPPER, kv="list", page_size=3),
    "batch list hopper ragged": batch(Batch, LONG, lambda p: p.masked("tree"), HOPPER, kv="ragged"),
    "batch list hopper paired": batch(Batch, LONG, plan=HOPPER | {"pairs": True, "sm_count": 2}),
    "batch list hopper window": batch(Batch, LONG, using(window_left=150), HOPPER),
    "batch list hopper slopes": batch(Batch, LONG, with_slopes, HOPPER),
    "batch list hopper padding": batch(
        Batch, LONG, Batch.padded_between_keys, HOPPER, kv="padded ends"
    ),
    "batch stream-K padding": batch(
        Batch, SHORT, Batch.padded_between_keys, FEW_SMS_STREAM_K, max_q_len=1, kv="padded ends"
    ),
    "batch widening": batch(Batch, LONG, plan=HOPPER, variant=FP8_KV),
    "batch prepass": batch(Batch, PROMPTS, plan=HOPPER, variant=FP8_KV, kv="ragged"),
    "hopper sparse mask": attention(140, 880, documents, **HOPPER),
    "hopper sparse mask split": attention(20, 880, documents, splits=3, **HOPPER),
    "batch cluster grid 16 rows": batch(
        Batch, [(5, 450), (5, 60), (5, 100)], plan=CLUSTER_GRID, heads=(4, 1), q="4-D"
    ),
    "batch list hopper mask": batch(Batch, LONG, lambda p: p.masked("flat", 1e-4), HOPPER),
    "batch list hopper packed mask": batch(Batch, LONG, lambda p: p.masked("packed"), HOPPER),
    "batch prefix warp": batch(Batch, SHARING, shared_prefix, WARP),
    "batch prefix of 0": batch(Batch, SHARING, lambda p: p.sharing(0)),
    "batch prefix small pages": batch(Batch, SHARING, shared_prefix, kv="list", page_size=1),
    "batch prefix fp8": batch(Batch, SHARING, shared_prefix, variant=FP8_KV),
    "batch prefix many requests": batch(Batch, [(1, 70)] * 129, lambda p: p.sharing(64)),
    "batch shared level": shared_level,
    "invariant decode": attention(DECODE, 300, using(batch_invariant=True, window_left=150)),
    "invariant prefill": attention(90, 300, INVARIANT),
    "invariant batch decode": batch(Batch, SHORT, INVARIANT, q="uniform"),
    "invariant batch warp": batch(Batch, LONG, INVARIANT, WARP),
    "invariant mla": batch(Mla, SHORT, INVARIANT),
    "mla warp": batch(Mla, SHORT, batch_arguments, WARP),
    "mla hopper tma": batch(Mla, SHORT, batch_arguments, HOPPER),
    "mla hopper cp.async": batch(Mla, [(5, 200), (1, 70)], plan=HOPPER, page_size=3),
}

TRACED = ["decode", "prefill warp", "batch decode", "mla decode"]
