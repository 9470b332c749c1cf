"""Random projections, their check, and their calls for the tests of every operator."""

import functools

import torch
import torch.nn.functional as F

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.support.checking import (
    BF16,
    F16,
    F64,
    assert_no_faults,
    changed_bits,
    describe,
    largest,
    mismatch,
    placed,
    poisoned,
    randn,
    roundoff,
    stray_writes,
)
from tests.support.running import Call

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
OPTIONAL_TENSORS = ("bias", "norm_weight", "residual", "out")
SUM_ERROR = 2**-16  # Of a float32 sum of thousands of terms, as a share of their norm.


def projection(device, rows, depth, width, dtype=F16, tensors=(), **options):
    """The arguments of a call, amid poison. `tensors` names the optional ones that it has."""
    rows, outputs = torch.empty(rows).shape, width * (2 if options.get("activation") else 1)
    shapes = {"input": (*rows, depth), "weight": (outputs, depth), "bias": (outputs,)}
    shapes |= {"norm_weight": (depth,), "residual": (*rows, width)}
    names = ["input", "weight", *(name for name in tensors if name != "out")]
    given = {name: placed(randn(shapes[name], dtype, device)) for name in names}
    given["weight"] *= depth**-0.5
    if "out" in tensors:
        given["out"] = poisoned((*rows, width), dtype, device)
    return given | options


def unfused(input, weight, bias=None, norm_weight=None, eps=1e-6, activation=None, residual=None):
    """A model's own steps in PyTorch, each of which rounds to the input's type."""
    x = input if norm_weight is None else F.rms_norm(input, input.shape[-1:], norm_weight, eps)
    x = F.linear(x, weight, bias)
    if activation is not None:
        gate, up = x.tensor_split(2, -1)
        x = ACTIVATIONS[activation](gate) * up
    return x if residual is None else x + residual


def least_error(truth, input, weight, bias=None, norm_weight=None, eps=1e-6, **later_steps):
    """What PyTorch's error counts as at least, since on a few elements it can be exact by luck.

    That is one rounding of the result, and the spread that rounding its terms gives to a sum.
    """
    x, weight64, share = input.double(), weight.double(), SUM_ERROR
    if norm_weight is not None:
        x, share = reference.norm(x, norm_weight, eps=eps, dtype=F64), roundoff(input.dtype)
    spread = share * F.linear(x.square(), weight64.square()).sqrt()
    if later_steps.get("activation"):
        gate, up = reference.linear(x, weight64, bias=bias, dtype=F64).abs().tensor_split(2, -1)
        gate_spread, up_spread = spread.tensor_split(2, -1)
        spread = torch.hypot(gate_spread * up, up_spread * gate)
    return largest(roundoff(input.dtype) * truth.abs() + spread)


def check(arguments):
    """The error against float64 is at most twice that of `unfused`, and only `out` is written."""
    __tracebackhide__ = True
    given = dict(arguments)
    out, hints = given.pop("out", None), {"enable_pdl", "constant_weight"}
    before = {n: x.clone() if torch.is_tensor(x) else x for n, x in given.items() if n not in hints}
    truth = reference.linear(**before, dtype=F64)
    error = max(largest(unfused(**before) - truth), least_error(truth, **before))
    result = fl.linear(**arguments)
    assert result.dtype == given["input"].dtype
    assert result.is_contiguous() if out is None else result is out
    kept = [name for name, x in given.items() if torch.is_tensor(x) and x is not out]
    assert_no_faults(
        describe(arguments),
        mismatch("out", result, truth, 2 * error),
        out is not None and stray_writes("out", out),
        *(changed_bits(name, given[name], before[name]) for name in kept),
    )
    return result


def call(*sizes, plan=None, **form):
    return lambda device: Call(fl.linear, projection(device, *sizes, **form), plan or {})


EVERY_STEP = {"tensors": OPTIONAL_TENSORS, "activation": "silu"}
# None has a constant weight, since the test of PDL writes each tensor late.
CALLS = {
    "linear": call(3, 1024, 300),
    "linear with every step": call(13, 576, 200, **EVERY_STEP),
}
# One block has all the outputs, so their number chooses among the kernels for a size of tile.
KERNEL_PATHS = {
    f"linear of {rows} rows to {width}": call(rows, 520, width, plan={"sm_count": 1})
    for rows in (1, 9, 17)
    for width in (7, 15, 31, 47, 63)
}
KERNEL_PATHS |= {
    f"linear of {rows}x{depth} {describe(dtype)} {name}": call(
        rows, depth, 150, dtype=dtype, plan={"sm_count": sm_count}, **options
    )
    for rows, depth in [(1, 1096), (9, 264), (32, 1096), (19, 577)]
    for dtype, name, sm_count, options in [
        (F16, "in tiles", 1, {"constant_weight": True}),
        (F16, "with every step", 40, EVERY_STEP),
        (BF16, "with every step in tiles", 2, EVERY_STEP | {"constant_weight": True}),
    ]
}
TRACED = ["linear with every step"]
