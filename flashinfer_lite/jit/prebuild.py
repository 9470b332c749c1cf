"""Builds a selection of kernel libraries ahead of use, in parallel and without a GPU."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import binding, kernel_library

# The arguments of kernel_library: name, source, key, arch.
Variant = tuple[str, str, int, str]

OPERATORS = ("attention", "batch", "mla", "norm", "merge")
SAME = "same"  # In place of a type's name: the type of the queries or of the norm's input.


@dataclass(frozen=True)
class Selection:
    """Stands for every combination of its fields. Types have torch's names."""

    capabilities: Sequence[int]
    operators: Sequence[str] = OPERATORS
    dtypes: Sequence[str] = ("float16", "bfloat16")
    head_dims: Sequence[tuple[int, int]] = ((128, 128),)  # For QK, and for V.
    kv_dtypes: Sequence[str] = (SAME,)
    weight_dtypes: Sequence[str] = (SAME,)
    norm_out_dtypes: Sequence[str] = (SAME,)
    rope: bool = False  # These two add variants to the plain ones.
    modifiers: bool = False

    def variants(self) -> list[Variant]:
        """Every library that the planner may ask for. A bad combination raises ValueError."""
        targets = itertools.product(self.capabilities, self.dtypes)
        return sorted({variant for target in targets for variant in self._variants(*target)})

    def _variants(self, capability: int, dtype: str) -> Iterator[Variant]:
        def resolve(names: Sequence[str]) -> list[str]:
            return [dtype if name == SAME else name for name in names]

        native = binding()
        is_fp8 = dtype.startswith("float8")  # Then K and V are too, and only attention takes it.
        attentions = {"attention", "batch"}.intersection(self.operators)
        for operator, kv_dtype, dims, rope, modifiers in itertools.product(
            attentions,
            [dtype] if is_fp8 else resolve(self.kv_dtypes),
            self.head_dims,
            {False, self.rope},
            {False, self.modifiers},
        ):
            variants = getattr(native, f"{operator}_variants")
            yield from variants(capability, dtype, kv_dtype, *dims, rope, modifiers)
        if is_fp8 and attentions:
            return
        if "mla" in self.operators:
            yield from native.mla_variants(capability, dtype)
        if "norm" in self.operators:
            for weight_dtype, out_dtype in itertools.product(
                resolve(self.weight_dtypes), resolve(self.norm_out_dtypes)
            ):
                yield from native.norm_variants(capability, dtype, weight_dtype, out_dtype)
        if "merge" in self.operators:
            yield from native.merge_variants(capability, dtype)


def build(variants: Iterable[Variant], jobs: int | None = None) -> list[Path]:
    """Return each variant's library. The first failure cancels the builds not yet started."""
    with ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda variant: Path(kernel_library(*variant)), variants))
