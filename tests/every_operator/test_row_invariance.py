"""A row has the same bits among any other rows, in any layout, and on any share of the GPU.

Most cases are float32, since rounding to 16 bits hides most changes in the order of a sum.
"""

import pytest

import flashinfer_lite as fl
from tests.activation.cases import ACTIVATIONS
from tests.merge.cases import merge_inputs
from tests.norm.cases import NORM_TYPES, NORMS, Norm
from tests.rope.cases import Fused, Rope
from tests.support.checking import E4M3, F16, F32, assert_same_bits, describe, randn
from tests.support.running import Call
from tests.support.sweeping import sweep

pytestmark = pytest.mark.gpu


def check_parts(draw, function, arguments, *row_names):
    """Repeats a call on some of its rows, which lie along the arguments `row_names`."""
    whole = Call(function, arguments).copy()
    outcome = whole()
    returned = outcome[: len(outcome) - len(whole.tensors)]

    def part_of(tensors, rows):
        return {name: x[rows] if name in row_names else x for name, x in tensors.items()}

    # A cache starts as the whole call left it, and so must stay the same.
    start = whole.arguments | {name: arguments[name] for name in row_names if name in arguments}
    for count in 1, draw.randint(2, 16), draw.randint(17, 70), 256:
        first = draw.randint(0, len(arguments[row_names[0]]) - count)
        rows, plan = slice(first, first + count), {"sm_count": draw.one_of(0, 0, 1, 2, 5, 64)}
        part = Call(function, draw.laid_out(part_of(start, rows)), plan)
        expected = [*(x[rows] for x in returned), *part_of(whole.tensors, rows).values()]
        assert_same_bits(f"{function.__name__} {describe(part.arguments | plan)}", part(), expected)


# The planner changes its way after 64, 512 and 2048 vectors. 640 fill no cluster's warps evenly.
@pytest.mark.parametrize("vectors", [1, 17, 64, 65, 512, 513, 640, 2048, 2049, None])
@sweep
def test_norms(draw, device, vectors):
    name, types = draw.choice(NORMS), draw.one_of(NORM_TYPES[-1], draw.choice(NORM_TYPES))
    any_width = draw.one_of(draw.randint(1, 5000), 8 * draw.randint(1, 2200))
    width = vectors * 16 // types[0].itemsize if vectors else any_width
    problem = Norm(name, device, (min(8192, 5_000_000 // width), width), types)
    check_parts(draw, problem.function, problem.arguments, "input", "residual", "out")


# Up to 512 columns, a lane holds its part of a head.
@pytest.mark.parametrize("dim", [70, 96, 128, 512, 520])
@sweep
def test_rope_append(draw, device, dim):
    problem = Fused(
        device,
        tokens=1500,
        heads=(3, 1),
        dims=(dim, draw.one_of(dim, dim, 20, 1024)),
        types=draw.one_of((F32,) * 4, (F32,) * 4, (F16, F32, F16, F16), (F16, F32, F16, E4M3)),
        rotary_dim=draw.one_of(dim, 16, 20, 64),
        is_neox=draw.flip(),
    )
    check_parts(draw, fl.rope_append, problem.arguments, "q", "k", "v", "slots", "positions")


@pytest.mark.parametrize("name", ["apply_rope_pos_ids", "apply_llama31_rope_pos_ids"])
@sweep
def test_computed_angles(draw, device, name):
    dim = draw.one_of(64, 128, 528)
    problem = Rope(name, device, [1500], (3, 1), dim, (F32, None), interleave=draw.flip())
    check_parts(draw, problem.function, problem.arguments, "q", "k", "pos_ids")


@pytest.mark.parametrize("name", ACTIVATIONS)
@sweep
def test_activations(draw, device, name):
    x = randn((1000, 2 * draw.one_of(1024, 1020, 1022, 1023)), F16, device)
    check_parts(draw, getattr(fl, f"{name}_and_mul"), {"input": x}, "input")


@sweep
def test_merges(draw, device):
    v, s = merge_inputs(device, (1000, draw.randint(1, 7), 2, draw.one_of(64, 132)), F32)
    check_parts(draw, fl.merge_states, {"v": v, "s": s}, "v", "s")
