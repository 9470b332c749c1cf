"""Poisoned memory, the error bounds, and comparisons that explain a failure in one line."""

import contextlib
import math

import torch

from flashinfer_lite import reference

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

POISON = -1  # All bits set: a NaN of every float type, and not the one that arithmetic produces.
GUARD_ELEMENTS = 4096


def bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def poisoned(shape, dtype, device, strides=None, offset=0):
    """A tensor of poison, with more of it before, after and between its elements."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.empty(offset + span + 2 * GUARD_ELEMENTS, dtype=dtype, device=device)
    bits(storage).fill_(POISON)
    return storage.as_strided(shape, strides, GUARD_ELEMENTS + offset)


@contextlib.contextmanager
def poisoned_scratch(mebibytes):
    """Within this, what a call allocates on the GPU holds poison, up to about that size."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    # The allocator keeps blocks by stream and size, so these are all that it has to give.
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks = [torch.full([n << 17], POISON, device="cuda") for n in (1, 1, 1, 1, mebibytes)]
        del blocks
        yield


def placed(x, strides=None, offset=0):
    """A copy of `x` amid poison, so that a read outside it turns the result into NaN."""
    copy = poisoned(x.shape, x.dtype, x.device, strides, offset)
    bits(copy).copy_(bits(x))
    return copy


def randn(shape, dtype, device, mean=0.0):
    """Small tensors come from the CPU's generator, so that a GPU failure's data is at hand."""
    source = "cpu" if math.prod(shape) <= 1 << 22 else device
    return torch.randn(shape, device=source).add_(mean).to(dtype).to(device)


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def finite_magnitude(x):
    return x.double().abs().nan_to_num(0, 0, 0)


def largest(x):
    return finite_magnitude(x).max() if x.numel() else 0.0


def attention_bounds(truth, pytorch, dtype, rope):
    """The errors allowed in (output, LSE): twice those of `pytorch`, computed at 16 bits.

    On a few elements PyTorch can be exact by luck, so its error counts as no less than one rounding
    of the largest output, and two roundings of a unit logit in the LSE. RoPE doubles both, since
    rotating at 16 bits rounds q and K several times more.

    The largest errors are in the rows with the fewest keys, and would hide a fault in the small
    outputs of long rows. So each token is also held to 8 times PyTorch's error on that token.
    """
    (out, lse), (pytorch_out, pytorch_lse) = truth, pytorch
    rounding = roundoff(dtype) * (2 if rope else 1)
    error = torch.maximum(finite_magnitude(pytorch_out.double() - out), rounding * out.abs())
    out_bound = (8 * error.amax((-2, -1), keepdim=True)).clamp(max=2 * largest(error))
    lse_floor = 2 * rounding + 4 * roundoff(F32) * finite_magnitude(lse)
    return out_bound, 2 * lse_floor.clamp(min=largest(pytorch_lse - lse))


def one_rounding_bound(truth, pytorch, dtype, magnitude):
    """The error allowed to float32 arithmetic with one final, saturating rounding to `dtype`.

    Before that rounding it is twice the error of `pytorch`, computed in float32, which counts as
    no less than four roundings of `magnitude`, the size of the terms involved.
    """
    slack = 2 * max(largest(pytorch - truth), 4 * roundoff(F32) * magnitude)
    return rounding_bound(truth, slack, dtype)


def rounding_bound(truth, slack, dtype):
    """The error allowed to a value that is within `slack` of `truth` before it is rounded."""
    low, high = (reference.saturate((truth + s).float(), dtype).double() for s in (-slack, slack))
    truth = truth.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return torch.maximum(truth - low, high - truth)


def is_wrong(got, expected, allowed):
    got, expected = got.double(), expected.double()
    return (got != expected) & ~(((got - expected).abs() <= allowed) & expected.isfinite())


def mismatch(name, got, expected, allowed=0.0):
    """Nothing if `got` is within `allowed` of `expected`, else a line on how and where not."""
    if got.shape != expected.shape:
        return f"{name} has shape {list(got.shape)}, not {list(expected.shape)}"
    value, expected = got.double(), expected.double()
    wrong = is_wrong(value, expected, allowed)
    if not wrong.any():
        return None
    error = (value - expected).abs()
    allowed = torch.as_tensor(allowed, dtype=F64, device=got.device).expand_as(error)
    places = wrong.nonzero()
    worst = tuple(places[(error - allowed)[wrong].nan_to_num(-1).argmax()].tolist())
    corners = zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    box = ", ".join(f"{first}..{last}" for first, last in corners)
    unwritten = int((bits(got) == POISON).sum())
    return (
        f"{name}{list(worst)} is {value[worst]:.6g}, not {expected[worst]:.6g} "
        f"(error {error[worst]:.2g} > {allowed[worst]:.2g}); {len(places)} of {got.numel()} wrong "
        f"in [{box}], {int(value.isnan().sum()) - unwritten} NaN, {unwritten} unwritten"
    )


def misrounded(name, got, truth, slack):
    """`mismatch` for one rounding of a value within `slack` of `truth`. Overflow may saturate."""
    limit, bound = torch.finfo(got.dtype).max, rounding_bound(truth, slack, got.dtype)
    return mismatch(name, got.double().clamp(-limit, limit), truth.clamp(-limit, limit), bound)


def changed_bits(name, got, expected):
    if torch.equal(bits(got), bits(expected)):
        return None
    return mismatch(name, got, expected) or f"{name} differs"


def stray_writes(name, x):
    """Nothing if the poison around `x` is whole, else a line on where it is not."""
    storage = bits(x).as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).clone()
    storage.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(POISON)
    if (storage == POISON).all():
        return None
    places = (storage != POISON).nonzero().flatten() - x.storage_offset()
    return f"{len(places)} writes outside {name}, at elements {places[0]:d}..{places[-1]:d}"


def assert_no_faults(case, *faults):
    __tracebackhide__ = True
    assert not any(faults), f"{case}: {' | '.join(filter(None, faults))}"


def assert_same_bits(case, got, expected):
    __tracebackhide__ = True
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert_no_faults(case, changed_bits(f"tensor {index}", a, b))


def describe(value):
    """A short form of a dtype, a tensor or a dict of them, for test names and failures."""
    if isinstance(value, dict):
        return " ".join(f"{name}={describe(item)}" for name, item in value.items())
    if not isinstance(value, torch.Tensor):
        names = {F16: "f16", BF16: "bf16", F32: "f32", E4M3: "e4m3", E5M2: "e5m2"}
        return names.get(value, str(value).removeprefix("torch."))
    if value.numel() == 1:
        return f"{describe(value.dtype)}({value.double().item():.6g})"
    strides = "" if value.is_contiguous() else f":{value.stride()}"
    misalignment = f"+{value.data_ptr() % 16}B" if value.data_ptr() % 16 else ""
    return f"{describe(value.dtype)}{list(value.shape)}{strides}{misalignment}".replace(" ", "")
