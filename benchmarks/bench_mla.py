"""DeepSeek's MLA in bf16: absorbed attention over pages of 64 keys, and the 192/128 prefill."""

import sys

from . import batches, mla
from .batches import Requests, decoding
from .bench_batch import uneven
from .floors import traffic_floors
from .harness.cli import main
from .harness.spec import Benchmark, Contender
from .mla import Absorbed

PAGE_SIZE, KEYS = 64, 4096


def _requests(*keys: int, page_size: int = PAGE_SIZE, **options) -> Requests:
    return decoding(*keys, page_size=page_size, **options)


FULL = (KEYS,) * 64
UNTUNED = {
    "page_size_1": _requests(*FULL, page_size=1, page_list=True),
    "2_tokens": _requests(*FULL, tokens=2),
    "uneven": _requests(*uneven(37, 100, 16000)),
    "skewed": _requests(32768, *(256,) * 63),
    "8x1k": _requests(*(1024,) * 8),
    "chunk_256_of_4k": _requests(KEYS, tokens=256),
}
# Requests and tokens.
PREFILL = {"1x1k": (1, 1024), "8x1k": (8, 1024), "1x8k": (1, 8192)}


def _with_peers(problem: Absorbed) -> list[Contender]:
    return [mla.our_call(problem), *mla.flashinfer_paths(problem), *traffic_floors(problem.bytes)]


def grid(heads: int, batch: int) -> list[Contender]:
    return _with_peers(Absorbed.of(_requests(*(KEYS,) * batch), heads))


def untuned(case: str, heads: int) -> list[Contender]:
    return _with_peers(Absorbed.of(UNTUNED[case], heads, packed=True))


def prefill(dtype: str, heads: int, batch: str) -> list[Contender]:
    problem = mla.expanded(*PREFILL[batch], heads, fp8=dtype == "e4m3")
    peers = [batches.flash_attention_3(problem), batches.cudnn(problem)]
    return [mla.our_prefill(problem), batches.flashinfer_paths(problem)[0], *peers]


BENCHMARKS = [
    Benchmark("mla", {"heads": [16, 128], "batch": [1, 64]}, grid),
    Benchmark("mla_heads", {"heads": [8, 32, 64], "batch": [1, 64]}, grid),
    Benchmark("mla_untuned", {"case": list(UNTUNED), "heads": [16, 128]}, untuned),
    Benchmark(
        "mla_prefill",
        {"dtype": ["bf16", "e4m3"], "heads": [16, 128], "batch": list(PREFILL)},
        prefill,
        group=lambda dtype, **_: dtype,
    ),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
