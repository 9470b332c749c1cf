"""Host time of an eager call on small inputs, Python included, over a bare launch from C++."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch

import flashinfer_lite

from . import attention, batches, flashinfer_peer, norms
from .bench_norm import OTHER_FORMS
from .floors import launch_floor
from .harness.cli import main
from .harness.spec import Benchmark, Call, Contender

ATTENTION = {
    "decode": attention.Attention(256, dtype="fp16"),
    "prefill": attention.Attention(128, 128, dtype="fp16", causal=True),
}
ATTENTION_STYLES = ["", "+out", "+out+float_scales", "+out+tensor_scales"]
NORM_CALLS = [
    "rmsnorm",
    "rmsnorm+out",
    "fused_add_rmsnorm",
    *OTHER_FORMS,
    "rmsnorm_quant+float_scale",
]

BATCHES = {
    "decode": batches.Batch(batches.decoding(*(256,) * 8)),
    "prefill": batches.Batch(batches.Requests((256,) * 4, (100,) * 4)),
}
WRAPPER_STEPS = ["run", "plan_on_device", "plan_on_host"]
BATCH_CALLS = ["batch_attention", "trtllm_decode"]
BATCH_CALLS += [f"{name}+{step}" for name in BATCHES for step in WRAPPER_STEPS]


class _Planning(batches.Batch):
    def error(self, inputs: tuple, call: Call) -> None:
        call()


def _with_options(contender: Contender, make_options: Callable[..., dict]) -> Contender:
    def bind(*inputs) -> Call:
        # Nested partials are merged into one, so this adds no host time.
        return functools.partial(contender.bind(*inputs), **make_options(inputs[0]))

    return replace(contender, bind=bind)


def attention_calls(call: str) -> list[Contender]:
    """The peers have neither out= nor tensor scales, so they make their plain call throughout."""
    name, *extras = call.split("+")
    problem = ATTENTION[name]

    def options(q: torch.Tensor) -> dict:
        one = torch.ones(1, device=q.device)
        choices = {
            "out": {"out": torch.empty_like(q)},
            "float_scales": {"k_scale": 1.0, "v_scale": 1.0},
            "tensor_scales": {"k_scale": one, "v_scale": one.clone()},
        }
        return {key: value for extra in extras for key, value in choices[extra].items()}

    peers = [attention.flashinfer_paths(problem)[0], attention.sdpa(problem)]
    return [_with_options(attention.our_call(problem), options), *peers, launch_floor()]


def norm_calls(call: str) -> list[Contender]:
    form, _, extra = call.partition("+")
    problem = norms.Norm(form, 1, 4096, float_scale=extra == "float_scale")
    calls = [norms.our_call(problem), norms.flashinfer(problem)]
    if extra == "out":
        calls = [_with_options(each, lambda x: {"out": torch.empty_like(x)}) for each in calls]
    return [*calls, norms.pytorch(problem), launch_floor()]


def batch_calls(call: str) -> list[Contender]:
    """The same call of both libraries. FlashInfer answers `batch_attention` with its XQA call."""
    name, _, step = call.partition("+")
    problem = BATCHES.get(name, BATCHES["decode"])
    if step.startswith("plan"):
        problem = _Planning(problem.requests)

    def bind(library: ModuleType, q, k, v, metadata) -> Call:
        if not step:
            return batches.block_table_decode(library, problem, q, k, v, metadata)
        if step == "run":
            return batches.wrapper_run(library, problem, q, k, v, metadata)
        metadata = problem.requests.host_metadata if step == "plan_on_host" else metadata
        return batches.wrapper_and_plan(library, problem, metadata, q.device)[1]

    ours, paths = batches.our_call(problem), batches.flashinfer_paths(problem)
    if name != "batch_attention":
        ours = replace(ours, bind=functools.partial(bind, flashinfer_lite))
    peer = replace(
        paths[0 if step else -1],
        name="flashinfer",
        bind=lambda *inputs: bind(flashinfer_peer.load(), *inputs),
    )
    return [ours, peer, launch_floor()]


BENCHMARKS = [
    Benchmark("host_norm", {"call": NORM_CALLS}, norm_calls, clock="host"),
    Benchmark(
        "host_attention",
        {"call": [name + style for name in ATTENTION for style in ATTENTION_STYLES]},
        attention_calls,
        clock="host",
    ),
    Benchmark("host_batch", {"call": BATCH_CALLS}, batch_calls, clock="host"),
]

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS))
