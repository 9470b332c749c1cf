"""Random shapes and layouts of the gated activations, against float64."""

import pytest

from tests.activation.cases import check
from tests.support.checking import BF16, F16, F32, poisoned, randn
from tests.support.running import planned
from tests.support.sweeping import sweep


@pytest.mark.parametrize(
    "name, dtype", [("silu", F16), ("gelu_tanh", BF16), ("gelu", F32), ("silu", F32)], ids=str
)
@sweep
def test_activation(draw, device, name, dtype):
    rows = [draw.randint(1, 6) for _ in range(draw.randint(0, 3))]
    width = draw.length() * draw.one_of(1, 2, 4, 8)
    x = randn((*rows, 2 * width), dtype, device) * draw.one_of(1, 5)
    out = draw.some_of(out=poisoned((*rows, width), dtype, device))
    with planned(**draw.some_of(sm_count=1)):
        check(name, **draw.laid_out({"x": x} | out))
