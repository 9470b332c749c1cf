"""Random sizes, layouts and steps of a projection, against float64."""

import pytest

from tests.linear.cases import ACTIVATIONS, OPTIONAL_TENSORS, check, projection
from tests.support.checking import BF16, F16, describe
from tests.support.running import planned
from tests.support.sweeping import sweep

# K and the result's width, in SmolLM2-135M, Qwen2.5-0.5B, Qwen3-0.6B and 8B, and GPT-2.
MODELS = [(576, 960), (1536, 576), (896, 4864), (1024, 3072), (12288, 4096), (768, 50257)]


def sizes(draw, kind):
    if kind == "tiny":
        return draw.one_of(draw.randint(1, 20), 8, 16, 64), draw.randint(1, 20)
    if kind == "model":
        return draw.choice(MODELS)
    # A block's warps take 512 columns at a time.
    at_an_edge = 512 * draw.randint(1, 8) + draw.one_of(-8, -1, 0, 1, 8)
    return draw.one_of(draw.length(), 8 * draw.length(), at_an_edge), draw.length()


@pytest.mark.on_cpu(kind=["tiny", "any"])
@pytest.mark.parametrize("kind", ["tiny", "any", "model"])
@pytest.mark.parametrize("norm", [[], ["norm_weight"]], ids=["plain", "norm"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=describe)
@sweep
def test_linear(draw, device, dtype, norm, kind):
    axes = [draw.randint(1, 4) for _ in range(draw.randint(0, 3))]
    rows = draw.one_of(draw.randint(0, 40), draw.randint(0, 40), draw.randint(1, 8), axes)
    tensors = [name for name in OPTIONAL_TENSORS if name != "norm_weight" and draw.flip()]
    options = draw.some_of(
        activation=draw.choice([*ACTIVATIONS]), eps=0.1, enable_pdl=False, constant_weight=True
    )
    given = projection(device, rows, *sizes(draw, kind), dtype, tensors + norm, **options)
    given["input"] *= draw.one_of(1, 1, 0.05, 5)
    given = draw.laid_out(given)
    if "residual" in given and draw.flip():
        given["out"] = given["residual"]
    with planned(**draw.some_of(sm_count=draw.one_of(1, 2, 5, 24))):
        check(given)
