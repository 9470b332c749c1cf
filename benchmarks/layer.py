"""RoPE, cache writes, their fused form and the gated activations, with a copy as the floor."""

import functools
from collections.abc import Callable

import torch

from . import ours
from .harness.spec import Benchmark, Contender
from .peers import flashinfer, floors, torch_compile
from .problems.layer import Gated, Indexing, LayerProblem, Mask, Projected

TOKENS = {"tokens": [1, 32, 512, 8192]}

# Shapes that no threshold was chosen for.
UNTUNED: dict[str, LayerProblem] = {
    "rope_dim64": Projected("table", 777, 64, 8, 64),
    "rope_dim96": Projected("pos_ids", 37, 32, 32, 96),
    "rope_dim256": Projected("table", 3001, 16, 8, 256),
    "rope_partial": Projected("table", 1501, rotated_share=0.5),
    "rope_one_kv_head": Projected("llama31", 211, 8, 1),
    "append_dim64": Projected("paged", 3001, 64, 8, 64),
    "append_one_kv_head": Projected("paged", 37, 8, 1),
    "append_fp8": Projected("paged", 3001, cache_dtype=torch.float8_e4m3fn),
    "fused_dim96": Projected("fused", 777, 32, 32, 96),
    "fused_dim256_partial": Projected("fused", 211, 16, 2, 256, 0.25),
    "fused_one_kv_head": Projected("fused", 7, 8, 1),
    "fused_fp8": Projected("fused", 3001, cache_dtype=torch.float8_e4m3fn),
    "silu_3420": Gated("silu", 3001, 3420),
    "silu_1710": Gated("silu", 3001, 1710),
    "gelu_tanh_4304": Gated("gelu_tanh", 77, 4304),
    "packbits_small": Mask(100_003),
    "packbits_large": Mask(4096 * 4096),
    "segment_packbits": Mask(16 * 999 * 999, 16),
    "positions_decode": Indexing("get_batch_indices_positions", 61),
    "positions_prefill": Indexing("get_batch_indices_positions", 8191),
    "seq_lens": Indexing("get_seq_lens", 61),
}


def without_torch(problem: LayerProblem) -> list[Contender]:
    floor = [] if isinstance(problem, Indexing) else floors.traffic(problem.bytes, copy=True)
    return [ours.layer(problem), flashinfer.layer(problem), *floor]


def contenders(kind: Callable, tokens: int, form: str = "fused") -> list[Contender]:
    problem = kind(form, tokens)
    return [*without_torch(problem), *torch_compile.layer(problem)]


def untuned(case: str) -> list[Contender]:
    return without_torch(UNTUNED[case])


_projected, _gated = (functools.partial(contenders, kind) for kind in (Projected, Gated))
BENCHMARKS = [
    Benchmark(
        "rope", "RoPE in place", {"form": ["table", "pos_ids", "llama31"]} | TOKENS, _projected
    ),
    Benchmark("append", "Cache writes", {"form": ["paged", "mla"]} | TOKENS, _projected),
    Benchmark("rope_append", "Norms, RoPE and the cache write", TOKENS, _projected),
    Benchmark(
        "activation", "Gated activations", {"form": ["silu", "gelu", "gelu_tanh"]} | TOKENS, _gated
    ),
    Benchmark("layer_untuned", "A layer's other calls and shapes", {"case": [*UNTUNED]}, untuned),
]
