"""How time grows with the work, up to the largest problems: bf16, head dim 128.

Each step has four times the keys or requests. It should take at most four times as long, or in
prefill sixteen.
"""

import sys

from . import attention, batches
from .attention import Attention
from .batches import Batch, Requests, decoding
from .harness.cli import main
from .harness.spec import Benchmark, Contender


def decode(cache: str, keys: int) -> list[Contender]:
    if cache == "dense":
        return [attention.our_call(Attention(keys))]
    return [batches.our_call(Batch(decoding(keys)))]


def prefill(cache: str, tokens: int) -> list[Contender]:
    """With 8/2 heads where the others have 32/8, to keep the longest call short."""
    form = Attention(tokens, tokens, heads=8, kv_heads=2, causal=True)
    if cache == "dense":
        return [attention.our_call(form)]
    return [batches.our_call(Batch(Requests((tokens,), (tokens,)), form))]


def batch(tokens: int, requests: int) -> list[Contender]:
    """Each request has 256 keys."""
    return [batches.our_call(Batch(decoding(*(256,) * requests, tokens=tokens)))]


CACHES = ["dense", "paged"]
BENCHMARKS = [
    Benchmark(
        "scaling_decode",
        {"cache": CACHES, "keys": [2**14, 2**16, 2**18, 2**20]},
        decode,
    ),
    Benchmark(
        "scaling_prefill",
        {"cache": CACHES, "tokens": [2**13, 2**15, 2**17]},
        prefill,
    ),
    Benchmark(
        "scaling_batch",
        {"tokens": [1, 16], "requests": [64, 256, 1024, 4096]},
        batch,
    ),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
