"""`linear` against cuBLAS, and a decode layer of six launches against FlashInfer with cuBLAS."""

from . import ours
from .harness.spec import Benchmark, Contender
from .peers import flashinfer, floors, pytorch
from .problems.linear import DecodeLayer, Product
from .problems.qwen3 import SHAPES

# N and K, in a Qwen3 of that size.
WEIGHTS = {
    "0.6B_qkv": (4096, 1024),
    "0.6B_down": (1024, 3072),
    "0.6B_vocabulary": (151936, 1024),
    "8B_output": (4096, 4096),
    "8B_gate_up": (24576, 4096),
    "8B_down": (4096, 12288),
}


def product(weight: str, rows: int) -> list[Contender]:
    problem = Product(rows, *WEIGHTS[weight])
    return [ours.linear(problem), pytorch.linear(problem), *floors.traffic(problem.bytes)]


def decode_layer(model: str, batch: int) -> list[Contender]:
    sizes = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    problem = DecodeLayer(*map(SHAPES[model].__getitem__, sizes), batch)
    peers = flashinfer.decode_layer(problem)
    return [ours.decode_layer(problem), *peers, *floors.traffic(problem.bytes)]


BENCHMARKS = [
    Benchmark("linear", "Projections", {"weight": [*WEIGHTS], "rows": [1, 16, 32]}, product),
    Benchmark(
        "decode_layer",
        "A Qwen3 layer over 512 keys",
        {"model": ["0.6B", "1.7B", "8B"], "batch": [1, 16]},
        decode_layer,
    ),
]
