"""An attention problem, and the contenders for it."""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashinfer_lite
from flashinfer_lite import _native, reference, testing

from . import flashinfer_peer, ours
from .harness.measure import relative_error
from .harness.spec import Call, Contender

_CHECKED_ROWS = 8  # At each end of the queries.


@dataclass(frozen=True)
class Attention:
    """Inputs are q, K, V and the tensor options. Without `queries` it is a decode call."""

    keys: int
    queries: int | None = None
    heads: int = 32
    kv_heads: int = 8
    head_dims: tuple[int, int] = (128, 128)
    dtype: str = "bf16"
    kv_dtype: str | None = None
    fp8: bool = False  # q, K and V are e4m3 with scales per head, and `dtype` is the output's.
    layout: str = "NHD"
    causal: bool = False
    rope: bool = False
    window: int = -1
    mask: bool = False  # A packed one, with random bits.
    capacity: int | None = None  # The cache holds this many keys, and a device kv_len says `keys`.

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        dtype = "e4m3" if self.fp8 else self.dtype
        return ours.DTYPES[dtype], ours.DTYPES[self.kv_dtype or dtype]

    @property
    def function(self) -> str:
        return f"single_{'prefill' if self.queries else 'decode'}_with_kv_cache"

    @property
    def options(self) -> dict:
        """Only those that differ from the defaults, as a caller would write them."""
        options = {
            "kv_layout": self.layout != "NHD" and self.layout,
            "pos_encoding_mode": self.rope and "ROPE_LLAMA",
            "causal": self.causal,
            "o_dtype": self.fp8 and ours.DTYPES[self.dtype],
        }
        window = {"window_left": self.window} if self.window >= 0 else {}
        return {name: value for name, value in options.items() if value} | window

    @property
    def flops(self) -> int:
        shape = (1, self.queries or 1, self.keys, *self.head_dims, self.heads)
        return testing.attention_flops(*shape, self.causal, window_left=self.window)

    @property
    def bytes(self) -> int:
        queries, (dtype, kv_dtype) = self.queries or 1, self.dtypes
        visible = self.keys if self.window < 0 else min(self.keys, self.window + queries)
        shape = (1, queries, visible, *self.head_dims, self.heads, self.kv_heads)
        return testing.attention_bytes(*shape, dtype, kv_dtype, kv_dtype, ours.DTYPES[self.dtype])

    def inputs(self, pool) -> tuple:
        dtype, kv_dtype = self.dtypes
        rows = (self.queries, self.heads) if self.queries else (self.heads,)
        cache = (self.capacity or self.keys, self.kv_heads)
        cache = cache if self.layout == "NHD" else cache[::-1]
        q = pool.take((*rows, self.head_dims[0]), dtype)
        k, v = (pool.take((*cache, dim), kv_dtype) for dim in self.head_dims)
        tensors = {}
        if self.mask:
            tensors["packed_custom_mask"] = pool.take(
                (-(-self.queries * self.keys // 8),), torch.uint8
            )
        if self.capacity:
            tensors["kv_len"] = torch.full((1,), self.keys, dtype=torch.int32, device=pool.device)
        if self.fp8:  # FlashAttention-3 takes one scale for each group of query heads.
            scale = torch.linspace(0.9, 1.1, self.kv_heads, device=pool.device)
            scale_q = scale.repeat_interleave(self.heads // self.kv_heads)
            tensors |= {"scale_q": scale_q, "scale_k": scale, "scale_v": scale}
        return q, k, v, tensors

    def error(self, inputs: tuple, call: Call) -> float:
        """Of the whole output for decode, else the larger of the first and the last few rows'."""
        q, k, v, tensors = inputs
        result = call()
        options = self.options | tensors
        options.pop("o_dtype", None)
        if not self.queries or self.queries <= _CHECKED_ROWS:
            return relative_error(result, reference.attention(q, k, v, **options)[0])
        options.pop("packed_custom_mask", None)
        errors = []
        for start in (0, self.queries - _CHECKED_ROWS):
            # The reference aligns bottom right, so only causal rows can be moved there.
            if start == 0 and not self.causal and (self.rope or self.window >= 0):
                continue
            rows = slice(start, start + _CHECKED_ROWS)
            keys = self.keys - (self.queries - rows.stop if self.causal else 0)
            cache = (x.narrow(self.layout.index("N"), 0, keys) for x in (k, v))
            if self.mask:
                bits = torch.arange(start * keys, rows.stop * keys, device=q.device)
                options["custom_mask"] = (
                    tensors["packed_custom_mask"][bits // 8] >> bits % 8
                ) % 2 == 1
            errors.append(
                relative_error(result[rows], reference.attention(q[rows], *cache, **options)[0])
            )
        return torch.tensor(errors).max().item()  # Unlike max(), it keeps a NaN.

    def head_major(self, q, k, v) -> tuple:
        """Views as `[1, heads, tokens, D]`."""
        k, v = (x[None].transpose(1, 2) if self.layout == "NHD" else x[None] for x in (k, v))
        return q.view(1, -1, *q.shape[-2:]).transpose(1, 2), k, v

    def from_head_major(self, out: torch.Tensor) -> torch.Tensor:
        return out[0].transpose(0, 1) if self.queries else out[0, :, 0]

    @property
    def beyond_plain_attention(self) -> str | None:
        """Why SDPA cannot take this problem as it is. FlashAttention-3 adds only fp8 queries."""
        features = {
            "RoPE in the kernel": self.rope,
            "fp8 KV under 16-bit queries": self.dtypes[0] != self.dtypes[1],
            "fp8 queries": self.fp8,
            "packed mask": self.mask,
            "window in this build": self.window >= 0,
            "device kv_len in this call": self.capacity,
        }
        return next((f"it has no {name}" for name, used in features.items() if used), None)


def our_call(problem: Attention, name: str = "ours", kernel: str | None = None) -> Contender:
    function = getattr(flashinfer_lite, problem.function)

    def forced(*arguments, **options):
        _native.override_plan(kernel=kernel)
        try:
            return function(*arguments, **options)
        finally:
            _native.override_plan()

    def bind(q, k, v, tensors) -> Call:
        return functools.partial(
            forced if kernel else function, q, k, v, **problem.options, **tensors
        )

    variant = (*problem.dtypes, *problem.head_dims, problem.rope, problem.mask)
    return Contender(name, problem, bind, needs=ours.needs("attention", *variant))


def flashinfer_paths(problem: Attention) -> list[Contender]:
    """Its default path, as "flashinfer", and its other one where it has two."""

    def path(name: str, kind: str, **choice: object) -> Contender:
        def bind(q, k, v, tensors) -> Call:
            function = getattr(flashinfer_peer.load(), problem.function)
            return functools.partial(function, q, k, v, **problem.options, **tensors, **choice)

        mode = flashinfer_peer.CUSTOM_MASK if problem.mask else int(problem.causal)
        module = flashinfer_peer.Module(
            kind, *problem.dtypes, problem.head_dims, problem.rope, mode
        )
        return Contender(name, problem, bind, needs=(flashinfer_peer.build, module))

    if not problem.queries:
        return [path("flashinfer", "decode"), path("flashinfer_tc", "fa2", use_tensor_cores=True)]
    if problem.beyond_plain_attention:
        return [path("flashinfer", "fa2")]
    return [path("flashinfer", "fa3"), path("flashinfer_fa2", "fa2", backend="fa2")]


def flash_attention_3(problem: Attention) -> Contender:
    """The packaged build has no fp16, so for an fp16 cell it runs the same shape in bf16."""
    name, skip_reason = "fa3", replace(problem, fp8=False).beyond_plain_attention
    if problem.dtype == "fp16":
        name, problem = "fa3_bf16", replace(problem, dtype="bf16", kv_dtype=None)

    def bind(q, k, v, tensors) -> Call:
        import fa3_fwd_interface  # noqa: F401 (registers the operator)

        qkv = (x.transpose(1, 2) for x in problem.head_major(q, k, v))
        descales = {  # Each is [batch, KV heads].
            f"{x}_descale": tensors[f"scale_{x}"].view(1, problem.kv_heads, -1)[..., 0].contiguous()
            for x in ("qkv" if problem.fp8 else "")
        }
        # No splits asked for means that it chooses.
        return functools.partial(
            torch.ops.fa3_fwd.fwd, *qkv, is_causal=problem.causal, num_splits=0, **descales
        )

    def as_ours(outputs: tuple) -> torch.Tensor:
        return problem.from_head_major(outputs[0].transpose(1, 2))

    return Contender(name, problem, bind, skip_reason, as_ours=as_ours)


def sdpa(problem: Attention, name: str = "torch", backend: SDPBackend | None = None) -> Contender:
    def with_backend(call: Call) -> torch.Tensor:
        with sdpa_kernel(backend):
            return call()

    def bind(q, k, v, _) -> Call:
        options = {"is_causal": problem.causal, "enable_gqa": problem.heads != problem.kv_heads}
        if problem.causal and problem.queries != problem.keys:
            # SDPA's is_causal aligns top left.
            options |= {"is_causal": False, "attn_mask": _bottom_right_mask(problem, q.device)}
        call = functools.partial(
            F.scaled_dot_product_attention, *problem.head_major(q, k, v), **options
        )
        return call if backend is None else functools.partial(with_backend, call)

    skip_reason = problem.beyond_plain_attention
    return Contender(name, problem, bind, skip_reason, as_ours=problem.from_head_major)


@functools.lru_cache(maxsize=1)
def _bottom_right_mask(problem: Attention, device: torch.device) -> torch.Tensor:
    shape, dtype = (problem.queries, problem.keys), problem.dtypes[0]
    hidden = torch.full(shape, -torch.inf, dtype=dtype, device=device)
    return hidden.triu(problem.keys - problem.queries + 1)[None, None]


def sdpa_flash(problem: Attention) -> Contender:
    """The operator behind SDPA's flash back end, whose own is_causal aligns bottom right."""

    def bind(q, k, v, _) -> Call:
        operator = torch.ops.aten._scaled_dot_product_flash_attention
        return functools.partial(operator, *problem.head_major(q, k, v), is_causal=problem.causal)

    def as_ours(outputs: tuple) -> torch.Tensor:
        return problem.from_head_major(outputs[0])

    unequal = "it needs equal head dims" if len(set(problem.head_dims)) > 1 else None
    skip_reason = problem.beyond_plain_attention or unequal
    return Contender("torch_flash", problem, bind, skip_reason, as_ours=as_ours)


def all_peers(problem: Attention) -> list[Contender]:
    cudnn = sdpa(problem, "torch_cudnn", SDPBackend.CUDNN_ATTENTION)
    return [*flashinfer_paths(problem), flash_attention_3(problem), cudnn, sdpa_flash(problem)]
