"""Benchmarks of flashinfer_lite against its peers. See docs/benchmarking.md."""

import importlib

from .harness.spec import Benchmark

MODULES = (
    *("decode", "batch", "serving", "cascade", "prefill", "masks", "mla", "norm", "layer"),
    *("linear", "sampling", "survey", "scaling", "build_time", "host", "engine", "interfaces"),
)


def load(modules: tuple[str, ...] = MODULES) -> list[Benchmark]:
    imported = (importlib.import_module(f"{__name__}.{module}") for module in modules)
    return [benchmark for module in imported for benchmark in module.BENCHMARKS]
