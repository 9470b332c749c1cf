"""FlashInfer's ways to spell an argument, and the options of its that this library lacks."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

Scale = float | Tensor
DataType = str | torch.dtype
PagedCache = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, Tensor]

LN2 = math.log(2)

# Any other option is off when it is None, False or 0.
_OFF = {
    "uses_shared_paged_kv_idx": True,
    "cp_world": 1,
    "fixed_split_size": -1,
    "output_scale": "none",
}


def refuse(**options: Any) -> None:
    """Raises if any of these unsupported options is on."""
    for name, value in options.items():
        if value is not None and (isinstance(value, Tensor) or value != _OFF.get(name, 0)):
            raise ValueError(
                f"{name} is {shown(value)}; expected its default, as this is not supported"
            )


def shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {shown(value)}; expected a torch.Tensor")


def check_flag(name: str, value: Any) -> None:
    if isinstance(value, Tensor) or value not in (False, True, None):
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


def pair(name: str, value: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {shown(value)}; expected a tensor or a pair of tensors")
    return value[0], value[1]


def split_cache(cache: PagedCache) -> tuple[Tensor, Tensor | None]:
    """The binding's k and v, for a pair or `[pages, 1 or 2, ...]`, where 1 means that K is V."""
    if type(cache) is tuple and len(cache) == 2:
        return cache
    if not isinstance(cache, Tensor):
        return pair("kv_cache", cache)
    return (cache[:, 0], cache[:, 0]) if cache.shape[1:-3] == (1,) else (cache, None)
