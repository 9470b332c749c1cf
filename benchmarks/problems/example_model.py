"""Times a step's graph of the model in examples/generate.py, at the engine benchmark's shapes.

`python -m benchmarks.problems.example_model MODEL` prints its samples as one line of JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from . import qwen3
from .mini_sglang import CONTEXTS, GRAPH, TOKENS, replay_seconds

BATCHES = (1, 16)
CAPACITY = 4096


def graph_seconds(model: str, batch: int) -> list[float]:
    """From tokens to logits, over as many keys as the engine's last step has."""
    import transformers

    from examples.generate import Model

    with tempfile.TemporaryDirectory() as folder:
        config = qwen3.describe(Path(folder), qwen3.SHAPES[model])
    keys = CONTEXTS[model] + TOKENS
    with torch.device("cuda"):
        source = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (batch, keys))
        positions = torch.arange(keys).expand(batch, -1)
    forward = Model(source, "cuda", CAPACITY, batch)
    prefilled = forward(tokens, positions).float()
    last = tokens[:, -1:].contiguous(), positions[:, -1:].contiguous()
    forward(*last)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward(*last)
    seconds = replay_seconds(graph)
    # The prompt went through cuBLAS and the prefill kernel, which the step does not use.
    if not (logits - prefilled).norm() < 0.2 * prefilled.norm():
        raise RuntimeError(f"the logits of a batch of {batch} differ from those of its prefill")
    return seconds


if __name__ == "__main__":
    print(json.dumps({f"{batch} {GRAPH}": graph_seconds(sys.argv[1], batch) for batch in BATCHES}))
