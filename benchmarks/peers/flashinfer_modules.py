"""Builds the JIT modules of FlashInfer that the cells need, side by side and ahead of any timing.

Finished libraries go to a folder that FlashInfer loads as ahead-of-time modules. That route
consults neither ninja nor modification times, so the folder can move between machines.
"""

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

CACHE = Path(os.environ.get("FLASHINFER_LITE_PEER_CACHE", Path(__file__).parents[1] / ".cache"))
NO_MASK, CAUSAL_MASK, CUSTOM_MASK = range(3)  # FlashInfer's MaskMode
WITHOUT_OPTIONS = ("norm", "rope", "page", "quantization", "sampling", "topk", "cascade")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Module:
    """One JIT module, and the part of it that a call needs."""

    # One of the two lists above, "xqa", "[batch_]decode", or "[batch_|mla_]" before "fa2" or "fa3".
    kind: str
    dtype: torch.dtype | None = None
    kv_dtype: torch.dtype | None = None
    head_dims: tuple[int, int] = (0, 0)
    rope: bool = False
    window: bool = False
    mask_mode: int = NO_MASK
    ragged: bool = False  # Batch prefill has one source for paged K and V, and one for ragged.
    page_size: int = 0  # XQA is compiled for one page size and one group size.
    group: int = 0

    def spec(self) -> Any:
        jit = load().jit
        family, _, backend = self.kind.rpartition("_")
        dtypes = (self.dtype, self.kv_dtype, self.dtype)
        if self.kind in WITHOUT_OPTIONS:
            return getattr(getattr(jit, self.kind), f"gen_{self.kind}_module")()
        if self.kind in ACTIVATIONS:
            return jit.activation.gen_act_and_mul_module(self.kind)
        if self.kind == "xqa":
            shape = (self.page_size, self.head_dims[0], self.group)
            return jit.xqa.gen_xqa_module(*dtypes[:2], *shape, self.window, self.dtype)
        if family == "mla":
            return jit.gen_batch_mla_module(backend, *dtypes, torch.int32, *self.head_dims, False)
        # The two flags that are off are the soft cap and, for prefill, fp16 reduction.
        index_type = [torch.int32] if family else []
        shared = (*dtypes, *index_type, *self.head_dims, int(self.rope), self.window, False)
        if backend == "decode":
            generate = jit.gen_batch_decode_module if family else jit.gen_single_decode_module
            return generate(*shared)
        if self.kind == "batch_fa2":  # Its wrappers load this one, and not the public module.
            return jit.attention.modules._gen_batch_prefill_primary_module("fa2", *shared, False)
        generate = jit.gen_batch_prefill_module if family else jit.gen_single_prefill_module
        return generate(backend, *shared, False)


@functools.cache
def load() -> ModuleType:
    """Imports FlashInfer so that it runs prebuilt modules, and raises where one is missing."""
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    os.environ["FLASHINFER_USE_CUDA_NORM"] = "1"
    if torch.cuda.is_available():  # XQA's fp8 kernel calls the driver, and is not linked to it.
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    import flashinfer

    jit_env = flashinfer.jit.env
    target = f"flashinfer-{flashinfer.__version__}-sm{jit_env.FLASHINFER_WORKSPACE_DIR.name}"
    jit_env.FLASHINFER_AOT_DIR = CACHE.resolve() / target
    # Our builds leave out unused mask modes, so they must stay out of the user's own JIT cache.
    jit_env.FLASHINFER_JIT_DIR = CACHE.resolve() / "objects" / target
    jit_env.FLASHINFER_GEN_SRC_DIR = jit_env.FLASHINFER_JIT_DIR / "generated"
    return flashinfer


def _folder(spec: Any) -> Path:
    return load().jit.env.FLASHINFER_AOT_DIR / spec.name


def _part(ragged: bool, mask_mode: int | str) -> str:
    """Also the name of the file that marks the part as built."""
    return f"{'ragged_' * ragged}mask_mode.{mask_mode}"


def _built_parts(spec: Any) -> set[str]:
    return {marker.name for marker in _folder(spec).glob("*mask_mode.*")}


def _keep_parts(spec: Any, parts: set[str]) -> None:
    """Compiles only these parts. Each is a source file, and most of a module's build time."""

    def is_used(name: str) -> bool:
        mode = re.search(r"_mask_(\d)\.cu$", name)
        return not mode or _part("_ragged_" in name, mode[1]) in parts

    spec.sources = [source for source in spec.sources if is_used(source.name)]
    spec.extra_ldflags = [*(spec.extra_ldflags or []), "-Wl,-z,lazy", "-s"]


def _missing(modules: Iterable[Module], capability: int) -> list[tuple[Any, set[str]]]:
    """Each library that lacks a part which these modules need, with all the parts to keep."""
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", f"{capability // 10}.{capability % 10}")
    if capability != 90:  # Off Hopper, its default prefill path is fa2.
        modules = [replace(m, kind=m.kind.replace("fa3", "fa2")) for m in modules]
    if capability < 90:
        modules = [module for module in modules if module.kind != "xqa"]
    specs, parts = {}, defaultdict(set)
    for module in sorted(set(modules), key=lambda module: module.kind, reverse=True):
        spec = module.spec()
        specs[spec.name] = spec
        parts[spec.name].add(_part(module.ragged, module.mask_mode))
    built = {name: _built_parts(spec) for name, spec in specs.items()}
    return [(specs[name], parts[name] | built[name]) for name in specs if parts[name] - built[name]]


def build(modules: Iterable[Module], capability: int) -> None:
    """Builds what is missing of these modules, in one ninja run over all cores."""
    if not (missing := _missing(modules, capability)):
        return
    print(f"Building {len(missing)} FlashInfer modules", file=sys.stderr)
    for spec, parts in missing:
        _keep_parts(spec, parts)
        spec.jit_library_path.unlink(missing_ok=True)
    try:
        load().jit.build_jit_specs([spec for spec, _ in missing], skip_prebuilt=False)
    finally:
        for spec, parts in missing:
            if spec.jit_library_path.exists():
                _folder(spec).mkdir(parents=True, exist_ok=True)
                shutil.move(spec.jit_library_path, _folder(spec) / spec.jit_library_path.name)
                for part in parts:
                    (_folder(spec) / part).touch()


@functools.cache
def lacks(module: Module, capability: int) -> bool:
    """False without FlashInfer, so that its contenders give that as their reason instead."""
    return bool(importlib.util.find_spec("flashinfer") and _missing([module], capability))
