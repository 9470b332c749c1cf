"""FlashInfer as a peer: its modules are built side by side, ahead of any timing.

Finished libraries go to a folder that FlashInfer loads as ahead-of-time modules. That route
consults neither ninja nor modification times, so the folder can move between machines.
"""

import functools
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

PEER_CACHE = Path(os.environ.get("FLASHINFER_LITE_PEER_CACHE", Path(__file__).parent / ".cache"))
NO_MASK, CAUSAL_MASK, CUSTOM_MASK = range(3)  # FlashInfer's MaskMode


@dataclass(frozen=True)
class Module:
    """One JIT module, and the mask mode that a call needs from it."""

    kind: str  # "norm", "decode", "fa2" or "fa3"
    dtype: torch.dtype | None = None
    kv_dtype: torch.dtype | None = None
    head_dims: tuple[int, int] = (0, 0)
    rope: bool = False
    mask_mode: int = NO_MASK

    def spec(self) -> Any:
        jit = load().jit
        if self.kind == "norm":
            return jit.norm.gen_norm_module()
        # The flags are sliding window, soft cap and, for prefill, fp16 reduction.
        shared = (self.dtype, self.kv_dtype, self.dtype, *self.head_dims, int(self.rope))
        if self.kind == "decode":
            return jit.gen_single_decode_module(*shared, False, False)
        return jit.gen_single_prefill_module(self.kind, *shared, False, False, False)


@functools.cache
def load() -> ModuleType:
    """Import FlashInfer so that it runs prebuilt modules, and raises where one is missing."""
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    os.environ["FLASHINFER_USE_CUDA_NORM"] = "1"
    import flashinfer

    jit_env = flashinfer.jit.env
    target = f"flashinfer-{flashinfer.__version__}-sm{jit_env.FLASHINFER_WORKSPACE_DIR.name}"
    jit_env.FLASHINFER_AOT_DIR = PEER_CACHE.resolve() / target
    # Our builds leave out unused mask modes, so they must stay out of the user's own JIT cache.
    jit_env.FLASHINFER_JIT_DIR = PEER_CACHE.resolve() / "objects" / target
    jit_env.FLASHINFER_GEN_SRC_DIR = jit_env.FLASHINFER_JIT_DIR / "generated"
    return flashinfer


def _folder(spec: Any) -> Path:
    return load().jit.env.FLASHINFER_AOT_DIR / spec.name


def _built_modes(spec: Any) -> set[int]:
    return {int(marker.suffix[1:]) for marker in _folder(spec).glob("mask_mode.*")}


def _keep_modes(spec: Any, modes: set[int]) -> None:
    """Compile only these mask modes. Each is a source file, and most of a module's build time."""
    unused = tuple(f"_mask_{mode}.cu" for mode in range(4) if mode not in modes)
    spec.sources = [source for source in spec.sources if not source.name.endswith(unused)]
    spec.extra_ldflags = [*(spec.extra_ldflags or []), "-Wl,-z,lazy"]


def build(modules: Iterable[Module], capability: int) -> None:
    """Build what is missing of these modules, in one ninja run over all cores."""
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", f"{capability // 10}.{capability % 10}")
    if capability != 90:  # Off Hopper, its default prefill path is fa2.
        modules = [replace(m, kind="fa2") if m.kind == "fa3" else m for m in modules]
    specs, modes = {}, defaultdict(set)
    for module in sorted(set(modules), key=lambda module: module.kind, reverse=True):
        spec = module.spec()
        specs[spec.name] = spec
        modes[spec.name].add(module.mask_mode)
    missing = [spec for name, spec in specs.items() if not modes[name] <= _built_modes(spec)]
    if not missing:
        return
    print(f"Building {len(missing)} FlashInfer modules", flush=True)
    for spec in missing:
        modes[spec.name] |= _built_modes(spec)
        _keep_modes(spec, modes[spec.name])
        spec.jit_library_path.unlink(missing_ok=True)
    try:
        load().jit.build_jit_specs(missing, skip_prebuilt=False)
    finally:
        for spec in missing:
            if spec.jit_library_path.exists():
                _folder(spec).mkdir(parents=True, exist_ok=True)
                shutil.move(spec.jit_library_path, _folder(spec) / spec.jit_library_path.name)
                for mode in modes[spec.name]:
                    (_folder(spec) / f"mask_mode.{mode}").touch()
