"""DeepSeek's MLA: absorbed attention in bf16 over pages of 64 keys, and the expanded prefill."""

from . import ours, peers
from .harness.spec import Benchmark, Contender
from .peers import flash_attention_3, flashinfer, floors, pytorch
from .problems.batch import decoding
from .problems.mla import Absorbed, expanded

# Requests, their keys and their queries.
DECODE = {
    "1x4096": (1, 4096, 1),
    "8x1000": (8, 1000, 1),
    "64x4096": (64, 4096, 1),
    "128x8192": (128, 8192, 1),
    "speculative_2_64x4096": (64, 4096, 2),
}
# Requests and their tokens.
PROMPTS = {"1x1k": (1, 1024), "8x1k": (8, 1024), "1x8k": (1, 8192)}


def decode(heads: int, case: str) -> list[Contender]:
    count, keys, tokens = DECODE[case]
    problem = Absorbed.of(decoding(*(keys,) * count, tokens=tokens, page_size=64), heads)
    return [ours.absorbed(problem), *peers.absorbed(problem), *floors.traffic(problem.bytes)]


def prefill(dtype: str, heads: int, case: str) -> list[Contender]:
    """FlashInfer's function of the same name does not run on Hopper, so its wrapper stands in."""
    problem = expanded(*PROMPTS[case], heads, fp8=dtype == "e4m3")
    dense = [flash_attention_3.fixed_batch(problem), pytorch.dense_batch(problem)]
    ragged = [flashinfer.batch(problem)[0], *flash_attention_3.batch(problem)]
    return [ours.expanded(problem), *ragged, *dense]


BENCHMARKS = [
    Benchmark("mla", "MLA decode", {"heads": [16, 128], "case": list(DECODE)}, decode),
    Benchmark(
        "mla_prefill",
        "MLA prefill, bf16 and fp8",
        {"dtype": ["bf16", "e4m3"], "heads": [16, 128], "case": list(PROMPTS)},
        prefill,
    ),
]
