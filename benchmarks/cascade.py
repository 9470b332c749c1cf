"""Decode over a shared prefix: bf16, 32/8 heads, head dim 128, pages of 16."""

from . import ours
from .harness.spec import Benchmark, Contender
from .peers import flashinfer
from .problems.cascade import SharedPrefix

OWN_KEYS = 256
_SIZES = [(16, 2048), (16, 32768), (64, 8192), (256, 2048), (256, 32768)]
# Requests x (shared + own keys).
CASES = {f"{count}x({shared}+{OWN_KEYS})": (count, shared, OWN_KEYS) for count, shared in _SIZES}


def paths(problem: SharedPrefix) -> list[Contender]:
    return [
        ours.cascade(problem),
        ours.told_of_prefix(problem, "ours_prefix", problem.requests.shared_keys),
        ours.told_of_prefix(problem, "ours_prefix_of_0", 0),
        ours.batch(problem, "ours_plain"),
        *flashinfer.cascade(problem),
    ]


def contenders(case: str) -> list[Contender]:
    return paths(SharedPrefix.of(*CASES[case]))


BENCHMARKS = [
    Benchmark("cascade", "Decode over a shared prefix", {"case": list(CASES)}, contenders)
]
