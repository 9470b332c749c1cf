"""Seeded random shapes of each operator against the best peer, to find the worst gaps.

Heads are those of real models, whole or under tensor parallelism. Types and head dims are few, so
that the survey needs few kernels beyond those of the other benchmarks.
"""

import functools
import random
from collections.abc import Callable

from . import ours, peers
from .harness.spec import Benchmark, Contender
from .problems.attention import Attention
from .problems.batch import between, decoding, lengths
from .problems.mla import Absorbed
from .problems.norm import Norm

SHAPES = 50
# Query heads and KV heads, at head dim 128.
HEADS = [(32, 8), (64, 8), (16, 4), (8, 2), (8, 1), (32, 4), (28, 4), (40, 8), (64, 4), (32, 32)]
WIDTHS = [1024, 2048, 2560, 2880, 3584, 4096, 5120, 6144, 7168, 8192, 12288]
# Bounds on one call's work, which keep a cell short.
MOST_FLOPS, MOST_BYTES = 4e11, 1 << 29

# A shape's label, without commas, and its contenders.
Drawn = tuple[str, list[Contender]]


def _heads(seeded: random.Random, fp8_share: float) -> tuple[str, dict]:
    heads, kv_heads = seeded.choice(HEADS)
    kv_dtype = "e4m3" if seeded.random() < fp8_share else "bf16"
    form = {"heads": heads, "kv_heads": kv_heads, "kv_dtype": kv_dtype}
    return f"heads {heads}/{kv_heads} {kv_dtype}", form


def _single(problem: Attention) -> list[Contender]:
    return [ours.single(problem), *peers.single(problem)]


def decode(seeded: random.Random) -> Drawn:
    (label, form), keys = _heads(seeded, 0), between(seeded, 50, 100_000)
    return f"{label}: {keys} keys", _single(Attention(keys, **form))


def prefill(seeded: random.Random) -> Drawn:
    (label, form), queries = _heads(seeded, 0.15), between(seeded, 8, 8192)
    keys = queries + seeded.choice([0, between(seeded, 200, 32768)])
    problem = Attention(keys, queries, causal=True, **form)
    return f"{label}: {queries} queries {keys} keys", _single(problem)


def norm(seeded: random.Random) -> Drawn:
    form = seeded.choice(["rmsnorm", "fused_add_rmsnorm", "gemma_rmsnorm"])
    problem = Norm(form, between(seeded, 1, 16384), seeded.choice(WIDTHS))
    return f"{form}: {problem.rows}x{problem.width}", [ours.norm(problem), *peers.norm(problem)]


def mla(seeded: random.Random) -> Drawn:
    heads = seeded.choice([8, 16, 16, 32, 64, 128, 128])
    keys = lengths(seeded, between(seeded, 1, 128), between(seeded, 300, 64000))
    tokens, page_size = seeded.choice([1, 1, 1, 2, 4]), seeded.choice([1, 16, 64, 64])
    problem = Absorbed.of(decoding(*keys, tokens=tokens, page_size=page_size), heads)
    contenders = [ours.absorbed(problem), *peers.absorbed(problem)]
    sizes = f"{len(keys) * tokens} queries {sum(keys)} keys (longest {max(keys)})"
    return f"heads {heads} pages of {page_size}: {len(keys)} requests {sizes}", contenders


@functools.cache
def shapes(draw: Callable[[random.Random], Drawn]) -> dict[str, list[Contender]]:
    seeded, found = random.Random(draw.__name__), {}
    while len(found) < SHAPES:
        label, contenders = draw(seeded)
        if contenders[0].problem.flops <= MOST_FLOPS and contenders[0].problem.bytes <= MOST_BYTES:
            found[label] = contenders
    return found


def _contenders(draw: Callable[[random.Random], Drawn], shape: str) -> list[Contender]:
    return shapes(draw)[shape]


BENCHMARKS = [
    Benchmark(
        f"survey_{draw.__name__}",
        f"Random shapes of {draw.__name__}",
        {"shape": list(shapes(draw))},
        functools.partial(_contenders, draw),
        optional=True,
    )
    for draw in (decode, prefill, norm, mla)
]
