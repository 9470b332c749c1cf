"""FlashInfer, on each of its paths. Plans are made beforehand, and are not timed."""

import functools
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from ..harness.spec import Call, Contender
from ..problems.attention import Attention
from ..problems.batch import RAGGED, Batch, Metadata, sinks_of
from ..problems.cascade import SharedPrefix
from ..problems.layer import Gated, LayerProblem, Mask, Projected
from ..problems.linear import DecodeLayer
from ..problems.mla import SM_SCALE, WIDTHS, Absorbed
from ..problems.norm import Norm
from ..problems.sampling import SamplingProblem
from . import flashinfer_modules as modules
from .flashinfer_modules import Module

_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)
_XQA_PAGE_SIZES = (16, 32, 64, 128)
_ROPE_HEAD_DIMS = (64, 128, 256, 512)
_FP8_KV = "fp8 KV under 16-bit queries"


def single(problem: Attention) -> list[Contender]:
    """Its default path, as "flashinfer", and its other one where it has two."""

    def path(name: str, kind: str, skip_reason: str | None = None, **choice: Any) -> Contender:
        def bind(q, k, v, tensors) -> Call:
            function = getattr(modules.load(), problem.function)
            return functools.partial(function, q, k, v, **problem.options, **tensors, **choice)

        mode = modules.CUSTOM_MASK if problem.mask else int(problem.causal)
        needs = (modules.build, replace(_module(kind, problem), mask_mode=mode))
        return Contender(name, problem, bind, _not_built(problem) or skip_reason, needs)

    if not problem.queries:
        return [
            path("flashinfer", "decode", _no_cuda_core_kernel(problem)),
            path("flashinfer_tc", "fa2", use_tensor_cores=True),
        ]
    if problem.lacking("window", "fp8 queries"):
        return [path("flashinfer", "fa2")]
    return [path("flashinfer", "fa3"), path("flashinfer_fa2", "fa2", backend="fa2")]


def batch(problem: Batch) -> list[Contender]:
    requests, form = problem.requests, problem.form

    def path(name: str, kind: str, skip_reason, make=wrapper_run, **choice: Any) -> Contender:
        def bind(*inputs) -> Call:
            return make(modules.load(), problem, *inputs, **choice)

        module = _module(kind, form)
        if kind == "xqa":
            module = replace(
                module, page_size=requests.page_size, group=form.heads // form.kv_heads
            )
        elif not requests.decode:
            ragged = requests.page_size == RAGGED
            module = replace(module, mask_mode=modules.CAUSAL_MASK, ragged=ragged)
        skip_reason = _not_built(form) or skip_reason
        return Contender(name, problem, bind, skip_reason, (modules.build, module))

    no_wrapper = form.lacking("window", _FP8_KV)
    if not requests.decode:
        return [
            path("flashinfer_fa3", "batch_fa3", form.lacking("window"), backend="fa3"),
            path("flashinfer_fa2", "batch_fa2", no_wrapper, backend="fa2"),
        ]
    no_xqa = None if requests.page_size in _XQA_PAGE_SIZES else "it has no such page size"
    return [
        path("flashinfer", "batch_decode", no_wrapper or _no_cuda_core_kernel(form)),
        path("flashinfer_tc", "batch_fa2", no_wrapper, use_tensor_cores=True),
        path("flashinfer_xqa", "xqa", no_xqa, block_table_decode),
    ]


def cascade(problem: SharedPrefix) -> list[Contender]:
    """Its cascade wrapper, which takes fa3 on Hopper, and its decode wrapper's two plain paths."""

    def bind(*inputs) -> Call:
        return problem.cascade_run(modules.load(), _workspace(inputs[0].device), *inputs)

    needs = (modules.build, _module("batch_fa3", problem.form), Module("cascade"))
    plain = [path for path in batch(problem) if path.name != "flashinfer_xqa"]
    return [Contender("flashinfer_cascade", problem, bind, needs=needs), *plain]


def absorbed(problem: Absorbed) -> list[Contender]:
    def bind(q, cache, metadata) -> Call:
        mla = modules.load().mla
        wrapper = mla.BatchMLAPagedAttentionWrapper(_workspace(q.device), backend="fa3")
        names = ("q_indptr", "kv_indptr", "page_indices", "kv_lens")
        wrapper.plan(
            metadata=mla.MLAPlanMetadata.csr(*map(metadata.get, names)),
            num_heads=problem.form.heads,
            head_dim_ckv=WIDTHS[0],
            head_dim_kpe=WIDTHS[1],
            page_size=problem.requests.page_size,
            causal=not problem.requests.decode,
            sm_scale=SM_SCALE,
            q_data_type=q.dtype,
            kv_data_type=cache.dtype,
            query_layout="split",
            kv_cache_layout="split",
        )
        query, kv_cache = q.split(WIDTHS, -1), cache.split(WIDTHS, -1)
        return functools.partial(wrapper.run, query=query, kv_cache=kv_cache)

    module = Module("mla_fa3", torch.bfloat16, torch.bfloat16, WIDTHS)
    return [Contender("flashinfer_fa3", problem, bind, needs=(modules.build, module))]


