"""batch_attention. Unless a case says otherwise: bf16, 32/8 heads, head dim 128, pages of 16."""

import functools
import math
import statistics
from dataclasses import replace

from . import ours, peers
from .harness.spec import Benchmark, Contender
from .peers import flash_attention_3, floors
from .problems.attention import Attention
from .problems.batch import RAGGED, Batch, Requests, decoding, uneven


def _decode(count: int, keys: int, tokens: int = 1, **form) -> Batch:
    return Batch(decoding(*(keys,) * count, tokens=tokens), Attention(0, **form))


_D64_SINKS = {"heads": 64, "head_dims": (64, 64), "sinks": True}
# Log-normal around 665 keys, as evenly spaced quantiles in a scattered order.
_LOG_KEYS = statistics.NormalDist(math.log(665), 1)
_CHAT = (round(math.exp(_LOG_KEYS.inv_cdf((27 * i % 64 + 0.5) / 64))) for i in range(64))
_SIZES = [(1, 130), (1, 1024), (1, 8192), (4, 300), (16, 150), (8, 1024), (32, 512), (1024, 100)]
# Requests x keys.
DECODE = {f"{count}x{keys}": _decode(count, keys) for count, keys in _SIZES} | {
    "chat_64": Batch(decoding(*_CHAT)),
    "skewed": Batch(decoding(32768, *(256,) * 63)),
    "window_1024_16x8k": _decode(16, 8192, window=1023),
    "d64_sinks_32x2k": _decode(32, 2048, **_D64_SINKS),
    "d64_sinks_window_128x2k": _decode(128, 2048, window=127, **_D64_SINKS),
    "d256_16x4k": _decode(16, 4096, heads=16, kv_heads=2, head_dims=(256, 256)),
    "one_kv_head_256x700": _decode(256, 700, heads=8, kv_heads=1),
    "group_16_fp8_48x3k": _decode(48, 3072, heads=64, kv_heads=4, kv_dtype="e4m3"),
    "group_2_128x150": _decode(128, 150, heads=16),
    "speculative_4_16x2k": _decode(16, 2048, tokens=4),
    "speculative_8_4x16k": _decode(4, 16384, tokens=8),
}
UNEVEN = decoding(*uneven(37, 100, 8000))
STORAGE = {
    **{f"pages_of_{size}": Batch(replace(UNEVEN, page_size=size)) for size in (1, 5, 256)},
    "HND": Batch(UNEVEN, Attention(0, layout="HND")),
    "e4m3_kv": Batch(UNEVEN, Attention(0, kv_dtype="e4m3")),
}
# Each request's keys, and its queries.
PROMPTS = {
    "1x300": ((300,), (300,)),
    "8x512": ((512,) * 8, (512,) * 8),
    "4x2k": ((2048,) * 4, (2048,) * 4),
    "chunk_2k_of_16k": ((16384,), (2048,)),
    "hits_16x60_of_3k": ((3000,) * 16, (60,) * 16),
    "mixed_1k+100x1500": ((4096, *(1500,) * 100), (1024, *(1,) * 100)),
}


def decode(cases: dict[str, Batch], case: str) -> list[Contender]:
    problem = cases[case]
    return [ours.batch(problem), *peers.batch(problem), *floors.traffic(problem.bytes)]


def prefill(case: str, page_size: int = 16, fp8: bool = False) -> list[Contender]:
    problem = Batch(Requests(*PROMPTS[case], page_size), Attention(0, fp8=fp8))
    return [ours.batch(problem), *peers.batch(problem)]


def invariant(problem: Batch) -> list[Contender]:
    return [ours.batch(problem, batch_invariant=True), ours.batch(problem, "ours_default")]


def invariant_prefill(case: str) -> list[Contender]:
    return invariant(Batch(Requests(*PROMPTS[case])))


def invariant_decode(case: str) -> list[Contender]:
    """Engines make FlashAttention-3 invariant by forbidding it to split the keys."""
    options = flash_attention_3.batch(DECODE[case])
    return [*invariant(DECODE[case]), *(each for each in options if each.name == "fa3:no_split")]


BENCHMARKS = [
    Benchmark(
        "paged_decode",
        "Paged decode",
        {"case": list(DECODE)},
        functools.partial(decode, DECODE),
        "between",
    ),
    Benchmark(
        "paged_storage",
        "Paged decode, other caches",
        {"case": list(STORAGE)},
        functools.partial(decode, STORAGE),
        "between",
    ),
    Benchmark("paged_prefill", "Paged prefill", {"case": list(PROMPTS)}, prefill),
    Benchmark(
        "paged_prefill_fp8",
        "Paged prefill in fp8",
        {"case": list(PROMPTS)},
        functools.partial(prefill, fp8=True),
    ),
    Benchmark(
        "ragged_prefill",
        "Ragged prefill",
        {"case": list(PROMPTS)},
        functools.partial(prefill, page_size=RAGGED),
    ),
    Benchmark(
        "invariant_prefill", "Batch-invariant prefill", {"case": list(PROMPTS)}, invariant_prefill
    ),
    Benchmark(
        "invariant_decode", "Batch-invariant decode", {"case": list(DECODE)}, invariant_decode
    ),
]
