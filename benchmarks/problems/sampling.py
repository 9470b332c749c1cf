"""The end of a step: softmax, the filters and drawing tokens.

Each problem's `bind` takes our package or FlashInfer, and makes the call that both have.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from flashinfer_lite.reference import filtered_probs

from ..harness.measure import relative_error
from ..harness.spec import Call

# Each form's function and filters. These are tensors with an entry for each row, but for "k".
FORMS = {
    "softmax": ("softmax",),
    "plain": ("sampling_from_probs",),
    "from_logits": ("sampling_from_logits",),
    "top_k": ("top_k_sampling_from_probs", "top_k"),
    "top_p": ("top_p_sampling_from_probs", "top_p"),
    "min_p": ("min_p_sampling_from_probs", "min_p"),
    "top_k_top_p": ("top_k_top_p_sampling_from_probs", "top_k", "top_p"),
    "top_k_top_p_logits": ("top_k_top_p_sampling_from_logits", "top_k", "top_p"),
    "top_50_top_p_logits": ("top_k_top_p_sampling_from_logits", "k", "top_p"),
    "top_p_renorm": ("top_p_renorm_probs", "top_p"),
    "top_k_renorm": ("top_k_renorm_probs", "top_k"),
}
# Exponents of a power law: a token's probability is in proportion to rank ** -exponent.
FLAT, USUAL, SHARP = 0.1, 1.1, 4.0
CHECKED_ROWS, DRAFTS = 32, 4

# The time of rejection sampling depends on its luck, so each call in a graph has another seed.
_seeds = itertools.count()


@functools.lru_cache(maxsize=4)
def _logits(source: float | Path, rows: int, vocabulary: int, device: torch.device) -> Tensor:
    if isinstance(source, Path):
        saved = torch.load(source).to(device)
        return saved[torch.arange(rows) % len(saved)]
    random = torch.Generator(device).manual_seed(0)
    ranks = torch.rand(rows, vocabulary, generator=random, device=device).argsort(1) + 1
    return -source * ranks.log()


def _in_pool(pool, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Taken as int8: others expect normal values in the floats, and the floor writes to uint8."""
    memory = pool.take((x.numel() * dtype.itemsize,), torch.int8, written=True)
    return memory.view(dtype).view(x.shape).copy_(x)


def _is_far_from_entropy(tokens: Tensor, probs: Tensor) -> bool:
    """Whether the tokens are together much more or less surprising than draws from `probs`."""
    surprises = -probs.clamp(min=1e-300).log()
    entropies = (probs * surprises).sum(1, keepdim=True)
    deviation = (probs * (surprises - entropies) ** 2).sum().sqrt()
    # A token just outside a filter counts as its rarest.
    rarest = (surprises * (probs > 0)).amax(1, keepdim=True)
    excess = (surprises.gather(1, tokens).minimum(rarest) - entropies).sum()
    return bool(excess.abs() > 5 * deviation + 12)


@dataclass(frozen=True)
class Sampled:
    form: str
    rows: int
    vocabulary: int = 151936
    source: float | Path = USUAL  # An exponent, or a file of logits.
    dtype: torch.dtype = torch.float32
    top_k: int = 50
    top_p: float = 0.9
    min_p: float = 0.05
    is_seeded: bool = True  # Otherwise the call takes its numbers from the default generator.
    flops: int = 0

    @property
    def has_logits(self) -> bool:
        return "logits" in self.form or self.form == "softmax"

    @property
    def draws(self) -> bool:
        return "sampling" in FORMS[self.form][0]

    @property
    def bytes(self) -> int:
        return self.rows * self.vocabulary * self.dtype.itemsize * (1 if self.draws else 2)

    def inputs(self, pool) -> tuple:
        logits = _logits(self.source, self.rows, self.vocabulary, pool.device)
        rows = _in_pool(pool, logits if self.has_logits else logits.softmax(1), self.dtype)
        filters = {}
        for name in FORMS[self.form][1:]:
            if name == "k":
                filters["top_k"] = self.top_k
            else:
                dtype = torch.int32 if name == "top_k" else torch.float32
                filters[name] = rows.new_full([self.rows], getattr(self, name), dtype=dtype)
        return rows, filters, next(_seeds)

    def bind(self, library: ModuleType, rows: Tensor, filters: dict, seed: int) -> Call:
        randomness = {"seed": seed, "offset": 0} if self.draws and self.is_seeded else {}
        function = getattr(library.sampling, FORMS[self.form][0])
        return functools.partial(function, rows, *filters.values(), **randomness)

    def error(self, inputs: tuple, call: Call) -> float:
        """For a draw, it is the share of the tokens that the filters drop."""
        rows, result = inputs[0][:CHECKED_ROWS], call()[:CHECKED_ROWS]
        filters = {name: getattr(self, name) for name in inputs[1]}
        expected = filtered_probs(rows, self.has_logits, **filters)
        if not self.draws:
            return relative_error(result, expected)
        tokens = result.long()[:, None]
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            return math.inf
        # A peer may round its probabilities to 16 bits before it adds them up.
        wider = filters | ({"top_p": self.top_p + 0.01} if "top_p" in filters else {})
        is_dropped = filtered_probs(rows, self.has_logits, **wider).gather(1, tokens) == 0
        return is_dropped.float().mean().item() + _is_far_from_entropy(tokens, expected)


@dataclass(frozen=True)
class Chain:
    """Four drafts for each request, from a model whose logits are the target's with noise."""

    rows: int
    vocabulary: int = 151936
    is_seeded: bool = True
    flops: int = 0

    @property
    def bytes(self) -> int:
        """Only the two rows at which a chain ends have to be read."""
        return 2 * self.rows * self.vocabulary * 4

    def inputs(self, pool) -> tuple:
        logits = _logits(USUAL, self.rows * (DRAFTS + 1), self.vocabulary, pool.device)
        logits = logits.view(self.rows, DRAFTS + 1, -1)
        target, noisy = _in_pool(pool, logits.softmax(2)), logits[:, :DRAFTS]
        drafted = _in_pool(pool, torch.randn_like(noisy).mul_(0.5).add_(noisy).softmax(2))
        ids = drafted.flatten(0, 1).multinomial(1).view(self.rows, DRAFTS).int()
        return drafted, ids, target, next(_seeds)

    def bind(self, library: ModuleType, drafted, ids, target, seed: int) -> Call:
        randomness = {"seed": seed, "offset": 0} if self.is_seeded else {}
        function = library.sampling.chain_speculative_sampling
        return functools.partial(function, drafted, ids, target, **randomness)

    def error(self, inputs: tuple, call: Call) -> float:
        """The share of wrong chains. A right one has drafts, a possible replacement, and -1."""
        (drafted, ids, target, _), (tokens, _, emitted) = inputs, call()
        requests, ends = torch.arange(self.rows, device=ids.device), emitted.long()
        last = tokens[requests, ends].long()
        is_draft = torch.arange(DRAFTS + 1, device=ids.device) < ends[:, None]
        expected = torch.where(is_draft, torch.nn.functional.pad(ids, (0, 1)), -1)
        expected[requests, ends] = last.int()
        own = drafted[requests, ends.clamp(max=DRAFTS - 1), last] * (ends < DRAFTS)
        is_right = (tokens == expected).all(1) & (last >= 0) & (target[requests, ends, last] > own)
        return 1 - is_right.float().mean().item()


SamplingProblem = Sampled | Chain
