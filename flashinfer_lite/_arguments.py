"""FlashInfer's ways to spell an argument, and the refusal of options that this library lacks."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Scale = float | Tensor
DataType = str | torch.dtype
PagedCache = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, Tensor]

LN2 = math.log(2)
_INT32 = torch.int32

# The unsupported options that are not annotated as None, with the value that leaves each off.
_OFF = {
    **dict.fromkeys(["enable_block_sparse_attention", "uses_spcompress", "skip_softmax"], False),
    **dict.fromkeys(["use_token_head_sf", "v_sf_swizzled"], False),
    **dict.fromkeys(["cp_rank", "sparse_top_k", "token_pos_in_items_len"], 0),
    "use_profiler": False,
    "uses_shared_paged_kv_idx": True,
    "cp_world": 1,
    "output_scale": "none",
}


def refuse(**options: Any) -> None:
    """Raises if any of these unsupported options is on. None, and by default 0, is off."""
    for name, value in options.items():
        if value is not None and (isinstance(value, Tensor) or value != _OFF.get(name, 0)):
            raise ValueError(
                f"{name} is {shown(value)}; expected its default, as this is not supported"
            )


def refuse_among(function: Callable, arguments: dict[str, Any]) -> None:
    """`refuse` for the parameters of `function` that are annotated as None or are in `_OFF`.

    It is slow, so a function that runs in each step calls it only if one of them is given.
    """
    types = function.__annotations__
    refuse(**{n: x for n, x in arguments.items() if n in _OFF or types.get(n, Any) is None})


def shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    is_plain = isinstance(value, str | int | float | torch.dtype | None)
    return repr(value) if is_plain else type(value).__name__


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {shown(value)}; expected a torch.Tensor")


def check_flag(name: str, value: Any) -> None:
    if type(value) is not bool and (isinstance(value, Tensor) or value not in (0, 1, None)):
        raise TypeError(f"{name} is {shown(value)}; expected a bool")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} is {shown(value)}; expected an int")


def check_planned(name: str, x: Any, shape: tuple[int | None, ...], dtype: torch.dtype) -> None:
    """Raises unless `x` has the `dtype` and `shape` of a plan, in which None is any size."""
    check_tensor(name, x)
    fits = all(want is None or size == want for size, want in zip(x.shape, shape, strict=False))
    if x.dtype != dtype or x.dim() != len(shape) or not fits:
        sizes = ", ".join("*" if size is None else f"{size}" for size in shape)
        raise ValueError(f"{name} is {shown(x)}; expected {dtype} [{sizes}], as planned")


def check_lse(lse: Any, shape: tuple[int, ...], device: torch.device) -> None:
    """For a log-sum-exp in a form that the binding does not write, and so does not check."""
    check_tensor("lse", lse)
    if lse.dtype != torch.float32 or lse.shape != shape or lse.device != device:
        raise ValueError(f"lse is {shown(lse)}; expected torch.float32 {list(shape)} on {device}")


def as_dtype(name: str, value: DataType | None) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} is {shown(value)}; expected a torch.dtype or the name of one")
    return dtype


def as_indices(name: str, x: Any) -> Tensor:
    """FlashInfer documents some lengths and tables as uint32, which PyTorch can barely use."""
    dtype = x.dtype if isinstance(x, Tensor) else None
    if dtype is torch.int32 or dtype is torch.int64:
        return x
    if dtype is not torch.uint32:
        raise TypeError(f"{name} is {shown(x)}; expected a tensor of int32, int64 or uint32")
    return x.view(torch.int32)


def first_requests(name: str, x: Any, batch: int) -> Tensor:
    """`as_indices` of lengths or a table, which FlashInfer lets go on past the `batch` requests."""
    x = as_indices(name, x)
    return x[:batch] if x.ndim and x.shape[0] > batch else x


def as_metadata(**tensors: Any) -> dict[str, Tensor]:
    """`as_indices` of each, in less time where they need no change, as in most plans."""
    for name, x in tensors.items():
        if type(x) is not Tensor or x.dtype is not _INT32:
            tensors[name] = as_indices(name, x)
    return tensors


def table_and_lengths(block_tables: Any, seq_lens: Any, batch: int) -> tuple[Tensor, Tensor]:
    """`first_requests` of both, in less time where they need no change, as in most calls."""
    if (
        type(block_tables) is type(seq_lens) is Tensor
        and block_tables.dtype is seq_lens.dtype is _INT32
        and seq_lens.numel() == batch
        and (shape := block_tables.shape)
        and shape[0] == batch
    ):
        return block_tables, seq_lens
    seq_lens = first_requests("seq_lens", seq_lens, batch)
    if seq_lens.numel() < batch:
        raise ValueError(
            f"seq_lens is {shown(seq_lens)}; expected a length for each of the {batch} requests "
            "that batch_size, q_len_per_req or cum_seq_lens_q gives"
        )
    return first_requests("block_tables", block_tables, batch), seq_lens


def products(per_head: tuple, scalars: tuple) -> list[Scale | None]:
    """`scale_q * q_scale`, and so for k and v. The binding checks a scale that comes alone."""
    results = []
    for of, scale, other in zip("qkv", per_head, scalars, strict=True):
        if scale is None or other is None:
            results.append(other if scale is None else scale)
            continue
        for name, factor in (f"scale_{of}", scale), (f"{of}_scale", other):
            if not hasattr(factor, "__float__"):
                raise TypeError(f"{name} is {shown(factor)}; expected a float or a float32 tensor")
        results.append(scale * other)
    return results


def pair(name: str, value: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {shown(value)}; expected a tensor or a pair of tensors")
    return value[0], value[1]


def paged_k_and_v(cache: PagedCache) -> tuple[Tensor, Tensor | None]:
    """The operator's k and v for a wrapper's cache, which is a pair or one stacked tensor."""
    return (cache, None) if isinstance(cache, Tensor) else pair("paged_kv_cache", cache)


def split_cache(cache: PagedCache) -> tuple[Tensor, Tensor | None]:
    """The binding's k and v, for a pair or `[pages, 1 or 2, ...]`, where 1 means that K is V."""
    if type(cache) is tuple and len(cache) == 2:
        return cache
    if not isinstance(cache, Tensor):
        return pair("kv_cache", cache)
    return (cache[:, 0], cache[:, 0]) if cache.shape[1:-3] == (1,) else (cache, None)
