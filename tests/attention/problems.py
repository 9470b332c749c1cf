"""Random problems of decode and prefill, which can run themselves and check the result.

Every variant that a test uses is one more kernel library to build, so tests keep to the default
variant unless another is their subject.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import flashinfer_lite
from flashinfer_lite import reference
from tests.support.checking import (
    F16,
    F32,
    F64,
    POISON,
    assert_no_faults,
    attention_bounds,
    bits,
    describe,
    mismatch,
    placed,
    poisoned,
    randn,
    roundoff,
    stray_writes,
)
from tests.support.running import planned

DECODE = None  # As a number of queries.
ROPE = {"pos_encoding_mode": "ROPE_LLAMA"}
ALIBI = {"pos_encoding_mode": "ALIBI"}
# With 4 query heads to a KV head, these numbers of queries select the three sizes of Q tile.
ROW_CLASSES = [DECODE, 3, 150]
# These options change how a result is computed or stored, and not its true value.
NOT_FOR_THE_TRUTH = ("o_dtype", "max_q_len", "batch_invariant", "shared_prefix_len")

# A plan is a set of overrides of the planner's choices.
DEFAULT_PLANS = [
    {},
    {"splits": 1},
    {"splits": 4, "merge": "cluster", "pairs": True},
    {"splits": 3, "merge": "kernel"},
]


def split_plans(*counts):
    merges = {"merge": "cluster", "pairs": True}, {"merge": "kernel"}
    return [{"splits": n} | merge for n in counts for merge in merges]


def pack_bits(mask):
    flat = F.pad(mask.flatten(), (0, -mask.numel() % 8)).view(-1, 8).to(torch.uint8)
    return sum(flat[:, bit] << bit for bit in range(8))


class Variant(NamedTuple):
    dtype: torch.dtype = F16
    kv_dtype: torch.dtype = F16
    dim: int = 128

    @property
    def value_dim(self):
        return 128 if self.dim == 192 else self.dim

    def __str__(self):
        return f"{describe(self.dtype)}-{describe(self.kv_dtype)}-d{self.dim}"


DEFAULT = Variant()


class Attention:
    """A call of decode or prefill. Tests may change `q`, `k`, `v` and `options` before a check."""

    default_plans = DEFAULT_PLANS
    tries_own_choice = True

    def __init__(self, target, queries, keys, heads=(8, 2), variant=DEFAULT, **options):
        self.target, self.device = target, "cpu" if target == "cpu" else "cuda"
        self.queries, self.keys, self.options = queries, keys, options
        self.heads, self.kv_heads = heads
        self.function = flashinfer_lite.single_prefill_with_kv_cache
        q_axes, kv_axes = (queries, self.heads), (keys, self.kv_heads)
        if queries is DECODE:
            self.function, q_axes = flashinfer_lite.single_decode_with_kv_cache, (self.heads,)
        self.key_axis = options.get("kv_layout", "NHD").index("N")
        kv_axes = kv_axes[::-1] if self.key_axis else kv_axes
        self.q = placed(randn((*q_axes, variant.dim), variant.dtype, self.device))
        self.k = placed(randn((*kv_axes, variant.dim), variant.kv_dtype, self.device))
        self.v = placed(randn((*kv_axes, variant.value_dim), variant.kv_dtype, self.device))

    def __str__(self):
        return describe({"q": self.q, "k": self.k, "v": self.v} | self.options)

    def tensor(self, values, dtype=F32):
        return placed(torch.as_tensor(values, dtype=dtype).to(self.device))

    def mask(self, density=0.5):
        return (torch.rand(self.queries, self.keys) < density).to(self.device)

    def using(self, **options):
        self.options |= options
        return self

    def on_its_target_alone(self):
        """Leaves out the planner's own choice, for which the warp kernel would be built too."""
        self.tries_own_choice = False
        return self

    def limited_to(self, length, dtype=torch.int32):
        """Passes `length` as `kv_len`, and fills K and V with NaN from there on."""
        for x in self.k, self.v:
            bits(x).narrow(self.key_axis, length, self.keys - length).fill_(POISON)
        return self.using(kv_len=self.tensor(length, dtype))

    def sequences(self):
        """Each request's number of queries, and its K and V with the keys first."""
        length = int(self.options.get("kv_len", self.keys))
        k, v = (x.movedim(self.key_axis, 0)[:length] for x in (self.k, self.v))
        return [(1 if self.queries is DECODE else self.queries, k, v)]

    def store(self):
        """Makes the call see what was written to `sequences()`."""

    def with_nan_before_the_window(self):
        if (window := self.options.get("window_left", -1)) >= 0:
            for queries, k, v in self.sequences():
                for x in k, v:
                    bits(x)[: max(len(x) - queries - window, 0)] = POISON
            self.store()
        return self

    def run(self, **arguments):
        return self.function(self.q, self.k, self.v, return_lse=True, **self.options, **arguments)

    def reference(self, dtype):
        options = {n: x for n, x in self.options.items() if n not in NOT_FOR_THE_TRUTH}
        return reference.attention(self.q, self.k, self.v, dtype=dtype, **options)

    @property
    def out_dtype(self):
        return self.options.get("o_dtype", self.q.dtype)

    def expectation(self):
        """The true (output, LSE), and the errors allowed in them."""
        yardstick = self.out_dtype if self.q.itemsize == 1 else self.q.dtype
        truth, pytorch = self.reference(F64), self.reference(yardstick)
        coarsest = max(yardstick, self.out_dtype, key=roundoff)
        return truth, attention_bounds(
            truth, pytorch, coarsest, ROPE.items() <= self.options.items()
        )

    def faults(self, results, truth, bounds):
        return [*map(mismatch, ("out", "lse"), results, truth, bounds)]

    def check(self, plans=None, expectation=None):
        """Runs into poisoned outputs, under each of `plans` with the target's kernel forced."""
        __tracebackhide__ = True
        truth, bounds = expectation or self.expectation()
        plans, failures = self._plans(plans or self.default_plans), {}
        for plan in plans:
            out = poisoned(truth[0].shape, self.out_dtype, self.device)
            lse = poisoned(truth[1].shape, F32, self.device)
            try:
                with planned(**plan):
                    self.run(out=out, lse=lse)
                faults = self.faults((out, lse), truth, bounds)
            except RuntimeError as error:  # Reading a tensor for `str(self)` could fail too.
                case = f"q{list(self.q.shape)} k{list(self.k.shape)} {list(self.options)} {plan}"
                raise AssertionError(f"{case}: {str(error).splitlines()[0]}") from error
            faults += [stray_writes("out", out), stray_writes("lse", lse)]
            if any(faults):
                failures["/".join(map(str, plan.values())) or "default"] = faults
        for faults in failures.values():
            assert_no_faults(
                f"{self} fails {len(failures)} of {len(plans)} plans {[*failures]}", *faults
            )
        return out, lse

    def check_visible_keys(self, plans=None):
        """Shows one key too many or too few, even among thousands.

        With q = K = 0 and one-hot V, output d is the fraction of the visible keys with j % D = d.
        """
        __tracebackhide__ = True
        self._count_keys()
        truth = self.reference(F64)
        return self.check(plans, (truth, (2 * roundoff(self.out_dtype) * truth[0], 2e-5)))

    def _count_keys(self):
        dim = self.v.shape[-1]
        one_hot = F.one_hot(torch.arange(self.keys) % dim, dim).float().to(self.v.dtype)
        past_the_length = bits(self.v) == POISON
        bits(self.q).zero_()
        bits(self.k).masked_fill_(bits(self.k) != POISON, 0)
        self.v.copy_(one_hot.to(self.device).unsqueeze(1 - self.key_axis))
        bits(self.v).masked_fill_(past_the_length, POISON)

    def _plans(self, plans):
        """The planner's own choice runs with Hopper's, so that `-k warp` tests one kernel alone."""
        forced = [{"kernel": self.target} | plan for plan in plans]
        if self.target == "warp" or (self.target == "hopper" and not self.tries_own_choice):
            return forced
        return [{}, *forced] if self.target == "hopper" and self.queries is not DECODE else [{}]
