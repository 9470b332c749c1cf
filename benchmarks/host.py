"""Host time of an eager call on small inputs, Python included, over a bare launch from C++."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch

import flashinfer_lite

from . import ours
from .harness.spec import Benchmark, Call, Contender
from .norm import OTHER_FORMS
from .peers import flashinfer, flashinfer_modules, floors, pytorch
from .problems.attention import Attention
from .problems.batch import Batch, Requests, decoding
from .problems.layer import Gated, Indexing, Mask, Projected
from .problems.norm import Norm
from .problems.sampling import FORMS, Chain, Sampled

ATTENTION = {
    "decode": Attention(256),
    "prefill": Attention(128, 128, causal=True),
}
ATTENTION_STYLES = ["", "+out", "+out+float_scales", "+out+tensor_scales"]
NORM_CALLS = [
    "rmsnorm",
    "rmsnorm+out",
    "fused_add_rmsnorm",
    *OTHER_FORMS,
    "rmsnorm_quant+float_scale",
]

LAYER_CALLS = {
    **{f"rope_{form}": Projected(form, 1) for form in ("table", "pos_ids", "llama31")},
    **{f"append_{form}": Projected(form, 1) for form in ("paged", "mla")},
    "rope_append": Projected("fused", 1),
    "silu_and_mul": Gated("silu", 1),
    "packbits": Mask(4096),
    **{name: Indexing(name, 8) for name in ("get_batch_indices_positions", "get_seq_lens")},
}

# They use the default generator, as an engine does. FlashInfer's fast path for a k that is a number
# needs this many tokens.
SAMPLING_CALLS = {form: Sampled(form, 1, 65536, is_seeded=False) for form in FORMS}
SAMPLING_CALLS["chain"] = Chain(1, 65536, is_seeded=False)

BATCHES = {
    "decode": Batch(decoding(*(256,) * 8)),
    "prefill": Batch(Requests((256,) * 4, (100,) * 4)),
}
WRAPPER_STEPS = ["run", "plan_on_device", "plan_on_host"]
BATCH_CALLS = ["batch_attention", "trtllm_decode"]
BATCH_CALLS += [f"{name}+{step}" for name in BATCHES for step in WRAPPER_STEPS]


class _Planning(Batch):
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

    peers = [flashinfer.single(problem)[0], pytorch.sdpa(problem)]
    return [_with_options(ours.single(problem), options), *peers, floors.launch()]


def norm_calls(call: str) -> list[Contender]:
    form, _, extra = call.partition("+")
    problem = Norm(form, 1, 4096, float_scale=extra == "float_scale")
    calls = [ours.norm(problem), flashinfer.norm(problem)]
    if extra == "out":
        calls = [_with_options(each, lambda x: {"out": torch.empty_like(x)}) for each in calls]
    return [*calls, pytorch.norm(problem), floors.launch()]


def layer_calls(call: str) -> list[Contender]:
    return [ours.layer(LAYER_CALLS[call]), flashinfer.layer(LAYER_CALLS[call]), floors.launch()]


def sampling_calls(call: str) -> list[Contender]:
    problem = SAMPLING_CALLS[call]
    return [ours.sampling(problem), flashinfer.sampling(problem), floors.launch()]


def batch_calls(call: str) -> list[Contender]:
    """The same call of both libraries. FlashInfer answers `batch_attention` with its XQA call."""
    name, _, step = call.partition("+")
    problem = BATCHES.get(name, BATCHES["decode"])
    if step.startswith("plan"):
        problem = _Planning(problem.requests)

    def bind(library: ModuleType, q, k, v, metadata) -> Call:
        if not step:
            return flashinfer.block_table_decode(library, problem, q, k, v, metadata)
        if step == "run":
            return flashinfer.wrapper_run(library, problem, q, k, v, metadata)
        metadata = problem.requests.host_metadata if step == "plan_on_host" else metadata
        return flashinfer.wrapper_and_plan(library, problem, metadata, q.device)[1]

    own, paths = ours.batch(problem), flashinfer.batch(problem)
    if name != "batch_attention":
        own = replace(own, bind=functools.partial(bind, flashinfer_lite))
    peer = replace(
        paths[0 if step else -1],
        name="flashinfer",
        bind=lambda *inputs: bind(flashinfer_modules.load(), *inputs),
    )
    return [own, peer, floors.launch()]


ATTENTION_CALLS = [name + style for name in ATTENTION for style in ATTENTION_STYLES]
BENCHMARKS = [
    Benchmark(
        "host_attention", "Calling attention", {"call": ATTENTION_CALLS}, attention_calls, "host"
    ),
    Benchmark(
        "host_batch", "Calling or planning a batch", {"call": BATCH_CALLS}, batch_calls, "host"
    ),
    Benchmark("host_norm", "Calling a norm", {"call": NORM_CALLS}, norm_calls, "host"),
    Benchmark(
        "host_layer",
        "Calling a layer's other operators",
        {"call": [*LAYER_CALLS]},
        layer_calls,
        "host",
    ),
    Benchmark(
        "host_sampling", "Calling a sampler", {"call": [*SAMPLING_CALLS]}, sampling_calls, "host"
    ),
]
