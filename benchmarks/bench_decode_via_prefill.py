"""One query through single_prefill_with_kv_cache. "regular" is the same through the decode call."""

import sys
from dataclasses import replace

from .attention import Attention, all_peers, our_call
from .floors import traffic_floors
from .harness.cli import main
from .harness.spec import Benchmark, Contender


def one_query(kv_heads: int, kv_len: int) -> list[Contender]:
    problem = Attention(kv_len, queries=1, kv_heads=kv_heads, dtype="fp16")
    decode = our_call(replace(problem, queries=None), "regular")
    return [our_call(problem), decode, *all_peers(problem), *traffic_floors(problem.bytes)]


AXES = {"kv_heads": [32, 4], "kv_len": [128, 1024, 8192, 65536]}
BENCHMARKS = [Benchmark("decode_via_prefill", AXES, one_query)]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
