"""FlashAttention-3. vLLM's build takes every problem as a batch of varying lengths.

The package fa3-fwd has the kernels for a fixed length, which are faster for long prompts.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch

from ..harness.spec import Call, Contender
from ..problems.attention import Attention
from ..problems.batch import RAGGED, Batch, Metadata, Requests
from ..problems.mla import SM_SCALE, WIDTHS, Absorbed

# Each option's `num_splits`, where 0 lets it choose, and whether its schedule is made beforehand.
OPTIONS = {
    "fa3": (0, True),
    "fa3:unscheduled": (0, False),
    "fa3:no_split": (1, True),
    "fa3:32_splits": (32, True),  # What vLLM asks for in its CUDA graphs.
}
_MOST_QUERIES_TO_SPLIT = 512  # The scratch memory of 32 splits grows with the queries.


def load() -> ModuleType:
    interface = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    if not interface.FA3_AVAILABLE:
        raise ImportError(interface.FA3_UNAVAILABLE_REASON)
    return interface


def load_fixed_length() -> Callable:
    importlib.import_module("fa3_fwd_interface")  # This registers the operator.
    return torch.ops.fa3_fwd.fwd


def single(problem: Attention) -> list[Contender]:
    requests = Requests((problem.keys,), (problem.queries or 1,), RAGGED)

    def arguments(q, k, v, tensors) -> tuple[dict, Metadata]:
        found = _qkv(problem, q.view(-1, *q.shape[-2:]), k, v) | {"causal": problem.causal}
        return found | _descales(problem, tensors), requests.metadata(q.device)

    as_ours = (lambda out: out) if problem.queries else (lambda out: out[0])
    return _contenders(problem, problem, requests, arguments, as_ours)


def batch(problem: Batch) -> list[Contender]:
    def arguments(q, k, v, metadata) -> tuple[dict, Metadata]:
        return _qkv(problem.form, q, k, v) | {"causal": True}, metadata

    return _contenders(problem, problem.form, problem.requests, arguments)


def absorbed(problem: Absorbed) -> list[Contender]:
    """The rotated parts are its q and K. The latent is its V, which also meets `q_v`."""

    def arguments(q, cache, metadata) -> tuple[dict, Metadata]:
        (q_nope, q_pe), (ckv, kpe) = q.split(WIDTHS, -1), cache[:, :, None].split(WIDTHS, -1)
        found = {"q": q_pe, "k": kpe, "v": ckv, "q_v": q_nope}
        return found | {"softmax_scale": SM_SCALE, "causal": True}, metadata

    return _contenders(problem, problem.form, problem.requests, arguments)


def fixed_single(problem: Attention) -> Contender:
    def bind(q, k, v, tensors) -> Call:
        qkv = (x[None] for x in _qkv(problem, q, k, v).values())
        options = {"is_causal": problem.causal} | _descales(problem, tensors)
        return functools.partial(load_fixed_length(), *qkv, num_splits=0, **options)

    return _fixed(problem, problem, bind)


def fixed_batch(problem: Batch) -> Contender:
    """For ragged requests of one length."""

    def bind(q, k, v, _) -> Call:
        qkv = problem.as_dense(q, k, v)
        return functools.partial(load_fixed_length(), *qkv, is_causal=True, num_splits=0)

    return _fixed(problem, problem.form, bind)


def _fixed(problem: Attention | Batch, form: Attention, bind: Callable[..., Call]) -> Contender:
    reason = "this build has no fp16" if form.dtype == "fp16" else form.lacking("fp8 queries")
    return Contender("fa3_fixed", problem, bind, reason, as_ours=lambda outs: outs[0].flatten(0, 1))


def _descales(problem: Attention, tensors: Metadata) -> Metadata:
    """Each is `[requests, KV heads]`."""
    return {
        f"{x}_descale": tensors[f"scale_{x}"].view(1, problem.kv_heads, -1)[..., 0].contiguous()
        for x in ("qkv" if problem.fp8 else "")
    }


def _qkv(form: Attention, q, k, v) -> dict:
    if form.layout == "HND":
        k, v = k.transpose(-3, -2), v.transpose(-3, -2)
    return {"q": q, "k": k, "v": v}


def _contenders(
    problem: Attention | Batch,
    form: Attention,
    requests: Requests,
    arguments: Callable[..., tuple[dict, Metadata]],
    as_ours: Callable = lambda out: out,
) -> list[Contender]:
    def bind(splits: int, scheduled: bool, *inputs) -> Call:
        interface, (found, metadata) = load(), arguments(*inputs)
        q, k, v = found["q"], found["k"], found["v"]
        shared = {
            "max_seqlen_q": max(requests.queries),
            "max_seqlen_k": requests.most_keys,
            "cu_seqlens_q": metadata["q_indptr"],
            "causal": found["causal"],
            "window_size": (form.window, 0) if form.window >= 0 else (-1, -1),
            "num_splits": splits,
        }
        if requests.page_size:
            found |= {"block_table": metadata["block_tables"], "seqused_k": metadata["kv_lens"]}
        else:
            found["cu_seqlens_k"] = metadata["kv_indptr"]
        if form.sinks:
            found["s_aux"] = metadata["sinks"].to(torch.bfloat16)
        if scheduled:
            found["scheduler_metadata"] = interface.get_scheduler_metadata(
                batch_size=len(requests.keys),
                num_heads_q=q.shape[-2],
                num_heads_kv=k.shape[-2],
                headdim=q.shape[-1],
                headdim_v=v.shape[-1],
                cache_seqlens=metadata["kv_lens"],
                qkv_dtype=q.dtype,
                page_size=requests.page_size or None,
                **shared,
            )
        return functools.partial(interface.flash_attn_varlen_func, fa_version=3, **found | shared)

    skip_reason = form.lacking("fp8 queries", "window", "sinks")
    return [
        Contender(name, problem, functools.partial(bind, *option), skip_reason, as_ours=as_ours)
        for name, option in OPTIONS.items()
        if option[0] <= 1 or sum(requests.queries) <= _MOST_QUERIES_TO_SPLIT
    ]
