"""The check of a gated activation, and its calls for the tests of every operator."""

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.support.checking import (
    F16,
    F64,
    assert_no_faults,
    changed_bits,
    describe,
    misrounded,
    placed,
    poisoned,
    randn,
    stray_writes,
)
from tests.support.running import Call

ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]


def errors(name, x, out):
    """The error is relative, also in the negative tail, until float32 underflows there.

    The tail is an exponential, so each rounding of its exponent counts as often as that is large.
    """
    truth = reference.activation_and_mul(x, name, F64)
    gate, up = x.double().tensor_split(2, -1)
    exponent = (truth / (gate * up)).log2().nan_to_num(0, 0, 0).abs()
    relative = 2**-22 * (8 + 2 * exponent)
    return misrounded(
        "out", out, truth, relative * truth.abs().nan_to_num(0, 0) + 2**-118 * up.abs()
    )


def check(name, x, out=None):
    __tracebackhide__ = True
    before = x.clone()
    result = getattr(fl, f"{name}_and_mul")(x, out)
    assert result.dtype == x.dtype and (result.is_contiguous() if out is None else result is out)
    assert_no_faults(
        f"{name} {describe({'input': x, 'out': out})}",
        errors(name, before, result),
        changed_bits("input", x, before),
        out is not None and stray_writes("out", out),
    )
    return result


def call(name, width=1024, has_out=False, **plan):
    def make(device):
        arguments = {"input": placed(randn((9, 2 * width), F16, device))}
        if has_out:
            arguments["out"] = poisoned((9, width), F16, device)
        return Call(getattr(fl, f"{name}_and_mul"), arguments, plan)

    return make


CALLS = {f"{name}_and_mul": call(name, has_out=name == "gelu") for name in ACTIVATIONS}
KERNEL_PATHS = {
    f"activation of width {width}": call("silu", width, sm_count=1)
    for width in (1024, 3420, 1710, 855)
}
TRACED = ["silu_and_mul", "gelu_and_mul"]
