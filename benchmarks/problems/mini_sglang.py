"""Times the decode steps of an unedited mini-sglang, in a process of its own.

`python -m benchmarks.problems.mini_sglang MODEL LIBRARY` prints its samples as one line of JSON.
"""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import flashinfer_lite
from flashinfer_lite.testing.timers import EventTimer

from ..peers import flashinfer_modules
from . import qwen3

CONTEXTS = {"0.6B": 256, "8B": 1024}
BATCHES = (1, 16, 64, 128)
SAMPLINGS = {"greedy": {}, "top_k_top_p": {"top_k": 50, "top_p": 0.9}}
GRAPH = "graph"  # In place of a sampling's name: the step's graph alone.
SAMPLES, STEPS_PER_SAMPLE = 7, 6
# The first steps overlap the prefill, and in the last ones the scheduler frees the requests.
STEPS_BEFORE, STEPS_AFTER = 6, 4
TOKENS = STEPS_BEFORE + SAMPLES * STEPS_PER_SAMPLE + STEPS_AFTER
# Of logits over temperature. Dummy weights alone would leave a single likely token.
LOGIT_DEVIATION = 3


def start_engine(model: str, library: str) -> Any:
    if library == "ours":
        flashinfer_lite.stand_in()
        qwen3.use_private_process_group()
    else:  # The engine refuses to start after CUDA has, and importing FlashInfer starts it.
        qwen3.use_private_process_group(then=flashinfer_modules.load)
    from minisgl.llm import LLM

    # There is room for all prompts and all outputs, so that no step evicts anything.
    slots = max(BATCHES) * CONTEXTS[model] + (len(SAMPLINGS) + 1) * sum(BATCHES) * TOKENS
    with tempfile.TemporaryDirectory() as folder:
        qwen3.describe(Path(folder), qwen3.SHAPES[model])
        return LLM(
            folder,
            attention_backend="fi",
            use_dummy_weight=True,
            cuda_graph_bs=list(BATCHES),
            num_page_override=slots,
        )


def step_seconds(llm: Any, prompts: list[list[int]], **sampling: Any) -> list[float]:
    """The time from one step's tokens reaching the caller to the next step's."""
    from minisgl.core import SamplingParams

    arrivals = []

    def receive(tokens: list) -> None:
        arrivals.append((time.perf_counter(), len(tokens)))
        llm.offline_send_result(tokens)

    llm.send_result = receive
    llm.generate(prompts, SamplingParams(ignore_eos=True, max_tokens=TOKENS, **sampling))
    timed = arrivals[STEPS_BEFORE - TOKENS - 1 : -STEPS_AFTER]
    if any(count != len(prompts) for _, count in timed):
        raise RuntimeError(f"a timed step had fewer than {len(prompts)} requests")
    marks = [when for when, _ in timed[::STEPS_PER_SAMPLE]]
    return [(end - start) / STEPS_PER_SAMPLE for start, end in itertools.pairwise(marks)]


def replay_seconds(graph: torch.cuda.CUDAGraph) -> list[float]:
    torch.cuda.synchronize()
    timer = EventTimer(graph.replay, None)
    for _ in range(SAMPLES):
        timer.sample()
    return [milliseconds / 1e3 for milliseconds in timer.collect()]


def graph_seconds(llm: Any, batch: int) -> list[float]:
    """Replays the last step, whose metadata is still in the graph's buffers."""
    runner = llm.engine.graph_runner
    seconds = replay_seconds(runner.graph_map[batch])
    if not runner.buffer.logits[:batch].isfinite().all():
        raise RuntimeError(f"the logits of a batch of {batch} are not finite")
    return seconds


def measure(model: str, library: str) -> dict[str, list[float]]:
    """Seconds of a step, by "BATCH SAMPLING". Each prompt is prefilled once, and then cached."""
    llm, shape = start_engine(model, library), qwen3.SHAPES[model]
    size, seeded = (max(BATCHES), CONTEXTS[model]), torch.Generator().manual_seed(0)
    prompts = torch.randint(shape["vocab_size"], size, generator=seeded).tolist()
    temperature = shape["hidden_size"] ** 0.5 / LOGIT_DEVIATION
    samples = {}
    for batch in BATCHES:
        for name, filters in SAMPLINGS.items():
            sampling = filters | {"temperature": temperature if filters else 0.0}
            samples[f"{batch} {name}"] = step_seconds(llm, prompts[:batch], **sampling)
        samples[f"{batch} {GRAPH}"] = graph_seconds(llm, batch)
    llm.shutdown()
    return samples


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
