"""Softmax, the filters and drawing tokens, with a read or a copy of the rows as the floor."""

from dataclasses import replace

import torch

from . import ours, real_logits
from .harness.spec import Benchmark, Contender
from .peers import flashinfer, floors
from .problems.sampling import FLAT, FORMS, SHARP, Chain, Sampled, SamplingProblem

BOTH, TOP_P = Sampled("top_k_top_p_logits", 0), Sampled("top_p", 0)
REAL = {"source": real_logits.FILE, "vocabulary": real_logits.VOCABULARY}
INPUTS: dict[str, SamplingProblem] = {
    "flat": replace(BOTH, source=FLAT),
    "flat_top_p": replace(TOP_P, source=FLAT),
    "sharp": replace(BOTH, source=SHARP),
    "sharp_top_p": replace(TOP_P, source=SHARP),
    "bf16": replace(BOTH, dtype=torch.bfloat16),
    "bf16_flat": replace(BOTH, dtype=torch.bfloat16, source=FLAT),
    **{f"k_{k}": replace(BOTH, top_k=k) for k in (1000, 20000)},
    **{f"k_{k}_alone": Sampled("top_k", 0, top_k=k) for k in (1000, 20000)},
    "small_p": replace(TOP_P, top_p=0.1),
    "flat_small_p": replace(TOP_P, top_p=0.1, source=FLAT),
    **{f"vocabulary_{n}": replace(BOTH, vocabulary=n) for n in (32000, 50257, 128256, 262144)},
    "chain": Chain(0),
    "real": replace(BOTH, **REAL),
    "real_top_p": replace(TOP_P, **REAL),
}


def contenders(problem: SamplingProblem) -> list[Contender]:
    floor = floors.traffic(problem.bytes, copy=isinstance(problem, Sampled) and not problem.draws)
    return [ours.sampling(problem), flashinfer.sampling(problem), *floor]


def forms(form: str, rows: int) -> list[Contender]:
    return contenders(Sampled(form, rows))


def inputs(case: str, rows: int) -> list[Contender]:
    everyone = contenders(replace(INPUTS[case], rows=rows))
    if case.startswith("real") and not real_logits.FILE.exists():
        reason = "`python -m benchmarks.real_logits` has not saved its rows"
        return [replace(contender, skip_reason=reason) for contender in everyone]
    return everyone


BENCHMARKS = [
    Benchmark("sampling", "Sampling", {"form": [*FORMS], "rows": [1, 16, 128, 512]}, forms),
    Benchmark(
        "sampling_inputs", "Sampling other inputs", {"case": [*INPUTS], "rows": [1, 64]}, inputs
    ),
]
