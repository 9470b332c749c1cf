"""DeepSeek's attention, absorbed and expanded, and the contenders for it."""

import functools
from dataclasses import dataclass, replace

import torch

import flashinfer_lite

from . import batches, flashinfer_peer, ours
from .attention import Attention
from .batches import Batch, Requests
from .harness.spec import Call, Contender

WIDTHS = (512, 64)  # Of the latent and the rotated part.
EXPANDED_DIMS = (192, 128)
SM_SCALE = EXPANDED_DIMS[0] ** -0.5


@dataclass(frozen=True)
class Absorbed(Batch):
    """Inputs are q_nope, q_pe, ckv, kpe and the metadata."""

    packed: bool = False  # Each pair is two slices of one tensor.

    @classmethod
    def of(cls, requests: Requests, heads: int, packed: bool = False) -> "Absorbed":
        form = Attention(0, heads=heads, kv_heads=1, head_dims=(sum(WIDTHS), WIDTHS[0]))
        return cls(requests, form, packed)

    @property
    def bytes(self) -> int:
        """The values are a part of the keys, and are read once."""
        rows = sum(self.requests.queries) * self.form.heads
        return 2 * (sum(self.requests.keys) * sum(WIDTHS) + rows * sum(self.form.head_dims))

    def inputs(self, pool) -> tuple:
        def pair(*leading: int) -> tuple:
            if self.packed:
                return pool.take((*leading, sum(WIDTHS)), torch.bfloat16).split(WIDTHS, -1)
            return tuple(pool.take((*leading, width), torch.bfloat16) for width in WIDTHS)

        requests = self.requests
        q = pair(sum(requests.queries), self.form.heads)
        return *q, *pair(sum(requests.spans), requests.page_size), requests.metadata(pool.device)

    def request_inputs(self, index: int, q_nope, q_pe, ckv, kpe, metadata) -> tuple:
        rows = self.requests.rows_of(index)
        ckv, kpe = (self.requests.keys_of(index, cache, metadata)[:, None] for cache in (ckv, kpe))
        q, k = torch.cat([q_nope[rows], q_pe[rows]], -1), torch.cat([ckv, kpe], -1)
        return q, k, ckv, {"sm_scale": SM_SCALE}


def our_call(problem: Absorbed) -> Contender:
    def bind(*inputs) -> Call:
        *tensors, metadata = inputs
        options = problem.requests.our_options(metadata) | {"sm_scale": SM_SCALE}
        return functools.partial(flashinfer_lite.mla_attention, *tensors, **options)

    return Contender("ours", problem, bind, needs=ours.needs("mla", torch.bfloat16))


def flashinfer_paths(problem: Absorbed) -> list[Contender]:
    """Plans are made beforehand, and are not timed."""

    def path(backend: str) -> Contender:
        def bind(q_nope, q_pe, ckv, kpe, metadata) -> Call:
            mla = flashinfer_peer.load().mla
            wrapper = mla.BatchMLAPagedAttentionWrapper(
                batches.workspace(ckv.device), backend=backend
            )
            names = ("q_indptr", "kv_indptr", "page_indices", "kv_lens")
            wrapper.plan(
                metadata=mla.MLAPlanMetadata.csr(*map(metadata.get, names)),
                num_heads=problem.form.heads,
                head_dim_ckv=WIDTHS[0],
                head_dim_kpe=WIDTHS[1],
                page_size=problem.requests.page_size,
                causal=not problem.requests.decode,
                sm_scale=SM_SCALE,
                q_data_type=q_nope.dtype,
                kv_data_type=ckv.dtype,
                query_layout="split",
                kv_cache_layout="split",
            )
            return functools.partial(wrapper.run, query=(q_nope, q_pe), kv_cache=(ckv, kpe))

        module = flashinfer_peer.Module(f"mla_{backend}", torch.bfloat16, torch.bfloat16, WIDTHS)
        needs = (flashinfer_peer.build, module)
        return Contender(f"flashinfer_{backend}", problem, bind, needs=needs)

    return [path("fa3"), path("fa2")]


def expanded(requests: int, tokens: int, heads: int, fp8: bool) -> Batch:
    lengths = (tokens,) * requests
    form = Attention(0, heads=heads, kv_heads=heads, head_dims=EXPANDED_DIMS, fp8=fp8)
    return Batch(Requests(lengths, lengths, batches.RAGGED), form)


def our_prefill(problem: Batch) -> Contender:
    def bind(q, k, v, _) -> Call:
        q, k, v = problem.as_dense(q, k, v)
        _, tokens, heads, head_dim = q.shape
        out = torch.empty(v.shape, dtype=torch.bfloat16, device=v.device)
        return functools.partial(
            flashinfer_lite.prefill.fmha_v2_prefill_deepseek,
            *(q, k, v, out, heads, head_dim, tokens),
            scale_softmax=1.0,
            scale_bmm1=SM_SCALE,
        )

    return replace(batches.our_call(problem), bind=bind, as_ours=lambda out: out.flatten(0, 1))
