"""A `Batch` as a call of each of flash-attn's functions, and the cases for the sanitizers."""

from flashinfer_lite.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.attention.batches import Batch, offsets
from tests.attention.cases import FEW_SMS_STREAM_K, HOPPER, LONG, SHORT, WARP
from tests.support.running import Call


def dense(p):
    k, v = (x.view(len(p.keys), p.keys[0], *x.shape[1:]) for x in (p.dense_k, p.dense_v))
    return Call(flash_attn_func, {"q": p.q, "k": k, "v": v, "return_attn_probs": True})


def varlen(p, **changes):
    """For a block table or ragged keys."""
    table = p.metadata.get("block_tables")
    sums = p.metadata["kv_indptr"] if table is None else p.tensor(offsets(p.keys), p.index)
    arguments = {
        "cu_seqlens_q": p.metadata["q_indptr"],
        "cu_seqlens_k": sums,
        "max_seqlen_q": max(p.queries),
        "max_seqlen_k": max(p.keys),
        "block_table": table,
        "return_attn_probs": True,
    }
    return Call(flash_attn_varlen_func, p.inputs | arguments | changes)


def cached(p, **changes):
    """For a block table or padded keys."""
    given = p.metadata
    arguments = {
        "cache_seqlens": given.get("kv_lens", given.get("kv_ends")),
        "cache_leftpad": given.get("kv_starts"),
        "block_table": given.get("block_tables"),
        "return_softmax_lse": True,
    }
    caches = {"q": p.q, "k_cache": p.k, "v_cache": p.v}
    return Call(flash_attn_with_kvcache, caches | arguments | changes)


def varlen_case(requests, plan):
    def make(device):
        call = varlen(Batch(device, requests, padding_tokens=1), window_size=(-1, 3))
        return Call(call.function, call.arguments, plan)

    return make


# The tests of every call expect errors to name a function's own arguments, which these may not.
CALLS = {}

KERNEL_PATHS = {
    "flash_attn warp": varlen_case(LONG, WARP),
    "flash_attn hopper": varlen_case(LONG, HOPPER),
    "flash_attn stream-K": varlen_case(SHORT, FEW_SMS_STREAM_K),
    "flash_attn int length": lambda device: cached(
        Batch(device, [(2, 700)] * 2, q="4-D"), cache_seqlens=700
    ),
}
