"""Prefill under custom masks: bf16, 32/8 heads, head dim 128. Our pass over a mask is timed."""

from dataclasses import replace

from . import ours
from .harness.spec import Benchmark, Contender
from .peers import flex_attention
from .problems.attention import Attention
from .problems.masks import PATTERNS, Masked

DENSE = "dense_random"
TOKENS = [2048, 8192]


def sparse(mask: str, tokens: int) -> list[Contender]:
    problem = Masked(mask, Attention(tokens, tokens))
    return [*ours.masked(problem), flex_attention.masked(problem)]


def dense(tokens: int) -> list[Contender]:
    problem = Masked(DENSE, Attention(tokens, tokens))
    return [*ours.masked(problem), replace(ours.single(problem.unmasked), name="ours_unmasked")]


BENCHMARKS = [
    Benchmark(
        "masks",
        "Prefill under a sparse mask",
        {"mask": [name for name in PATTERNS if name != DENSE], "tokens": TOKENS},
        sparse,
    ),
    Benchmark("masks_dense", "Prefill under a dense random mask", {"tokens": TOKENS}, dense),
]
