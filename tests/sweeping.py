"""Runs a test on many seeded cases, and draws the layouts that those share."""

import functools
import inspect

import hypothesis
import torch
from checking import placed
from hypothesis import strategies as st

near_a_tile_edge = st.builds(lambda n, off: 16 * n + off, st.integers(1, 40), st.integers(-1, 1))
lengths = st.integers(1, 700) | near_a_tile_edge


def one_of(*values):
    return st.sampled_from(values)


def sweep(test):
    """Runs `test(draw, ...)` as often as --sweep-cases says, and records the count."""

    @functools.wraps(test)
    def run(request, **parameters):
        seed, cases = f"{request.config.option.sweep_seed} {request.node.name}", 0

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=request.config.option.sweep_cases,
            deadline=None,
            # A failure describes its case, and shrinking on a GPU is slow.
            phases=[hypothesis.Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
        )
        @hypothesis.given(st.data())
        def each_case(data):
            nonlocal cases
            torch.manual_seed(request.config.option.sweep_seed)
            test(data.draw, **parameters)
            cases += 1

        try:
            each_case()
        finally:
            request.node.user_properties.append(("sweep cases", cases))

    draw, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([draw.replace(name="request"), *others])
    return run


def scattered(draw, x, unit=None):
    """`x` amid poison, with its leading axes in any order, and with gaps and an offset.

    Those are multiples of `unit` elements, or of 16 bytes. An axis of size 1 gets an odd stride.
    """
    unit = unit or 16 // x.itemsize
    strides, extent = [1] * x.dim(), x.shape[-1]
    for axis in draw(st.permutations(range(x.dim() - 1))):
        step = extent + unit * draw(st.integers(0, 2))
        strides[axis], extent = 7 if x.shape[axis] == 1 else step, step * max(x.shape[axis], 1)
    return placed(x, strides, unit * draw(st.integers(0, 3)))


def strided(draw, x):
    """`x` amid poison at any alignment, with a step on its last axis too."""
    return scattered(draw, x[..., None], 1)[..., 0]
