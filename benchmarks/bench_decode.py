"""single_decode_with_kv_cache: the main grid, real models' shapes, and shapes not tuned for."""

import sys
from dataclasses import replace

from .attention import Attention, all_peers, our_call
from .floors import traffic_floors
from .harness.cli import main
from .harness.spec import Benchmark, Contender

# Query heads, KV heads and head dim.
MODELS = {
    "llama3-8b": (32, 8, 128),
    "llama3-70b": (64, 8, 128),
    "llama3-70b-tp8": (8, 1, 128),
    "qwen2.5-7b": (28, 4, 128),
    "qwen3-235b": (64, 4, 128),
    "gpt-oss": (64, 8, 64),
    "gemma3-12b": (16, 8, 256),
}
LARGE_CACHE = 65536
UNTUNED = {
    "group4": {},
    "group5": {"heads": 40},
    "group6": {"heads": 48},
    "group7": {"heads": 28, "kv_heads": 4},
    "group12": {"heads": 96},
    "group16": {"heads": 64, "kv_heads": 4},
    "one_kv_head": {"heads": 8, "kv_heads": 1},
    "two_kv_heads": {"heads": 32, "kv_heads": 2},
    "head_dim64": {"head_dims": (64, 64)},
    "head_dim256": {"heads": 16, "head_dims": (256, 256)},
    "e4m3": {"kv_dtype": "e4m3"},
    "e4m3_rope": {"kv_dtype": "e4m3", "rope": True},
    "window": {"kv_heads": 4},
    "device_kv_len": {"kv_heads": 4},
}


def grid(kv_dtype: str, kv_heads: int, rope: int, layout: str, kv_len: int) -> list[Contender]:
    problem = Attention(
        kv_len, kv_heads=kv_heads, dtype="fp16", kv_dtype=kv_dtype, layout=layout, rope=bool(rope)
    )
    return [our_call(problem), *all_peers(problem), *traffic_floors(problem.bytes)]


def models(model: str, kv_len: int) -> list[Contender]:
    heads, kv_heads, dim = MODELS[model]
    problem = Attention(kv_len, heads=heads, kv_heads=kv_heads, head_dims=(dim, dim))
    return [our_call(problem), *all_peers(problem), *traffic_floors(problem.bytes)]


def untuned(case: str, kv_len: int) -> list[Contender]:
    """`kv_len` counts the visible keys. A window and a device length sit in a larger cache."""
    problem, capacity = Attention(kv_len, **UNTUNED[case]), max(kv_len, LARGE_CACHE)
    if case == "window":
        problem = replace(problem, keys=capacity, window=kv_len - 1)
    elif case == "device_kv_len":
        problem = replace(problem, capacity=capacity)
    return [our_call(problem), *traffic_floors(problem.bytes)]


BENCHMARKS = [
    Benchmark(
        "decode",
        {
            "kv_dtype": ["fp16", "e5m2"],
            "kv_heads": [32, 4],
            "rope": [0, 1],
            "layout": ["NHD", "HND"],
            "kv_len": [2**power for power in range(5, 17)],
        },
        grid,
        along="kv_len",
        group=lambda kv_dtype, kv_heads, rope, **_: (
            f"{kv_dtype}, {kv_heads} KV heads" + (", RoPE" if rope else "")
        ),
    ),
    Benchmark(
        "decode_models",
        {"model": list(MODELS), "kv_len": [1024, 8192, 32768]},
        models,
        along="kv_len",
    ),
    Benchmark(
        "decode_untuned",
        {"case": list(UNTUNED), "kv_len": [77, 1001, 5003, 20011, 50021]},
        untuned,
        along="kv_len",
    ),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
