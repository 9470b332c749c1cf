"""The binding's functions as module attributes. The first use loads, or builds, the binding."""

from typing import Any

from . import jit

# Named here so that a tool that probes every module for an attribute does not start a build.
_FUNCTIONS = (
    "attention",
    "batch_attention",
    "mla_attention",
    "norm",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "override_plan",
    "attention_variants",
    "batch_variants",
    "mla_variants",
    "norm_variants",
    "merge_variants",
)


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = getattr(jit.binding(), name)
    return function
