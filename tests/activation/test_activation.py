"""The gated activations, against float64 and PyTorch's own functions."""

import functools

import pytest
import torch
import torch.nn.functional as F

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.activation.cases import ACTIVATIONS, check, errors
from tests.support.checking import BF16, F16, F64, assert_no_faults, placed, poisoned, randn
from tests.support.running import planned

every_activation = pytest.mark.parametrize("name", ACTIVATIONS)


@every_activation
def test_the_reference_is_pytorchs_function(name):
    function = {"gelu_tanh": functools.partial(F.gelu, approximate="tanh")}.get(name)
    x = 4 * torch.randn(9, 512, dtype=F64)
    expected = (function or getattr(F, name))(x[:, :256]) * x[:, 256:]
    torch.testing.assert_close(
        reference.activation_and_mul(x, name, F64), expected, atol=1e-13, rtol=0
    )


@every_activation
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_value_of_the_gate(device, name, dtype):
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)
    x = torch.cat([gate, torch.ones_like(gate)])
    out = getattr(fl, f"{name}_and_mul")(x)
    assert torch.equal(out.isnan(), gate.isnan())
    x[: 2**16].masked_fill_(gate.isnan(), 0)
    assert_no_faults(name, errors(name, x, out.masked_fill(gate.isnan(), 0)))
    assert not out[gate < (-110 if name == "silu" else -15)].any()
    assert out[gate == torch.inf].isposinf().all()


@pytest.mark.parametrize("width", [3420, 1710, 855, 12288])
@pytest.mark.parametrize("plan", [{}, {"sm_count": 1}], ids=str)
def test_rows_of_any_alignment(device, width, plan):
    with planned(**plan):
        check("silu", placed(randn((5, 2 * width), F16, device)), poisoned((5, width), F16, device))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2,), (2, 0, 4)], ids=str)
def test_empty_and_tiny_inputs(device, shape):
    check("silu", randn(shape, F16, device))


@pytest.mark.gpu
@pytest.mark.exclusive
def test_over_2_to_the_31_elements(device):
    rows = randn((128, 4096), F16, device)
    x = rows.repeat(4097, 1)
    assert x.shape == (524416, 4096)
    assert (fl.silu_and_mul(x).view(4097, 128, 2048) == check("silu", rows)).all()
    # Over 2^30 single elements take a second slice of the grid.
    narrow = fl.silu_and_mul(x.view(-1, 2))
    assert (narrow.view(4097, -1, 1) == check("silu", rows.view(-1, 2))).all()
