"""Rotary position embedding (RoPE), alone or fused with the norms before it and the cache write.

Arithmetic is float32 with one final rounding. Tensors may have any strides and alignment.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _dispatch, _native


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Returns q and k, with each token rotated to its position.

    Pair p of a head turns by `position * rope_theta ** (-2p / rotary_dim) / rope_scale` radians.
    The error of that angle is under 1e-6 for any position that a model has.

    Args:
        q: `[tokens, heads, D]`, fp16, bf16 or fp32.
        k: `[tokens, KV heads, D]`, of q's type.
        pos_ids: `[tokens]`, int32 or int64.
        rotary_dim: How many of the first dimensions are rotated; by default all. The others keep
            their bits.
        interleave: Pairs dimension 2p with 2p + 1, as GPT-J does. Otherwise p pairs with
            `p + rotary_dim / 2`, as in GPT-NeoX and Llama.
        rope_scale: Divides the positions.
        rope_theta: The base of the frequencies.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.apply_rope_pos_ids(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, written over q and k."""
    binding = _dispatch if is_dynamo_compiling() else _native
    binding.apply_rope_pos_ids_inplace(
        q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta
    )


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` for a ragged batch.

    Request b has the tokens from `indptr[b]` to `indptr[b + 1]`, at consecutive positions from
    `offsets[b]`. Tokens outside every request are not rotated.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.apply_rope(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, written over q and k."""
    binding = _dispatch if is_dynamo_compiling() else _native
    binding.apply_rope_inplace(
        q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta
    )


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` with the frequencies of Llama 3.1.

    `rope_scale` divides only the slow ones. A pair that turns `high_freq_factor` times or more in
    `old_context_len` positions keeps its frequency. One that turns under `low_freq_factor` times
    has it divided, and those between get a linear blend of the two.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    llama31 = True, low_freq_factor, high_freq_factor, old_context_len
    return binding.apply_rope_pos_ids(
        q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, *llama31
    )


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, written over q and k."""
    binding = _dispatch if is_dynamo_compiling() else _native
    llama31 = True, low_freq_factor, high_freq_factor, old_context_len
    binding.apply_rope_pos_ids_inplace(
        q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, *llama31
    )


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with the frequencies of `apply_llama31_rope_pos_ids`."""
    binding = _dispatch if is_dynamo_compiling() else _native
    llama31 = True, low_freq_factor, high_freq_factor, old_context_len
    return binding.apply_rope(
        q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, *llama31
    )


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, written over q and k."""
    binding = _dispatch if is_dynamo_compiling() else _native
    llama31 = True, low_freq_factor, high_freq_factor, old_context_len
    binding.apply_rope_inplace(
        q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, *llama31
    )


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns query and key, rotated by a table's cosines and sines, as vLLM and SGLang keep them.

    Args:
        positions: `[tokens]`, int32 or int64. One outside the table stops the kernel.
        query: `[tokens, heads * head_size]` or `[tokens, heads, head_size]`; fp16, bf16 or fp32.
        key: Likewise, of query's type.
        head_size: The head dim.
        cos_sin_cache: `[positions, rotary_dim]`, cosines and then sines, fp32 or of query's type.
            Dimensions from `rotary_dim` on keep their bits.
        is_neox: Pairs dimension p with `p + rotary_dim / 2`. Otherwise 2p pairs with 2p + 1.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    return binding.apply_rope_with_table(query, key, positions, head_size, cos_sin_cache, is_neox)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, written over query and key."""
    binding = _dispatch if is_dynamo_compiling() else _native
    binding.apply_rope_with_table_inplace(query, key, positions, head_size, cos_sin_cache, is_neox)


def rope_append(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    positions: Tensor | None = None,
    cos_sin_cache: Tensor | None = None,
    is_neox: bool = True,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
) -> None:
    """All that lies between a QKV projection and attention, in one launch.

    In order: an RMSNorm of each head of q and k, their rotation, and the store of k and v in a
    paged cache. q and k are updated in place. With no weights and no table it only stores.

    Args:
        q: `[tokens, heads, D]`, fp16, bf16 or fp32, or None.
        k: `[tokens, KV heads, D]`, of the same type. If it is only stored, it may be fp8.
        v: Likewise, with a head dim of its own.
        k_cache: `[pages, page_size, KV heads, D]`, or `[slots, KV heads, D]`. It has k's type, or
            is fp8 and receives `k / k_scale`, saturated, from the unrounded k.
        v_cache: Likewise for v.
        slots: `[tokens]`, int32 or int64: `page * page_size + offset`. A negative one stores
            nothing, and one past the cache stops the kernel.
        positions: `[tokens]`, with a table.
        cos_sin_cache: The table, as for `apply_rope_with_cos_sin_cache`.
        is_neox: The pairing, as there.
        q_weight: `[D]`, of q's type or fp32. Without it, q gets no norm.
        k_weight: Likewise for k. If both are given, they have one type.
        eps: Added inside the root of the norms.
        k_scale: For an fp8 cache: a float, or a float32 tensor of one element or `[KV heads]`.
        v_scale: Likewise for v.
        kv_layout: "HND" for caches of shape `[pages, KV heads, page_size, D]`.
        enable_pdl: False turns off programmatic dependent launch.
    """
    binding = _dispatch if is_dynamo_compiling() else _native
    only_stores = cos_sin_cache is None and q_weight is None and k_weight is None
    (binding.append_to_slots if only_stores else binding.rope_append)(
        k, q, v, k_cache, v_cache, slots, positions, cos_sin_cache, is_neox,
        q_weight, k_weight, eps, k_scale, v_scale, kv_layout, enable_pdl,
    )  # fmt: skip
