"""Collects the cases of every operator from `tests/<operator>/cases.py`.

A case takes a device and gives a `Call`. Those in a module's `CALLS` go through the tests of what
every call promises, and through the sanitizers. Those in its optional `KERNEL_PATHS` reach further
code in the kernels, and go through the sanitizers only. The tests of tracers take all of
`CALLS`, unless the module names a few in `TRACED`.
"""

import importlib
import inspect

import pytest
import torch

from tests.support.checking import poisoned
from tests.support.running import ROOT

MODULES = [
    importlib.import_module(f"tests.{file.parent.name}.cases")
    for file in sorted(ROOT.glob("tests/*/cases.py"))
]


def collect(*tables):
    cases = {}
    for module in MODULES:
        for table in tables:
            found = getattr(module, table, {})
            assert not cases.keys() & found, f"{module.__name__} repeats {cases.keys() & found}"
            cases |= found
    return cases


CALLS = collect("CALLS")
SANITIZER_CALLS = collect("CALLS", "KERNEL_PATHS")
NAMES = [name for module in MODULES for name in getattr(module, "TRACED", module.CALLS)]


# Accepted for compatibility, and never read.
WITHOUT_EFFECT = {
    *("backend", "fp8q_backend", "use_tensor_cores", "use_fp16_qk_reduction", "use_fp16_softmax"),
    *("workspace_buffer", "multi_ctas_kv_counter_buffer", "max_total_num_rows"),
    *("max_seq_len", "max_kv_len", "max_sequence_kv", "cum_seq_lens_kv", "kv_indptr_cpu"),
    *("bf16q_fp8kv_transform_mode", "request_order", "request_order_plan", "length_aware_schedule"),
    *("q_seq_lens_cpu", "kv_seq_lens_cpu", "skip_all_rows_active_check"),
    "num_elts_per_sage_attn_blk",
    *("query_layout", "kv_cache_layout", "scale_mode", "use_sinks"),
    *("deterministic", "is_deterministic", "batch_invariant", "top_k_max"),
}


class Wrong:
    """A value that no argument takes."""


def with_outputs(call):
    """`call` with poisoned `out` and `lse`, if it is attention."""
    if "lse" in inspect.signature(call.function).parameters:
        results = call.copy()()
        for name, x in zip(("out", "lse"), results, strict=False):
            call.arguments[name] = poisoned(x.shape, x.dtype, x.device)
    return call


def adding(name, **tensors):
    def make(device):
        call = CALLS[name](device)
        call.arguments |= {argument: x.to(device) for argument, x in tensors.items()}
        return call

    return make


FLAT_MASK = {"custom_mask": torch.ones(2500, dtype=bool), "mask_indptr": torch.zeros(6, dtype=int)}
ALL_CALLS = CALLS | {
    "decode q_scale": adding("decode", q_scale=torch.tensor(2.0)),
    "prefill scale_k": adding("prefill", scale_k=torch.tensor([2.0, 3.0])),
    "batch mask": adding("batch decode", **FLAT_MASK),
}


each_operator = pytest.mark.parametrize("name", NAMES)