def norm(problem: Norm) -> Contender:
    def bind(*inputs) -> Call:
        return functools.partial(getattr(modules.load().norm, problem.form), *inputs)

    return Contender("flashinfer", problem, bind, needs=(modules.build, Module("norm")))


def layer(problem: LayerProblem) -> Contender:
    kinds, skip_reason = [], None
    if isinstance(problem, Projected):
        kinds = ["norm"] * (problem.form == "fused")
        kinds += ["rope"] * problem.rotates + ["page"] * problem.stores
        if problem.head_dim not in _ROPE_HEAD_DIMS:
            skip_reason = "it has no such head dim"
        elif problem.cache_dtype != torch.bfloat16:
            skip_reason = "its append does not convert to fp8"
    elif isinstance(problem, Gated):
        kinds = [problem.form]
    elif isinstance(problem, Mask):
        kinds = ["quantization"]
        skip_reason = "it waits for the GPU, so no graph can hold it" if problem.segments else None
    needs = (modules.build, *map(Module, kinds)) if kinds else None
    return Contender(
        "flashinfer", problem, lambda t: problem.bind(modules.load(), t), skip_reason, needs
    )


def decode_layer(problem: DecodeLayer) -> list[Contender]:
    """Its kernels around cuBLAS, with each of its decode wrapper's two paths."""

    def path(name: str, kind: str, **choice: Any) -> Contender:
        def bind(t) -> Call:
            library, device = modules.load(), t.x.device
            wrapper, plan = wrapper_and_plan(library, attention, t.metadata, device, **choice)
            plan()
            return problem.unfused(library, wrapper.run, t)

        needs = _module(kind, attention.form), *map(Module, ["norm", "rope", "page", "silu"])
        return Contender(name, problem, bind, needs=(modules.build, *needs))

    attention = problem.attention
    return [
        path("flashinfer", "batch_decode"),
        path("flashinfer_tc", "batch_fa2", use_tensor_cores=True),
    ]


def sampling(problem: SamplingProblem) -> Contender:
    def bind(*inputs) -> Call:
        return problem.bind(modules.load(), *inputs)

    needs = (modules.build, Module("sampling"), Module("topk"))
    return Contender("flashinfer", problem, bind, needs=needs)


def wrapper_and_plan(
    library: ModuleType, problem: Batch, metadata: Metadata, device: torch.device, **choice: Any
) -> tuple[Any, Call]:
    """The wrapper for this problem, of FlashInfer or of our package, and a call that plans it."""
    requests, form = problem.requests, problem.form
    sizes = (form.heads, form.kv_heads, form.head_dims[0])
    options = {"q_data_type": form.dtypes[0], "kv_data_type": form.dtypes[1]}
    options["window_left"] = form.window
    names = ["kv_indptr"]
    if requests.page_size != RAGGED:
        names, sizes = [*names, "page_indices", "last_page_len"], (*sizes, requests.page_size)
    if requests.page_size != RAGGED and requests.decode:
        kind = "DecodeWithPaged"
    else:
        kind = "PrefillWithPaged" if requests.page_size else "PrefillWithRagged"
        names = ["q_indptr", *names]
        options |= {"causal": True, "head_dim_vo": form.head_dims[1]}
    make = getattr(library, f"Batch{kind}KVCacheWrapper")
    wrapper = make(_workspace(device), form.layout, **choice)
    return wrapper, functools.partial(wrapper.plan, *map(metadata.get, names), *sizes, **options)


def wrapper_run(library: ModuleType, problem: Batch, q, k, v, metadata, **choice: Any) -> Call:
    wrapper, plan = wrapper_and_plan(library, problem, metadata, q.device, **choice)
    plan()
    cache = [(k, v)] if problem.requests.page_size else [k, v]
    return functools.partial(wrapper.run, q, *cache)


def block_table_decode(library: ModuleType, problem: Batch, q, k, v, metadata) -> Call:
    # XQA's fp8 kernel assumes that every request has a key, so empty ones get one.
    tables = (metadata["block_tables"], metadata["kv_lens"].clamp(1), problem.requests.most_keys)
    return functools.partial(
        library.decode.trtllm_batch_decode_with_kv_cache,
        *(q, (k, v), _workspace(q.device, "xqa"), *tables),
        bmm1_scale=q.shape[-1] ** -0.5,
        window_left=problem.form.window,
        kv_layout=problem.form.layout,
        **sinks_of(metadata),
    )


@functools.cache
def _workspace(device: torch.device, user: str = "wrappers") -> torch.Tensor:
    """XQA has its own, because its first 8 MiB hold counters that must start at zero."""
    buffer = torch.empty(512 << 20, dtype=torch.uint8, device=device)
    buffer[: 8 << 20].zero_()
    return buffer


def _module(kind: str, form: Attention) -> Module:
    return Module(kind, *form.dtypes, form.head_dims, form.rope, form.window >= 0)


def _not_built(form: Attention) -> str | None:
    return "its modules for fp8 queries are not built" if form.fp8 else None


def _no_cuda_core_kernel(form: Attention) -> str | None:
    return None if form.heads // form.kv_heads in _CUDA_CORE_GROUPS else "it has no such group size"
