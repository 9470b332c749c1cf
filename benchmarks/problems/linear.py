"""A projection of few rows, and a whole decode layer of a Qwen3, in bf16."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from flashinfer_lite import reference

from ..harness.measure import relative_error
from ..harness.spec import Call
from .attention import Attention
from .batch import Batch, decoding
from .layer import BF16, PAGE_SIZE, rope_table, worst_error

HEAD_DIM = 128


@dataclass(frozen=True)
class Product:
    """`[rows, depth]` by a weight of `[width, depth]`."""

    rows: int
    width: int
    depth: int

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.width * self.depth

    @property
    def bytes(self) -> int:
        return 2 * (self.width * self.depth + self.rows * (self.width + self.depth))

    def inputs(self, pool) -> tuple:
        return tuple(pool.take((rows, self.depth), BF16) for rows in (self.rows, self.width))

    def error(self, inputs: tuple, call: Call) -> float:
        return relative_error(call(), reference.linear(*inputs))


@dataclass(frozen=True)
class DecodeLayer:
    """One new token for each request, which is the last of its `keys`.

    The hidden state arrives in two parts, `x` and `residual`, where a library leaves their sum to
    its next norm, and otherwise as `hidden`. A call returns the parts of the new one.
    """

    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    batch: int
    keys: int = 512

    @functools.cached_property
    def attention(self) -> Batch:
        requests = decoding(*[self.keys] * self.batch, page_size=PAGE_SIZE)
        return Batch(requests, Attention(0, heads=self.heads, kv_heads=self.kv_heads))

    @property
    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * HEAD_DIM, self.hidden_size),
            "output": (self.hidden_size, self.heads * HEAD_DIM),
            "gate_up": (2 * self.intermediate_size, self.hidden_size),
            "down": (self.hidden_size, self.intermediate_size),
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.weight_shapes.values()))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.parameters + self.attention.flops

    @property
    def bytes(self) -> int:
        return 2 * self.parameters + self.attention.bytes

    def inputs(self, pool) -> tuple:
        """Each set has weights and caches of its own, so that no layer finds them in L2."""
        t = SimpleNamespace(table=rope_table(HEAD_DIM, pool.device))
        for name, shape in self.weight_shapes.items():
            setattr(t, name, pool.take(shape, BF16))
        # The pool's weights have unit variance. Small gains keep attention and the gate in a
        # model's range, where each step shows in the result.
        t.attention_norm, t.mlp_norm = (
            pool.take((self.hidden_size,), BF16) / self.hidden_size**0.5 for _ in range(2)
        )
        t.q_norm, t.k_norm = (pool.take((HEAD_DIM,), BF16) for _ in range(2))
        t.x, t.residual = (pool.take((self.batch, self.hidden_size), BF16) * 8 for _ in range(2))
        t.hidden = t.x + t.residual
        _, *caches, t.metadata = self.attention.inputs(pool)
        t.caches = tuple(cache.clone() for cache in caches)
        t.positions = t.metadata["kv_lens"] - 1
        t.requests = torch.arange(self.batch, dtype=torch.int32, device=pool.device)
        page, offset = divmod(self.keys - 1, PAGE_SIZE)
        t.slots = t.metadata["block_tables"][:, page] * PAGE_SIZE + offset
        return (t,)

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = qkv.view(self.batch, -1, HEAD_DIM)
        return heads.split([self.heads, self.kv_heads, self.kv_heads], 1)

    def unfused(self, library: ModuleType, attend: Callable, t: SimpleNamespace) -> Call:
        """The layer as an engine writes it for FlashInfer, with cuBLAS for the products."""
        pages = [t.metadata[name] for name in ("page_indices", "kv_indptr", "last_page_len")]

        def layer() -> tuple[Tensor, Tensor]:
            library.fused_add_rmsnorm(t.x, t.residual, t.attention_norm)
            q, k, v = self.split(F.linear(t.x, t.qkv))
            library.rmsnorm(q, t.q_norm, out=q)
            library.rmsnorm(k, t.k_norm, out=k)
            library.apply_rope_with_cos_sin_cache_inplace(
                t.positions, q.flatten(1), k.flatten(1), HEAD_DIM, t.table
            )
            library.append_paged_kv_cache(k, v, t.requests, t.positions, t.caches, *pages)
            x = F.linear(attend(q, t.caches).flatten(1), t.output)
            library.fused_add_rmsnorm(x, t.residual, t.mlp_norm)
            return F.linear(library.silu_and_mul(F.linear(x, t.gate_up)), t.down), t.residual

        return layer

    def error(self, inputs: tuple, call: Call) -> float:
        """The largest of the new hidden state's, and of the keys and values that are stored."""
        (t,) = inputs
        t.x.normal_(0, 8), t.residual.normal_(0, 8)  # Earlier calls have left their results here.
        hidden = t.hidden.copy_(t.x + t.residual).float()
        q, k, v = self.split(reference.linear(hidden, t.qkv, norm_weight=t.attention_norm))
        angles = t.table[t.positions]
        q = reference.rope(reference.norm(q, t.q_norm), angles)
        k = reference.rope(reference.norm(k, t.k_norm), angles)
        keys, values = (cache.float() for cache in t.caches)
        keys.flatten(0, 1)[t.slots], values.flatten(0, 1)[t.slots] = k, v
        mixed = [
            reference.attention(*self.attention.request_inputs(i, q, keys, values, t.metadata)[:3])
            for i in range(self.batch)
        ]
        mixed = torch.cat([out for out, _ in mixed]).flatten(1)
        hidden = reference.linear(mixed, t.output, residual=hidden)
        inner = reference.linear(hidden, t.gate_up, norm_weight=t.mlp_norm, activation="silu")
        result = sum(call()), reference.linear(inner, t.down, residual=hidden)
        stored = [cache.flatten(0, 1)[t.slots] for cache in t.caches]
        return worst_error(result, *zip(stored, (k, v), strict=True))
