"""batch_attention on what an engine gives it, each time beside our call on the easier input."""

from dataclasses import replace

from . import ours, peers
from .batch import DECODE, PROMPTS
from .harness.spec import Benchmark, Contender
from .problems import steps
from .problems.attention import Attention
from .problems.batch import Batch, Requests

_PREFILL = {f"prefill_{case}": Batch(Requests(*lengths)) for case, lengths in PROMPTS.items()}
_SPECULATIVE = ["speculative_4_16x2k", "speculative_8_4x16k"]
_DECODE = ["1x130", "16x150", "8x1024", "chat_64", "skewed", "group_16_fp8_48x3k", *_SPECULATIVE]
CASES = {case: DECODE[case] for case in _DECODE} | _PREFILL
WRONG_HINTS = (1, 32, 16384)


def _beside(problem: Batch, **easier: Batch) -> list[Contender]:
    others = (ours.batch(each, f"ours_{name}") for name, each in easier.items())
    return [ours.batch(problem), *others, *peers.batch(problem)]


def random_step(seed: int, step: int) -> list[Contender]:
    return _beside(steps.draw(seed, step).problem)


def fp8_kv(case: str) -> list[Contender]:
    requests, form = Requests(*PROMPTS[case]), Attention(0, kv_dtype="e4m3")
    narrow = Batch(replace(requests, capacity=0), form)
    return _beside(Batch(requests, form), bf16_kv=Batch(requests), narrow_table=narrow)


def pages_of_one(case: str) -> list[Contender]:
    usual = CASES[case]
    return _beside(Batch(replace(usual.requests, page_size=1), usual.form), pages_of_16=usual)


def padded(case: str, empty: int) -> list[Contender]:
    usual = CASES[case]
    return _beside(Batch(usual.requests.padded(empty), usual.form), unpadded=usual)


def wrong_max_q_len(case: str) -> list[Contender]:
    problem, hints = CASES[case], {f"ours_hint_of_{hint}": hint for hint in WRONG_HINTS}
    hints["ours_no_hint"] = None
    wrong = (ours.batch(problem, name, max_q_len=hint) for name, hint in hints.items())
    return [ours.batch(problem), *wrong]


BENCHMARKS = [
    Benchmark(
        "serving_steps",
        "Random serving steps",
        {"seed": [11], "step": range(50)},  # The planner was fitted on seeds 0 to 8.
        random_step,
        describe=steps.draw,
    ),
    Benchmark("paged_prefill_fp8_kv", "Paged prefill over fp8 KV", {"case": list(PROMPTS)}, fp8_kv),
    Benchmark("pages_of_one", "Pages of one key", {"case": list(CASES)}, pages_of_one),
    Benchmark(
        "padded_graph",
        "Batches padded with empty requests",
        {"case": list(CASES), "empty": [63]},
        padded,
    ),
    Benchmark(
        "wrong_max_q_len",
        "A wrong max_q_len",
        {"case": [*_SPECULATIVE, *_PREFILL]},
        wrong_max_q_len,
    ),
]
