"""DeepSeek's multi-head latent attention, in its absorbed form, over a paged cache."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _native, _ops
from .adapters.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata", "mla_attention"]


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    *,
    sm_scale: float | Tensor,
    q_indptr: Tensor | None = None,
    max_q_len: int | None = None,
    block_tables: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool = False,
    v_scale: float | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with logits `sm_scale * (q_nope . ckv + q_pe . kpe)` and values `ckv`.

    All heads share the cache. Requests are described as in `batch_attention`, by int32 or int64
    tensors that only the kernels read: `kv_lens` with `block_tables`, or `kv_lens` with `kv_indptr`
    and `page_indices`. The four inputs are all fp16 or all bf16. Only their last strides must be 1,
    so each pair may be slices of one tensor. A scale is a float or a one-element float32 tensor.

    Args:
        q_nope: `[T, H, 512]` or `[B, M, H, 512]`, already multiplied by the keys' up-projection.
        q_pe: Like q_nope, 64 wide and already rotated.
        ckv: `[pages, page_size, 512]`, the compressed keys and values.
        kpe: `[pages, page_size, 64]`, the rotated part of the keys.
        sm_scale: Multiplies the logits. It has no default, as it follows from the head dim before
            absorption: `1 / sqrt(192)` for DeepSeek, times any YaRN factor.
        q_indptr: `[B + 1]`. Request b has the rows `q_indptr[b]:q_indptr[b + 1]` of a 3-D q.
            Without it each request has T / B rows.
        max_q_len: The most rows of a request, a hint. A wrong one leaves the result right.
        block_tables: `[B, most pages]`, each request's pages. Entries past its length are ignored.
        kv_indptr: `[B + 1]` offsets into `page_indices`.
        page_indices: The pages of all requests, one request after another.
        kv_lens: `[B]`, each request's number of keys, with its new tokens.
        causal: Query i of M attends to keys j <= i + N - M only.
        v_scale: Multiplies the output before it is rounded.
        sinks: `[H]` unscaled natural-log logits that join the softmax and have no value.
        return_lse: Return the log-sum-exp too.
        out: A contiguous tensor to receive the output.
        lse: A contiguous tensor to receive the log-sum-exp, whatever `return_lse` says.
        enable_pdl: False turns off programmatic dependent launch, which is on where it exists.

    Returns:
        The output, shaped like q_nope; with `return_lse`, that and the base-2 float32 log-sum-exp
        `[..., H]`.
    """
    binding = _ops if is_dynamo_compiling() or is_exporting() else _native
    return binding.mla_attention(
        q_nope, q_pe, ckv, kpe, q_indptr, max_q_len, block_tables, kv_indptr, page_indices, kv_lens,
        causal, sm_scale, v_scale, sinks, return_lse, out, lse, enable_pdl,
    )  # fmt: skip
