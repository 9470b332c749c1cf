"""The calls between a layer's matrix products, in bf16.

Each problem's `bind` takes our package or FlashInfer, and makes the call that both have.
"""

import functools
import math
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from flashinfer_lite import reference

from ..harness.measure import relative_error
from ..harness.spec import Call

BF16 = torch.bfloat16
PAGE_SIZE, TABLE_ROWS = 16, 16384
MLA_WIDTHS = (512, 64)
LLAMA31 = {"rope_scale": 8, "rope_theta": 5e5, "is_llama31": True}


def worst_error(*pairs: tuple[Tensor, Tensor]) -> float:
    """Unlike Python's `max`, torch's keeps a NaN."""
    return torch.tensor([relative_error(*pair) for pair in pairs]).max().item()


@functools.cache
def rope_table(rotary_dim: int, device: torch.device) -> Tensor:
    """All layers of a model share one."""
    return reference.cos_sin_table(torch.arange(TABLE_ROWS, device=device), rotary_dim).float()


@functools.cache
def _batch(tokens: int) -> tuple[dict[str, Tensor], int]:
    """A step's indices, and the pages of its cache, which holds only those that it writes.

    Up to 64 tokens are a decode step. More are the next chunks of four prompts.
    """
    requests, random = tokens if tokens <= 64 else 4, torch.Generator().manual_seed(0)
    indptr = torch.arange(requests + 1) * tokens // requests
    offsets = torch.randint(4096, [requests], generator=random)
    lengths = offsets + indptr.diff()
    kv_indptr = torch.cat([indptr[:1], (-(-lengths // PAGE_SIZE)).cumsum(0)])
    batch_indices, positions = reference.batch_indices_positions(indptr, offsets, tokens)
    entries = kv_indptr[batch_indices] + positions // PAGE_SIZE
    written, kv_indices = entries.unique(), torch.zeros(int(kv_indptr[-1]), dtype=torch.int64)
    kv_indices[written] = torch.randperm(len(written), generator=random)
    indices = {
        **{"indptr": indptr, "offsets": offsets, "lengths": lengths, "positions": positions},
        **{"batch_indices": batch_indices, "kv_indices": kv_indices, "kv_indptr": kv_indptr},
        "last_page_len": (lengths - 1) % PAGE_SIZE + 1,
        "slots": kv_indices[entries] * PAGE_SIZE + positions % PAGE_SIZE,
    }
    return {name: x.int() for name, x in indices.items()}, len(written)


def _indices(tokens: int, device: torch.device) -> dict[str, Tensor]:
    return {name: x.to(device, copy=True) for name, x in _batch(tokens)[0].items()}


@dataclass(frozen=True)
class Projected:
    """What follows a QKV projection, by default in Qwen3-8B. q, k and v are slices of its result.

    The forms "table", "pos_ids" and "llama31" rotate in place. "paged" and "mla" store. "fused"
    normalises, rotates by the table and stores.
    """

    form: str
    tokens: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    rotated_share: float = 1
    cache_dtype: torch.dtype = BF16
    flops: int = 0

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotated_share)

    @property
    def rotates(self) -> bool:
        return self.form not in ("paged", "mla")

    @property
    def stores(self) -> bool:
        return self.form in ("paged", "mla", "fused")

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of one token's q, k and v."""
        if self.form == "mla":
            return [(0, 0), *((1, width) for width in MLA_WIDTHS)]
        return [(heads, self.head_dim) for heads in (self.heads, self.kv_heads, self.kv_heads)]

    @property
    def bytes(self) -> int:
        q, k, v = map(math.prod, self.shapes)
        changed = (q + k) * (1 if self.form == "fused" else self.rotated_share * self.rotates)
        read = changed + (v if self.form == "fused" else (k + v) * self.stores)
        stored = (k + v) * self.stores * self.cache_dtype.itemsize
        table = 4 * self.rotary_dim * (self.form in ("table", "fused"))
        return int(self.tokens * (2 * (read + changed) + stored + table))

    def split(self, qkv: Tensor) -> list[Tensor]:
        parts = qkv.split([heads * width for heads, width in self.shapes], 1)
        return [x.unflatten(1, shape) for x, shape in zip(parts, self.shapes, strict=True)]

    def inputs(self, pool) -> tuple:
        """What is written has storage of its own, since torch.compile is slower on views."""
        t = SimpleNamespace(**_indices(self.tokens, pool.device))
        t.qkv = pool.take((self.tokens, sum(map(math.prod, self.shapes))), BF16).clone()
        t.q, t.k, t.v = self.split(t.qkv)
        t.table = rope_table(self.rotary_dim, pool.device)
        t.q_weight, t.k_weight = (pool.take((self.head_dim,), BF16) for _ in range(2))
        pages = _batch(self.tokens)[1] * self.stores
        t.k_cache, t.v_cache = (
            pool.take((pages, PAGE_SIZE, *shape), BF16).to(self.cache_dtype, copy=True)
            for shape in self.shapes[1:]
        )
        return (t,)

    def bind(self, library: ModuleType, t: SimpleNamespace) -> Call:
        """The fused form is four calls here."""
        places, pages = (t.batch_indices, t.positions), (t.kv_indices, t.kv_indptr, t.last_page_len)
        if self.form == "mla":
            k, v, *caches = (x.squeeze(-2) for x in (t.k, t.v, t.k_cache, t.v_cache))
            return functools.partial(
                library.append_paged_mla_kv_cache, k, v, *places, *caches, *pages
            )
        steps = {
            "q_norm": (library.rmsnorm, t.q, t.q_weight, 1e-6, t.q),
            "k_norm": (library.rmsnorm, t.k, t.k_weight, 1e-6, t.k),
            "table": (
                library.apply_rope_with_cos_sin_cache_inplace,
                *(t.positions, t.q.flatten(1), t.k.flatten(1), self.head_dim, t.table),
            ),
            "pos_ids": (library.apply_rope_pos_ids_inplace, t.q, t.k, t.positions, self.rotary_dim),
            "llama31": (
                library.apply_llama31_rope_inplace,
                *(t.q, t.k, t.indptr, t.offsets, self.rotary_dim),
            ),
            "paged": (
                library.append_paged_kv_cache,
                t.k,
                t.v,
                *places,
                (t.k_cache, t.v_cache),
                *pages,
            ),
        }
        if self.form != "fused":
            return functools.partial(*steps[self.form])
        calls = [functools.partial(*steps[n]) for n in ("q_norm", "k_norm", "table", "paged")]

        def all_four() -> None:
            for call in calls:
                call()

        return all_four

    def error(self, inputs: tuple, call: Call) -> float:
        """A call may return q and k in place of overwriting them."""
        (t,) = inputs
        t.qkv.normal_()  # Earlier calls have left their results here.
        q, k, v = (x.float() for x in (t.q, t.k, t.v))
        if self.form == "fused":
            q, k = reference.norm(q, t.q_weight), reference.norm(k, t.k_weight)
        if self.rotates:
            options = LLAMA31 if self.form == "llama31" else {}
            angles = reference.cos_sin_table(t.positions, self.rotary_dim, **options)
            q, k = reference.rope(q, angles), reference.rope(k, angles)
        results = call() or (t.q, t.k)
        pairs = [*zip(results, (q, k), strict=True)] if self.rotates else []
        for cache, x in [(t.k_cache, k), (t.v_cache, v)] if self.stores else []:
            pairs.append((cache.flatten(0, 1).float()[t.slots], x))
        return worst_error(*pairs)


@dataclass(frozen=True)
class Gated:
    """A gated activation, by default of Qwen3-8B's width."""

    form: str
    tokens: int
    width: int = 12288
    flops: int = 0

    @property
    def bytes(self) -> int:
        return 6 * self.tokens * self.width

    def inputs(self, pool) -> tuple:
        return (pool.take((self.tokens, 2 * self.width), BF16),)

    def bind(self, library: ModuleType, x: Tensor) -> Call:
        return functools.partial(getattr(library, f"{self.form}_and_mul"), x)

    def error(self, inputs: tuple, call: Call) -> float:
        return relative_error(call(), reference.activation_and_mul(*inputs, self.form))


@dataclass(frozen=True)
class Mask:
    """`packbits`, or `segment_packbits` of equal segments."""

    elements: int
    segments: int = 0
    flops: int = 0

    @property
    def bytes(self) -> int:
        return self.elements * 9 // 8

    def inputs(self, pool) -> tuple:
        return (pool.take((self.elements,), torch.uint8) < 128,)

    def bind(self, library: ModuleType, x: Tensor) -> Call:
        if not self.segments:
            return functools.partial(library.packbits, x, "little")
        indptr = torch.arange(self.segments + 1, device=x.device) * (len(x) // self.segments)
        return functools.partial(library.segment_packbits, x, indptr.int(), "little")

    def error(self, inputs: tuple, call: Call) -> float:
        parts = inputs[0].chunk(self.segments or 1)
        expected = torch.cat([reference.packbits(part, "little") for part in parts])
        packed = call()[0][: len(expected)] if self.segments else call()
        return float(not torch.equal(packed, expected))


@dataclass(frozen=True)
class Indexing:
    """A call of "get_batch_indices_positions" or "get_seq_lens"."""

    form: str
    tokens: int
    flops: int = 0

    @property
    def bytes(self) -> int:
        return 12 * len(_batch(self.tokens)[0]["lengths" if "lens" in self.form else "positions"])

    def inputs(self, pool) -> tuple:
        return (SimpleNamespace(**_indices(self.tokens, pool.device)),)

    def bind(self, library: ModuleType, t: SimpleNamespace) -> Call:
        if self.form == "get_seq_lens":
            return functools.partial(library.get_seq_lens, t.kv_indptr, t.last_page_len, PAGE_SIZE)
        return functools.partial(
            library.get_batch_indices_positions, t.indptr, t.lengths, self.tokens
        )

    def error(self, inputs: tuple, call: Call) -> float:
        (t,) = inputs
        if self.form == "get_seq_lens":
            return float(not torch.equal(call(), t.lengths))
        return float(not all(map(torch.equal, call(), (t.batch_indices, t.positions))))


LayerProblem = Projected | Gated | Mask | Indexing
