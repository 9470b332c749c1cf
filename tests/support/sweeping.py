"""Runs a test on many seeded cases.

Hypothesis would make most cases small variations of an earlier one, and would choose others
whenever a constant in the package changed. These are independent, and depend on the seed alone.
"""

import functools
import inspect
import random

import torch

from tests.support.checking import placed

USUAL_CASES = 10 if torch.cuda.is_available() else 5


def is_long_sweep(config):
    return config.option.sweep_cases > USUAL_CASES


class Draw(random.Random):
    is_long = False  # The long sweep can afford to build more variants.

    def flip(self):
        return self.random() < 0.5

    def one_of(self, *values):
        return self.choice(values)

    def some_of(self, **options):
        return {name: value for name, value in options.items() if self.flip()}

    def length(self):
        """Any, a short one, or one at a tile's edge."""
        at_an_edge = 16 * self.randint(1, 40) + self.randint(-1, 1)
        return self.one_of(self.randint(1, 700), self.randint(1, 20), at_an_edge)

    def head_dim(self):
        """A model's, a whole number of vectors, or any."""
        return self.one_of(64, 96, 128, 256, 512, 8 * self.randint(1, 150), self.randint(2, 150))

    def index_type(self):
        return self.one_of(torch.int32, torch.int64)

    def scattered(self, x, unit=None):
        """`x` amid poison, with its leading axes in any order, and with gaps and an offset.

        Those are multiples of `unit` elements, or of 16 bytes. Axes of size 1 get an odd stride.
        """
        unit = unit or 16 // x.itemsize
        strides, extent = [1] * x.dim(), x.shape[-1]
        for axis in self.sample(range(x.dim() - 1), x.dim() - 1):
            step = extent + unit * self.randint(0, 2)
            strides[axis], extent = 7 if x.shape[axis] == 1 else step, step * max(x.shape[axis], 1)
        return placed(x, strides, unit * self.randint(0, 3))

    def strided(self, x):
        """`x` amid poison at any alignment, with a step on its last axis too."""
        return self.scattered(x[..., None], 1)[..., 0]

    def laid_out(self, arguments):
        """The arguments with every tensor scattered and, in some draws, one or all strided."""
        unaligned = self.one_of([], [], [], [self.choice([*arguments])], arguments)

        def lay_out(name, x):
            if isinstance(x, tuple):
                return tuple(lay_out(name, part) for part in x)
            if not isinstance(x, torch.Tensor) or x.dim() == 0:
                return x
            return self.strided(x) if name in unaligned else self.scattered(x)

        return {name: lay_out(name, x) for name, x in arguments.items()}


def sweep(test):
    """Runs `test(draw, ...)` as often as --sweep-cases says, and records each case that passes."""

    @functools.wraps(test)
    def run(request, **parameters):
        options = request.config.option
        for case in range(options.sweep_cases):
            draw = Draw(f"{options.sweep_seed} {request.node.name} {case}")
            draw.is_long = is_long_sweep(request.config)
            torch.manual_seed(draw.getrandbits(32))
            test(draw, **parameters)
            request.node.user_properties.append(("sweep cases", case + 1))

    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="request"), *others])
    return run
