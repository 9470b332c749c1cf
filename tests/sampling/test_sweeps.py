"""Random rows, layouts and settings, against what sorting keeps."""

import pytest
import torch

import flashinfer_lite as fl
from flashinfer_lite.reference import filtered_probs
from tests.sampling.cases import DRAWN, IN_SCRATCH, WRITTEN, as_kind, sample
from tests.support.checking import (
    BF16,
    F16,
    F32,
    F64,
    assert_no_faults,
    describe,
    mismatch,
    misrounded,
    poisoned,
    stray_writes,
)
from tests.support.running import planned
from tests.support.sweeping import sweep

# How far a share of the mass may be from float64's. It is a sum of float32 weights, and those of
# logits also have the rounding of their exponents, which are up to about 20 where the mass is.
SHARE_ERROR = {"probs": 2**-20, "logits": 2**-17}


def draw_row(draw, vocabulary, device):
    x = torch.randn(vocabulary, device=device) * draw.one_of(0, 0.01, 1, 3, 8)
    if draw.random() < 0.2:
        x = x.round()
    if draw.random() < 0.3:
        x[torch.rand_like(x) < draw.one_of(0.5, 0.999)] = -torch.inf
        x[draw.randrange(vocabulary)] = 0
    if draw.random() < 0.3:
        x = x.sort(descending=draw.flip()).values
    return x + draw.one_of(0, 0, -30, 5)


def draw_rows(draw, kind, dtype, device):
    sizes = [1, 2, draw.length(), 256 * draw.randint(1, 40) + draw.one_of(-8, -1, 0, 1, 8)]
    if device == "cuda":
        sizes += [32000, 50257, 151936, draw.randint(1, 300_000)]
        sizes += [draw.one_of(500_000, 838_656, IN_SCRATCH, 2**20 + 8)]
    vocabulary = draw.choice(sizes)
    logits = torch.stack([draw_row(draw, vocabulary, device) for _ in range(draw.randint(1, 4))])
    rows = as_kind(logits, kind, dtype)
    rows *= 1 if kind == "logits" else draw.one_of(1, 1, 0.999, 4096)
    return draw.one_of(draw.scattered, draw.scattered, draw.strided)(rows)


def draw_setting(draw, count, device, values, types):
    """A number, a tensor of one element, or a tensor with one for each row."""
    chosen = [draw.choice(values) for _ in range(draw.one_of(1, count, count))]
    if draw.random() < 0.25:
        return chosen[0]
    return draw.strided(torch.tensor(chosen, dtype=draw.choice(types), device=device))


def draw_k(draw, rows):
    size = rows.shape[1]
    values = [-1, 0, 1, 2, 50, 192, 193, 512, 513, draw.randint(1, size), size - 1, size, 2**30]
    return draw_setting(draw, len(rows), rows.device, values, [torch.int32, torch.int64])


def draw_float(draw, count, device, *values):
    return draw_setting(draw, count, device, values, [F32, F32, F16, BF16, F64])


def draw_p(draw, rows):
    return draw_float(draw, len(rows), rows.device, 0.0, 1e-3, 0.5, 0.9, 1.0, 1.0, draw.random())


def column(setting, count, device):
    dtype = torch.int64 if isinstance(setting, int) else None
    setting = torch.as_tensor(setting, dtype=dtype, device=device).expand(count)
    return setting.float() if setting.is_floating_point() else setting


def narrow_and_wide(kind, rows, top_p=1.0, **settings):
    """The distributions for a p that is less and greater by a rounding. All else is exact."""
    p = column(top_p, len(rows), rows.device)
    error = SHARE_ERROR[kind] * (p < 1)
    return [
        filtered_probs(rows, kind == "logits", top_p=p + side * error, **settings)
        for side in (-1, 1)
    ]


def draw_plan(draw):
    return planned(sm_count=draw.one_of(0, 0, 1, 4, 8))


def check_renorm(case, rows, got, narrow, wide):
    __tracebackhide__ = True
    values, kept = rows.double(), got > 0
    is_visible = narrow >= torch.finfo(got.dtype).tiny
    assert not (is_visible & ~kept).any(), f"{case} drops what sorting keeps"
    assert not (kept & (wide == 0)).any(), f"{case} keeps what sorting drops"
    floor = values.masked_fill(~kept, torch.inf).amin(1, keepdim=True)
    expected = filtered_probs(values * (values >= floor))
    assert_no_faults(case, misrounded("probs", got, expected, 2**-20 * expected + 2**-126))


