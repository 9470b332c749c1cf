"""Calls FlashInfer's batch functions and wrappers on the problems of `batches`."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F

from flashinfer_lite import decode, mla, prefill
from tests.attention.batches import DECODES, MIXED, Batch, Capacity, Mla
from tests.attention.problems import Variant, pack_bits
from tests.support.checking import (
    BF16,
    E4M3,
    POISON,
    assert_no_faults,
    bits,
    poisoned,
)
from tests.support.running import capture

LN2 = math.log(2)
PAGE_LIST = ["kv_indptr", "page_indices", "last_page_len"]
# For each kind of wrapper: its class, and the metadata of its plans in order.
WRAPPERS = {
    "decode": (decode.BatchDecodeWithPagedKVCacheWrapper, PAGE_LIST),
    "paged": (prefill.BatchPrefillWithPagedKVCacheWrapper, ["q_indptr", *PAGE_LIST]),
    "ragged": (prefill.BatchPrefillWithRaggedKVCacheWrapper, ["q_indptr", "kv_indptr"]),
    "mla": (mla.BatchMLAPagedAttentionWrapper, ["q_indptr", *PAGE_LIST[:2], "kv_lens"]),
}
RUN_OPTIONS = {"q_scale", "k_scale", "v_scale", "sinks"}
STEPS = [MIXED[:6], DECODES, [(3, 70), (0, 0), (5, 5), (1, 900), (2, 0), (33, 40)]]

every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)
prefill_wrappers = pytest.mark.parametrize("kind", ["paged", "ragged"])


def workspace(device):
    return torch.empty(0, dtype=torch.uint8, device=device)


def problem_for(kind, device, requests=MIXED, **form):
    if kind == "mla":
        return Mla(device, requests, **{"kv": "list lens", "causal": True} | form)
    if kind == "decode":
        return Batch(device, [(1, n) for _, n in requests], q="uniform", kv="list", **form)
    return Batch(device, requests, **{"kv": "list" if kind == "paged" else "ragged"} | form)


def steps_for(kind, device, **form):
    capacity = Capacity(6 if kind == "decode" else 170, 0, 6400)
    return [problem_for(kind, device, step, capacity=capacity, **form) for step in STEPS]


class Wrapped:
    """One wrapper of any kind, with the same methods for all, which take a problem."""

    def __init__(self, kind, problem, graph=False):
        self.kind, (make, self.names) = kind, WRAPPERS[kind]
        options = {} if kind == "mla" else {"kv_layout": problem.layout}
        self.buffers = {name: torch.zeros_like(problem.metadata[name]) for name in self.names}
        if graph:
            if "page_indices" in self.buffers:
                self.buffers["page_indices"] = F.pad(self.buffers["page_indices"], (0, 9))
            buffers = [*self.buffers.values()]
            if kind in ("paged", "ragged"):
                buffers += [torch.zeros(7000, dtype=torch.uint8, device=problem.device)]
                buffers += [torch.zeros_like(buffers[0])]
            names = [*inspect.signature(make).parameters]
            first = names.index("use_cuda_graph") + 1 + (kind == "decode")
            options |= dict(zip(names[first:], buffers, strict=False), use_cuda_graph=True)
        self.wrapper = make(workspace(problem.device), **options)

    def plan(self, p, metadata=None, /, **options):
        tensors = [(metadata or p.metadata)[name] for name in self.names]
        given = {name: x for name, x in p.options.items() if name not in RUN_OPTIONS}
        given |= {"q_data_type": p.q.dtype, "kv_data_type": p.k.dtype}
        page_size = [] if self.kind == "ragged" else [p.k.shape[p.layout.index("N") - 3]]
        sizes = [p.heads, 512, 64] if self.kind == "mla" else [p.heads, p.kv_heads, p.q.shape[-1]]
        names = [*inspect.signature(WRAPPERS[self.kind][0].plan).parameters][1:]
        given |= dict(zip(names, [*tensors, *sizes, *page_size], strict=False))
        self.wrapper.plan(**given | options)
        return self

    def run(self, p, **options):
        inputs = [*p.inputs.values()]
        if self.kind in ("decode", "paged"):
            inputs = [p.q, p.k if p.v is None else (p.k, p.v)]
        given = {name: x for name, x in p.options.items() if name in RUN_OPTIONS}
        return self.wrapper.run(*inputs, **given | {"return_lse": True} | options)

    def check(self, p, **options):
        __tracebackhide__ = True
        check(p, self.run(p, **options))


class Graph:
    """A run of a wrapper's current plan on the tensors of `problem`, captured in a CUDA graph.

    The CPU has no graphs. There the wrapper is told of a capture, and a replay is the run of a copy
    that keeps the tensors and options of this plan, as a graph does.
    """

    def __init__(self, wrapped, problem, **options):
        self.problem, self.options = problem, options
        wrapped.run(problem, **options)
        if problem.device == "cuda":
            self.graph, self.results = capture(lambda: wrapped.run(problem, **options))
        else:
            wrapped.wrapper._on_capture(problem.q)
            self.wrapped = copy.copy(wrapped)
            self.wrapped.wrapper = copy.copy(wrapped.wrapper)

    def replay(self, problem=None):
        """First overwrites the captured q, k and v with those of another `problem`, if given."""
        for name, x in tensors_of(problem.inputs if problem else {}).items():
            bits(self.problem.inputs[name]).copy_(bits(x))
        if self.problem.device == "cpu":
            return self.wrapped.run(self.problem, **self.options)
        for x in self.results:
            bits(x).fill_(POISON)
        self.graph.replay()
        return self.results


def check(problem, results):
    __tracebackhide__ = True
    assert_no_faults(problem, *problem.faults(results, *problem.expectation()))


def on_host(problem, pinned=False):
    copies = {name: x.to("cpu", copy=True) for name, x in tensors_of(problem.metadata).items()}
    return {name: x.pin_memory() if pinned else x for name, x in copies.items()}


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def mask_of(problem, packed=False):
    """The problem's masks as an argument of a plan."""
    if packed:
        return {"packed_custom_mask": torch.cat([*map(pack_bits, problem.masks)])}
    return {"custom_mask": torch.cat([mask.flatten() for mask in problem.masks])}


