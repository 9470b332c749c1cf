"""The attention back end that vLLM loads for `--attention-backend FLASHINFER_LITE`.

The kernels read vLLM's lengths and block tables where they are, so the host plans nothing, and a
CUDA graph serves any batch. Whatever `Backend` does not declare, vLLM refuses at start-up.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from _flashinfer_lite_vllm import NAME

from .. import batch_attention, rope_append, warm_up

# vLLM keeps these caches as bytes.
_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# A smaller batch has little to gain from a shared prefix, so no step of it searches for one.
_FEWEST_SHARING_REQUESTS = 8


class Backend(AttentionBackend):
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", *_FP8_TYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["Attention"]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type["MetadataBuilder"]:
        return MetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*range(8, 257, 8), 512]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in _FP8_TYPES and head_size % 16:
            return f"head_size is {head_size}; expected a multiple of 16 with an fp8 cache"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"kv_cache_dtype is {kv_cache_dtype}; expected fp8 or the model's {dtype}"
        return None


@dataclasses.dataclass
class Metadata:
    """One step's batch. The tensors are buffers, which are refilled before each replay."""

    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    block_table: Tensor
    shared_prefix_len: Tensor | None


class MetadataBuilder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A step without a shared prefix pays for the search, so only its users turn it on.
        settings = self.vllm_config.additional_config
        may_share = (
            isinstance(settings, dict)
            and settings.get("flashinfer_lite_shared_prefix")
            and self.vllm_config.cache_config.enable_prefix_caching
            and not envs.VLLM_BATCH_INVARIANT
            and not getattr(self.kv_cache_spec, "sliding_window", None)
        )
        self._prefix_len = None
        if may_share:
            self._prefix_len = torch.zeros((), dtype=torch.int64, device=self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError(f"the batch is not causal; expected one that is, for {NAME}")
        is_large = batch.seq_lens.shape[0] >= _FEWEST_SHARING_REQUESTS
        metadata = Metadata(
            batch.query_start_loc, batch.max_query_len, batch.seq_lens, batch.block_table_tensor,
            self._prefix_len if is_large else None,
        )  # fmt: skip
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Finds the shared prefix on the device, since vLLM's `common_prefix_len` is always 0."""
        if metadata.shared_prefix_len is not None:
            _find_shared_prefix(metadata, self.kv_cache_spec.block_size, metadata.shared_prefix_len)
        elif self._prefix_len is not None:  # A graph for more requests may serve this step.
            self._prefix_len.zero_()


def _find_shared_prefix(batch: Metadata, block_size: int, out: Tensor) -> None:
    """Writes how many cached keys all requests but padding have in the first one's blocks."""
    queries = batch.query_start_loc.diff()
    table = batch.block_table[: len(queries)]
    blocks = (table == table[:1]).cumprod(1).sum(1)
    keys = (blocks * block_size).minimum(batch.seq_lens - queries)
    is_request = (queries > 0) & (batch.seq_lens > 0)
    torch.amin(keys.where(is_request, keys[0]), 0, out=out)


class Attention(AttentionImpl[Metadata]):
    """One layer. Its cache is `[blocks, KV heads, block size, 2 * head size]`, K before V."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # vLLM skips its own checks where a model hands the back end to a layer.
        if attn_type != AttentionType.DECODER:
            raise ValueError(f"attn_type is {attn_type}; expected decoder, for {NAME}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self.fp8_type = kv_cache_dtype, _FP8_TYPES.get(kv_cache_dtype)
        self.window_left = -1 if sliding_window is None else sliding_window - 1
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        # vLLM makes its GPU the default device while it creates a model.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """vLLM's trial batches miss some kernels, and a request would wait while one is built."""
        modifiers = bool(self.logits_soft_cap) or self.alibi_slopes is not None
        _warm_up(act_dtype, self.fp8_type or "same", self.head_size, modifiers)

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring memory, and has made no cache yet.
            return
        if (tokens := slot_mapping.shape[0]) < key.shape[0]:  # Only the keys were padded.
            key, value = key[:tokens], value[:tokens]
        k_cache, v_cache, k_scale, v_scale = self._cache(layer, kv_cache)
        rope_append(
            None, key, value, k_cache, v_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale,
            kv_layout="HND",
        )  # fmt: skip

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError(f"the output is quantized; expected a 16-bit one, for {NAME}")
        if attn_metadata is None:  # vLLM is measuring memory.
            return output.zero_()
        k_cache, v_cache, k_scale, v_scale = self._cache(layer, kv_cache)
        # The rows that pad a graph belong to no request, so they get 0 and need no slicing.
        batch_attention(
            query, k_cache, v_cache, q_indptr=attn_metadata.query_start_loc,
            max_q_len=attn_metadata.max_query_len, block_tables=attn_metadata.block_table,
            kv_lens=attn_metadata.seq_lens, kv_layout="HND", causal=True,
            window_left=self.window_left, logits_soft_cap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes, sm_scale=self.scale, k_scale=k_scale, v_scale=v_scale,
            sinks=self.sinks, out=output, shared_prefix_len=attn_metadata.shared_prefix_len,
            batch_invariant=self.batch_invariant,
        )  # fmt: skip
        return output

    def _cache(
        self, layer: AttentionLayer, kv_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """K, V and their scales. A checkpoint's scales do not apply to a 16-bit cache."""
        if self.fp8_type is None:
            k_cache, v_cache = kv_cache.chunk(2, -1)
            return k_cache, v_cache, None, None
        k_cache, v_cache = kv_cache.view(self.fp8_type).chunk(2, -1)
        return k_cache, v_cache, layer._k_scale, layer._v_scale


@functools.cache
def _warm_up(
    dtype: torch.dtype, kv_dtype: torch.dtype | str, head_size: int, modifiers: bool
) -> None:
    warm_up(
        ["batch"], dtypes=[dtype], kv_dtypes=[kv_dtype], head_dims=[head_size], modifiers=modifiers
    )
