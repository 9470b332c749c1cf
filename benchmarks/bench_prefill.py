"""single_prefill_with_kv_cache. Unless an axis says otherwise: bf16, 32/8 heads, head dim 128."""

import math
import sys
from dataclasses import replace

from .attention import Attention, all_peers, flash_attention_3, flashinfer_paths, our_call
from .harness.cli import main
from .harness.spec import Benchmark, Contender, family

DTYPES = ["bf16", "fp16"]
HEAD_DIMS = {
    "64": {"head_dims": (64, 64)},
    "256": {"head_dims": (256, 256)},
    "192/128": {"head_dims": (192, 128), "kv_heads": 32},
    "128_e4m3": {"fp8": True},
}
# Tokens, query heads and KV heads.
IRREGULAR = {f"{tokens}_tokens": (tokens, 32, 8) for tokens in (1000, 2100, 4001, 8200, 15000)}
IRREGULAR |= {f"group5_{tokens}": (tokens, 40, 8) for tokens in (2048, 8192)}
IRREGULAR |= {f"group7_{tokens}": (tokens, 28, 4) for tokens in (2048, 8192)}
# Queries, keys and whether it is causal.
DENSE = [(n, n, True) for n in (128, 512, 1024, 2048, 4096, 8192, 16384)]
DENSE += [(n, n, False) for n in (1024, 4096, 16384)]
DENSE += [(4, 8192, True), (16, 8192, True), (128, 8192, True), (512, 32768, True)]
DENSE_SHAPES = {f"{m}x{n}{'_causal' * causal}": (m, n, causal) for m, n, causal in DENSE}


def square(dtype: str, causal: int, tokens: int) -> list[Contender]:
    problem = Attention(tokens, tokens, dtype=dtype, causal=bool(causal))
    return [our_call(problem), *all_peers(problem)]


def append(dtype: str, kv_len: int, queries: int) -> list[Contender]:
    problem = Attention(kv_len, queries, dtype=dtype, causal=True)
    return [our_call(problem), *all_peers(problem)]


def head_dims(dtype: str, head_dim: str, causal: int, tokens: int) -> list[Contender]:
    problem = Attention(tokens, tokens, dtype=dtype, causal=bool(causal), **HEAD_DIMS[head_dim])
    too_slow = "not built: its modules for these head dims would double the peers' build time"
    peers = [
        replace(peer, skip_reason=too_slow) if family(peer.name) == "flashinfer" else peer
        for peer in all_peers(problem)
    ]
    return [our_call(problem), *peers]


def options(option: str, dtype: str, tokens: int) -> list[Contender]:
    changes = {
        "rope": {"causal": True, "rope": True},
        "fp8_kv": {"causal": True, "kv_dtype": "e4m3" if dtype == "bf16" else "e5m2"},
        "mask": {"mask": True},
    }
    problem = Attention(tokens, tokens, dtype=dtype, **changes[option])
    return [our_call(problem), *flashinfer_paths(problem)]


def window(tokens: int, window: int) -> list[Contender]:
    unlimited = Attention(tokens, tokens, causal=True)
    return [our_call(replace(unlimited, window=window - 1)), our_call(unlimited, "regular")]


def irregular(case: str) -> list[Contender]:
    tokens, heads, kv_heads = IRREGULAR[case]
    problem = Attention(tokens, tokens, heads, kv_heads, causal=True)
    nearest = 2 ** round(math.log2(tokens))
    regular = our_call(Attention(nearest, nearest, 32, kv_heads, causal=True), "regular")
    return [our_call(problem), regular, flash_attention_3(problem)]


def warp_kernel(shape: str) -> list[Contender]:
    """The kernel of every GPU but Hopper, against FlashInfer's path for those GPUs."""
    queries, keys, causal = DENSE_SHAPES[shape]
    problem = Attention(keys, queries, causal=causal)
    return [our_call(problem, kernel="warp"), flashinfer_paths(problem)[-1]]


def _by_dtype(dtype: str, **_: object) -> str:
    return dtype


BENCHMARKS = [
    Benchmark(
        "prefill_long",
        {"dtype": DTYPES, "causal": [1, 0], "tokens": [2048, 4096, 8192, 16384, 32768]},
        square,
        along="tokens",
        group=_by_dtype,
    ),
    Benchmark(
        "prefill_short",
        {"dtype": DTYPES, "causal": [1, 0], "tokens": [128, 256, 512, 1024]},
        square,
        group=_by_dtype,
    ),
    Benchmark(
        "prefill_append",
        {"dtype": DTYPES, "kv_len": [8192, 32768], "queries": [2, 4, 16, 128, 512]},
        append,
        along="queries",
        group=_by_dtype,
    ),
    Benchmark(
        "prefill_head_dims",
        {"dtype": DTYPES, "head_dim": list(HEAD_DIMS), "causal": [1, 0], "tokens": [2048, 8192]},
        head_dims,
        group=lambda head_dim, **_: head_dim,
    ),
    Benchmark(
        "prefill_options",
        {"option": ["rope", "fp8_kv", "mask"], "dtype": DTYPES, "tokens": [2048, 8192]},
        options,
        group=lambda option, **_: option,
    ),
    Benchmark("prefill_window", {"tokens": [8192, 32768], "window": [128, 1024, 4096]}, window),
    Benchmark("prefill_irregular", {"case": list(IRREGULAR)}, irregular),
    Benchmark("prefill_warp", {"shape": list(DENSE_SHAPES)}, warp_kernel),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