def table_of(problem, width=160):
    """The problem's page list as a block table."""
    given = problem.metadata
    pages = given["page_indices"].tensor_split(given["kv_indptr"].tolist())[1:-1]
    return torch.stack([F.pad(row, (0, width - len(row))) for row in pages])


def lengths_of(problem, device=None):
    return torch.tensor(problem.keys, dtype=torch.int32, device=device or problem.device)


def trtllm_decode(p, **options):
    tables = p.metadata["block_tables"], p.metadata["kv_lens"]
    options = {"kv_cache": p.k if p.v is None else (p.k, p.v), "return_lse": True} | options
    options |= dict(zip(("block_tables", "seq_lens"), tables, strict=True))
    return decode.trtllm_batch_decode_with_kv_cache(
        p.q, workspace_buffer=None, max_seq_len=max(p.keys), **options
    )


def trtllm_context(p, **options):
    given = p.metadata
    arguments = {"bmm1_scale": 1.0, "bmm2_scale": 1.0, "batch_size": len(p.keys)}
    arguments |= {"cum_seq_lens_q": given["q_indptr"], "cum_seq_lens_kv": None}
    return prefill.trtllm_batch_context_with_kv_cache(
        *(p.q, p.k if p.v is None else (p.k, p.v), None, given["block_tables"], given["kv_lens"]),
        *(max(p.queries), max(p.keys)),
        **arguments | {"return_lse": True} | options,
    )


def xqa_decode(p, **options):
    tables = p.metadata["block_tables"], p.metadata["kv_lens"]
    return decode.xqa_batch_decode_with_kv_cache(p.q, (p.k, p.v), None, *tables, 0, **options)


def trtllm_ragged(p, **options):
    arguments = {"bmm1_scale": 1.0, "bmm2_scale": 1.0, "o_sf_scale": -1.0, "window_left": -1}
    arguments |= {"batch_size": len(p.keys), "enable_pdl": None, "is_causal": False}
    arguments |= {"cum_seq_lens_q": p.metadata["q_indptr"], "return_lse": True}
    arguments |= {"cum_seq_lens_kv": p.metadata["kv_indptr"]}
    return prefill.trtllm_ragged_attention_deepseek(
        p.q, p.k, p.v, None, lengths_of(p), max(p.queries), max(p.keys), **arguments | options
    )


def deepseek(p, **options):
    _, seq_len, num_heads, head_dim = p.q.shape
    arguments = {"out": poisoned((*p.q.shape[:-1], 128), BF16, p.device), "scale_softmax": 0.0}
    arguments |= {"num_heads": num_heads, "head_dim": head_dim, "seq_len": seq_len}
    return prefill.fmha_v2_prefill_deepseek(p.q, p.k, p.v, **arguments | options)


def deepseek_lse(pairs, dtype):
    """The base-2 log-sum-exp, as FlashInfer's callers take it from the pairs (m, s)."""
    return (pairs[..., 0] + (pairs[..., 1] / (256 if dtype == E4M3 else 1)).log()) / LN2


def deepseek_problem(device, dtype=BF16):
    form = {"q": "4-D", "kv": "padded", "causal": True, "o_dtype": BF16}
    return Batch(device, [(130, 130)] * 2, (4, 4), Variant(dtype, dtype, 192), **form)


def entry_point(name):
    """One of the functions or methods, and a right call of it that takes further options."""
    kind, _, method = name.partition(" ")
    if kind == "deepseek":
        p = deepseek_problem("cpu")
        return prefill.fmha_v2_prefill_deepseek, lambda **options: deepseek(p, **options)
    if kind == "xqa":
        p = Batch("cpu", [(1, 5), (1, 20)])
        return decode.xqa_batch_decode_with_kv_cache, lambda **options: xqa_decode(p, **options)
    if name == "trtllm ragged":
        p = Batch("cpu", [(1, 5), (1, 20)], kv="ragged")
        return prefill.trtllm_ragged_attention_deepseek, lambda **o: trtllm_ragged(p, **o)
    if kind == "trtllm":
        p = Batch("cpu", [(1, 5), (1, 20)], layout="HND")
        if method == "decode":
            return decode.trtllm_batch_decode_with_kv_cache, lambda **o: trtllm_decode(p, **o)
        return prefill.trtllm_batch_context_with_kv_cache, lambda **o: trtllm_context(p, **o)
    make = WRAPPERS[kind][0]
    if method == "init":
        return make, lambda **options: make(workspace("cpu"), **options)
    p = problem_for(kind, "cpu", [(1, 5), (1, 20)])
    wrapped = Wrapped(kind, p).plan(p)
    return getattr(make, method), lambda **options: getattr(wrapped, method)(p, **options)
