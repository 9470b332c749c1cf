"""Writes to a paged cache through FlashInfer's page table: `kv_indptr` and `kv_indices`.

Index tensors are int32 or int64. To write by slots, see `rope_append`.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native
from ._arguments import pair


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Stores each token's key and value at its position in its request's pages.

    A request, position or page outside its tensor stops the kernel.

    Args:
        append_key: `[tokens, KV heads, D]`: fp16, bf16, fp32 or fp8, with any strides.
        append_value: Likewise, of the same type.
        batch_indices: `[tokens]`: each token's request. A negative one stores nothing.
        positions: `[tokens]`: each token's place in its request.
        paged_kv_cache: A pair of `[pages, page_size, KV heads, D]`, or one tensor with K and V on
            a second axis. It has the keys' type, or is fp8 and receives saturated values.
        kv_indices: The pages of all requests.
        kv_indptr: `[requests + 1]`: where each request's pages begin in `kv_indices`.
        kv_last_page_len: `[requests]`. Its values are not needed.
        kv_layout: "HND" for pages of shape `[KV heads, page_size, D]`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    v_cache = None
    if isinstance(paged_kv_cache, (tuple, list)):
        paged_kv_cache, v_cache = pair("paged_kv_cache", paged_kv_cache)
    binding.append_paged_kv_cache(
        append_key, append_value, batch_indices, positions, kv_indices, kv_indptr,
        kv_last_page_len, kv_layout, paged_kv_cache, v_cache,
    )  # fmt: skip


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for MLA's latents and rotated keys.

    Both are `[tokens, width]`, of any widths, and their caches are `[pages, page_size, width]`.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    binding.append_paged_mla_kv_cache(
        append_ckv, append_kpe, batch_indices, positions, kv_indices, kv_indptr,
        kv_last_page_len, ckv_cache, kpe_cache,
    )  # fmt: skip


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each new token's request and position, as `append_paged_kv_cache` takes them.

    Args:
        append_indptr: `[requests + 1]`: where each request's new tokens begin.
        seq_lens: `[requests]`: the lengths, with the new tokens.
        nnz: The number of tokens. Those outside every request get request -1 and position 0.
        batch_indices: `[nnz]`, to receive the requests. By default it is int32.
        positions: Likewise for the positions.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.get_batch_indices_positions(
        append_indptr, seq_lens, nnz, batch_indices, positions
    )


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Returns each request's length, `max(pages - 1, 0) * page_size + kv_last_page_len`."""
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.get_seq_lens(kv_indptr, kv_last_page_len, page_size)
