"""batch_attention. Unless an axis says otherwise: bf16, 32/8 heads, head dim 128, page size 16."""

import random
import sys
from dataclasses import replace

from . import batches
from .attention import Attention
from .batches import RAGGED, Batch, Requests, decoding, flashinfer_paths, our_call
from .floors import traffic_floors
from .harness.cli import main
from .harness.spec import Benchmark, Contender


def uneven(count: int, least: int, most: int) -> tuple[int, ...]:
    """Always the same lengths, spread evenly on a logarithmic scale."""
    seeded = random.Random(count)
    return tuple(round(least * (most / least) ** seeded.random()) for _ in range(count))


KV_DTYPES = ["bf16", "e4m3"]
# Requests x keys.
DECODE = {f"{count}x{k}k": (1024 * k,) * count for count, k in [(1, 1), (1, 8), (8, 1)]}
DECODE |= {"64x1k": (1024,) * 64, "64x4k": (4096,) * 64, "skewed": (32768, *(256,) * 63)}
PADDED_TO, TABLE_KEYS = 128, 131072
UNEVEN = decoding(*uneven(37, 100, 8000))
UNTUNED = {
    "uneven": Batch(UNEVEN),
    "page_list": Batch(replace(UNEVEN, page_list=True)),
    "page_size_5": Batch(replace(UNEVEN, page_size=5)),
    "page_size_256": Batch(replace(UNEVEN, page_size=256)),
    "HND": Batch(UNEVEN, Attention(0, layout="HND")),
    "group1": Batch(UNEVEN, Attention(0, kv_heads=32)),
    "group7": Batch(UNEVEN, Attention(0, heads=28, kv_heads=4)),
    "group16": Batch(UNEVEN, Attention(0, heads=64, kv_heads=4)),
    "one_kv_head": Batch(UNEVEN, Attention(0, heads=8, kv_heads=1)),
    "head_dim64": Batch(UNEVEN, Attention(0, heads=64, head_dims=(64, 64))),
    "head_dim256": Batch(UNEVEN, Attention(0, heads=16, head_dims=(256, 256))),
    "4_tokens": Batch(decoding(*UNEVEN.keys, tokens=4)),
    "3_long": Batch(decoding(50021, 20011, 77)),
    "500_short": Batch(decoding(*uneven(500, 10, 500))),
}
# Keys, and queries where they are fewer.
PREFILL = {
    "1x8k": [(8192,)],
    "8x2k": [(2048,) * 8],
    "32x256": [(256,) * 32],
    "uneven": [uneven(12, 100, 6000)],
    "chunk_512_of_16k": [(16384,), (512,)],
    "uneven_chunks": [uneven(6, 2000, 16000), uneven(6, 100, 1000)[::-1]],
}
STORAGE = {
    "ragged": (RAGGED, "bf16"),
    **{f"pages_of_{size}": (size, "bf16") for size in (1, 16, 64)},
    "e4m3_pages_of_16": (16, "e4m3"),
}
# The keys of the decoding requests, then the keys and queries of the others.
MIXED = {
    "63_decodes+512_chunk": ((2048,) * 63, (4096,), (512,)),
    "8_decodes+4k_prompt": ((8192,) * 8, (4096,), (4096,)),
    "uneven": (uneven(100, 100, 8000), (700, 5000, 90), (700, 1200, 90)),
}


def _with_peers(problem: Batch) -> list[Contender]:
    return [our_call(problem), *flashinfer_paths(problem), *traffic_floors(problem.bytes)]


def grid(kv_dtype: str, batch: str) -> list[Contender]:
    return _with_peers(Batch(decoding(*DECODE[batch]), Attention(0, kv_dtype=kv_dtype)))


def page_size_1(kv_dtype: str, batch: str) -> list[Contender]:
    form = Attention(0, kv_dtype=kv_dtype)
    small, usual = (Batch(decoding(*DECODE[batch], page_size=size), form) for size in (1, 16))
    return [our_call(small), our_call(usual, "regular"), *flashinfer_paths(small)[:2]]


def padding(batch: str) -> list[Contender]:
    keys = DECODE[batch]
    padded = decoding(*keys, *(0,) * (PADDED_TO - len(keys)), capacity=TABLE_KEYS)
    return [our_call(Batch(padded)), our_call(Batch(decoding(*keys)), "regular")]


def untuned(case: str) -> list[Contender]:
    problem = UNTUNED[case]
    if problem.form.head_dims == (128, 128):
        return _with_peers(problem)
    return [our_call(problem), *traffic_floors(problem.bytes)]


def prefill(batch: str, storage: str) -> list[Contender]:
    lengths, (page_size, kv_dtype) = PREFILL[batch], STORAGE[storage]
    problem = Batch(Requests(lengths[0], lengths[-1], page_size), Attention(0, kv_dtype=kv_dtype))
    peers = [*flashinfer_paths(problem), batches.flash_attention_3(problem)]
    return [our_call(problem), batches.dense_prefill(problem), *peers]


def mixed(batch: str) -> list[Contender]:
    decodes, keys, queries = MIXED[batch]
    problem = Batch(Requests(decodes + keys, (1,) * len(decodes) + queries))
    return [our_call(problem), batches.two_halves(problem), *flashinfer_paths(problem)]


BENCHMARKS = [
    Benchmark(
        "batch_decode",
        {"kv_dtype": KV_DTYPES, "batch": list(DECODE)},
        grid,
        group=lambda kv_dtype, batch: kv_dtype,
    ),
    Benchmark(
        "batch_page_size_1",
        {"kv_dtype": KV_DTYPES, "batch": ["1x8k", "8x1k", "64x4k", "skewed"]},
        page_size_1,
    ),
    Benchmark("batch_padding", {"batch": ["1x1k", "8x1k", "64x1k", "skewed"]}, padding),
    Benchmark("batch_untuned", {"case": list(UNTUNED)}, untuned),
    Benchmark(
        "batch_prefill",
        {"batch": list(PREFILL), "storage": list(STORAGE)},
        prefill,
        group=lambda batch, storage: storage,
    ),
    Benchmark("batch_mixed", {"batch": list(MIXED)}, mixed),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