@pytest.mark.parametrize("dtype", [t for kind, t in WRITTEN if kind == "probs"], ids=describe)
@pytest.mark.parametrize("name", ["top_k", "top_p"])
@sweep
def test_renorm(draw, device, dtype, name):
    rows = draw_rows(draw, "probs", dtype, device)
    setting = {name: (draw_k if name == "top_k" else draw_p)(draw, rows)}
    with draw_plan(draw):
        got = getattr(fl, f"{name}_renorm_probs")(rows, **setting)
    assert got.dtype == (dtype if name == "top_k" else F32)
    case = f"{describe(rows)} {setting}"
    check_renorm(case, rows, got, *narrow_and_wide("probs", rows, **setting))


each_logit_type = pytest.mark.parametrize(
    "dtype", [t for kind, t in WRITTEN if kind == "logits"], ids=describe
)


@each_logit_type
@sweep
def test_mask(draw, device, dtype):
    rows = draw_rows(draw, "logits", dtype, device)
    top_k, size = draw_k(draw, rows), rows.shape[1]
    with draw_plan(draw):
        got = fl.top_k_mask_logits(rows, top_k)
    k = column(top_k, len(rows), device).long()
    last = torch.where(k < 0, size, k.clamp(1, size)) - 1
    floor = rows.sort(descending=True).values.gather(1, last[:, None])
    expected = rows.masked_fill(rows < floor, -torch.inf)
    assert got.dtype == dtype
    assert_no_faults(f"{describe(rows)} {top_k}", mismatch("logits", got, expected))


@each_logit_type
@sweep
def test_softmax(draw, device, dtype):
    rows = draw_rows(draw, "logits", dtype, device)
    temperature = draw_float(draw, len(rows), device, 1.0, 0.7, 0.01, 30.0)
    out = draw.one_of(draw.scattered, draw.strided)(
        poisoned(rows.shape, draw.one_of(dtype, F32), device)
    )
    with draw_plan(draw):
        assert fl.softmax(rows, temperature, out=out) is out
    logs = (rows.double() / column(temperature, len(rows), device)[:, None]).log_softmax(1)
    # An exponent is rounded about four times, and the sum has such errors too.
    slack = logs.exp() * (SHARE_ERROR["logits"] - 2**-21 * logs.clamp(min=-200)) + 2**-126
    assert_no_faults(
        f"{describe(rows)} {temperature}",
        misrounded("probs", out, logs.exp(), slack),
        stray_writes("out", out),
    )


@pytest.mark.parametrize("kind, dtype", DRAWN, ids=describe)
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@sweep
def test_draws(draw, device, kind, dtype, order):
    """A token shows only that it is kept. Its log-probability shows the mass of all that are."""
    rows = draw_rows(draw, kind, dtype, device)
    chosen, options = torch.arange(len(rows), device=device), {"seed": draw.getrandbits(64)}
    if draw.flip():
        count = draw.randint(1, 6 if rows.shape[1] > 60000 else 40)
        chosen = torch.randint(len(rows), [count], device=device)
        options["indices"] = draw.strided(chosen.to(draw.index_type()))
    filters = {"top_k": draw_k(draw, rows), "top_p": draw_p(draw, rows)}
    others = {"filter_apply_order": order}
    if kind == "logits":
        others["temperature"] = draw_float(draw, len(chosen), device, 1.0, 0.7, 0.05, 30.0, 0.0)
        options |= {"return_logprob": True, "return_kept_logprob": True}
    elif draw.random() < 0.3:
        filters, others = {"min_p": draw_float(draw, len(rows), device, 0.0, 0.05, 0.5, 1.0)}, {}
    with draw_plan(draw):
        results = sample(kind, rows, **filters, **others, **options)

    case = f"{describe(rows)} {filters} {others} {options}"
    tokens, *logprobs = results if kind == "logits" else [results]
    assert tokens.dtype == options.get("indices", chosen.int()).dtype
    assert 0 <= tokens.min() and tokens.max() < rows.shape[1], case
    filters = {name: column(x, len(rows), device)[chosen] for name, x in filters.items()}
    rows, places = rows[chosen], tokens.long()[:, None]
    narrow, wide = narrow_and_wide(kind, rows, **filters, **others)
    assert wide.gather(1, places).all(), f"{case} draws what sorting drops"

    temperature = column(others.get("temperature", 1.0), len(rows), device)
    is_greedy = (temperature == 0) | (filters.get("top_k") == 0) | (filters.get("top_p") == 0)
    assert (tokens == rows.argmax(1))[is_greedy].all(), case
    if logprobs:
        whole = filtered_probs(rows, True, temperature)
        own = whole.gather(1, places)[:, 0].log()
        high, low = (
            (own - (whole * (probs > 0)).sum(1).log()).masked_fill(is_greedy, 0)
            for probs in (narrow, wide)
        )
        slack = SHARE_ERROR[kind] - 2**-21 * own
        assert_no_faults(
            case,
            mismatch("logprob", logprobs[0], own, slack),
            mismatch("kept logprob", logprobs[1], (low + high) / 2, (high - low) / 2 + 2 * slack),
        )
