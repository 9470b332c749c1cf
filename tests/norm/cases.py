"""Random problems for the norms, and their calls for the tests of every operator."""

import torch

import flashinfer_lite
from flashinfer_lite import reference
from tests.support.checking import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    assert_no_faults,
    describe,
    largest,
    mismatch,
    one_rounding_bound,
    placed,
    poisoned,
    randn,
    stray_writes,
)
from tests.support.running import Call

NORMS = [name for name in flashinfer_lite.__all__ if "norm" in name and "renorm" not in name]
NORM_TYPES = [(F16, F16, E4M3), (BF16, BF16, E5M2), (BF16, F32, E4M3), (F32, F32, E5M2)]


class Norm:
    """A call of one of `NORMS`. Tests may change `arguments` before a check.

    `types` are those of the input, the weights and a quantised output.
    """

    def __init__(self, name, device, shape, types=NORM_TYPES[0], **options):
        dtype, weight_dtype, quant_dtype = types
        self.name, self.function = name, getattr(flashinfer_lite, name)
        self.arguments = {"input": placed(randn(shape, dtype, device, mean=0.25))}
        if "fused_add" in name:
            self.arguments["residual"] = placed(randn(shape, dtype, device))
        for weight in ("gemma", "beta") if "layernorm" in name else ("weight",):
            self.arguments[weight] = placed(randn(shape[-1:], weight_dtype, device))
        if "quant" in name:
            self.arguments |= {"out": poisoned(shape, quant_dtype, device), "scale": 0.03}
        elif name in ("rmsnorm", "gemma_rmsnorm"):
            self.arguments["out"] = poisoned(shape, dtype, device)
        self.arguments |= options

    def lay_out(self, strides=None, offset=0, names=("input", "residual", "out")):
        for name in self.arguments.keys() & names:
            self.arguments[name] = placed(self.arguments[name], strides, offset)
        return self

    def reference(self, dtype):
        given = self.arguments
        options = {name: given[name] for name in given.keys() & {"residual", "scale", "eps"}}
        weight, gemma = given.get("weight", given.get("gemma")), self.name.startswith("gemma")
        return reference.norm(
            given["input"], weight, bias=given.get("beta"), gemma=gemma, dtype=dtype, **options
        )

    def check(self):
        __tracebackhide__ = True
        given, case = self.arguments, f"{self.name} {describe(self.arguments)}"
        x, truth, pytorch = given["input"], self.reference(F64), self.reference(F32)
        magnitude = largest(truth)
        if "beta" in given:  # Terms cancel, and an error in the mean grows by mean / deviation.
            mean = x.double().mean(-1, keepdim=True)
            variance = (x - mean).square().mean(-1, keepdim=True) + given.get("eps", 1e-6)
            gain = largest(given["gemma"]) / abs(float(given.get("scale", 1)))
            magnitude = magnitude + gain * (1 + largest(mean / variance.sqrt()))
        expected = {name: t.clone() for name, t in given.items() if isinstance(t, torch.Tensor)}
        if "residual" in given:
            expected["residual"] = (x.float() + given["residual"].float()).to(x.dtype)

        returned = self.function(**given)
        if "residual" in given or "scale" in given:
            assert returned is None, case
        else:
            assert returned is given["out"] if "out" in given else returned.is_contiguous(), case
        out = given.get("out", x if "residual" in given else returned)
        assert out.dtype == x.dtype or "scale" in given, case
        bound = one_rounding_bound(truth, pytorch, out.dtype, magnitude)
        limits = torch.finfo(out.dtype)
        assert_no_faults(
            case,
            mismatch("out", out, truth.clamp(limits.min, limits.max), bound),
            *(mismatch(n, given[n], t) for n, t in expected.items() if given[n] is not out),
            *(stray_writes(n, given[n]) for n in expected.keys() & {"input", "residual", "out"}),
        )


def call(name, shape=(9, 4096), scale_on_device=False, offset=0):
    def make(device):
        problem = Norm(name, device, shape).lay_out(offset=offset)
        if scale_on_device:
            problem.arguments["scale"] = torch.tensor(0.03, device=device)
        return Call(problem.function, problem.arguments)

    return make


CALLS = {
    **{name: call(name) for name in NORMS},
    **{
        f"{name} device scale": call(name, scale_on_device=True)
        for name in NORMS
        if "quant" in name
    },
}

WIDTHS = {
    "in a warp": 64,
    "in a block": 2048,
    "in a cluster": 8192,
    "in a cluster with idle blocks": 5120,
    "vector loop": 16392,
    "scalar loop": 333,
}
KERNEL_PATHS = {
    f"norm {path}, {name}": call(name, (3, width))
    for path, width in WIDTHS.items()
    for name in ("fused_add_rmsnorm", "layernorm_quant")
}
KERNEL_PATHS["norm unaligned loop"] = call("fused_add_rmsnorm", (3, 1040), offset=1)

TRACED = ["rmsnorm", "fused_add_rmsnorm", "fused_add_rmsnorm_quant device scale"]
