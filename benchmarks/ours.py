"""What the benchmarks need of flashinfer_lite beyond its public functions."""

import torch

from flashinfer_lite import _native
from flashinfer_lite.jit import prebuild

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def needs(operator: str, *arguments: object) -> tuple:
    """A contender's `needs`: the libraries of `_native.<operator>_variants(_, *arguments)`."""
    names = (str(a).removeprefix("torch.") if isinstance(a, torch.dtype) else a for a in arguments)
    return _build, (f"{operator}_variants", *names)


def _build(requests: set[tuple], capability: int) -> None:
    lists = (getattr(_native, name)(capability, *arguments) for name, *arguments in requests)
    prebuild.build(sorted({variant for variants in lists for variant in variants}))
