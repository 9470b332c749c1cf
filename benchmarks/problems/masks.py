"""Prefill of one prompt under a custom mask."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashinfer_lite import reference

from ..harness.measure import relative_error
from ..harness.spec import Call
from .attention import Attention

DOCUMENT, PREFIX, WINDOW, SINK_TOKENS = 1000, 1500, 1024, 4
_CHECKED_ROWS = 32

# FlexAttention's `mask_mod`: whether a query sees a key, given the request, head, query and key.
Rule = Callable[[Tensor | None, Tensor | None, Tensor, Tensor], Tensor]


def _documents(tokens: int, device: torch.device) -> Rule:
    document = torch.arange(tokens, dtype=torch.int32, device=device) // DOCUMENT
    return lambda b, h, query, key: (document[query] == document[key]) & (key <= query)


def _prefix_lm(tokens: int, device: torch.device) -> Rule:
    return lambda b, h, query, key: (key < PREFIX) | (key <= query)


def _sliding_with_sinks(tokens: int, device: torch.device) -> Rule:
    return lambda b, h, query, key: ((key < SINK_TOKENS) | (key > query - WINDOW)) & (key <= query)


def _random(block: int, share: float, tokens: int, device: torch.device) -> Rule:
    """The diagonal is kept too, so that every query sees a key."""
    blocks, seeded = -(-tokens // block), torch.Generator().manual_seed(0)
    kept = (torch.rand(blocks, blocks, generator=seeded) < share).fill_diagonal_(True).to(device)
    return lambda b, h, query, key: kept[query // block, key // block]


PATTERNS = {
    "documents": _documents,
    "prefix_lm": _prefix_lm,
    "sliding_with_sinks": _sliding_with_sinks,
    "random_blocks": functools.partial(_random, 128, 0.25),
    "dense_random": functools.partial(_random, 1, 0.5),
}


@dataclass(frozen=True)
class Masked:
    """Inputs are q, K, V and the mask in both its forms, under the names of our arguments."""

    pattern: str
    unmasked: Attention

    def rule(self, device: torch.device) -> Rule:
        return PATTERNS[self.pattern](self.unmasked.keys, device)

    def mask(self, device: torch.device) -> Tensor:
        positions = torch.arange(self.unmasked.keys, device=device)
        return self.rule(device)(None, None, positions[:, None], positions)

    @functools.cached_property
    def flops(self) -> int:
        """Of the visible pairs alone."""
        mask = self.mask(torch.device("cpu"))
        return self.unmasked.flops * int(mask.count_nonzero()) // mask.numel()

    @property
    def bytes(self) -> int:
        return self.unmasked.bytes

    def inputs(self, pool) -> tuple:
        """Each call has its own masks, so that they are as cold in L2 as its K and V."""
        masks = {name: mask.clone() for name, mask in _forms(self, pool.device).items()}
        return *self.unmasked.inputs(pool)[:3], masks

    def error(self, inputs: tuple, call: Call) -> float:
        """The largest of some rows' own, since rows that see few keys would dominate a sum."""
        (q, k, v, masks), result = inputs, call()
        rows = torch.linspace(0, len(q) - 1, _CHECKED_ROWS, device=q.device).long()
        expected, _ = reference.attention(q[rows], k, v, custom_mask=masks["custom_mask"][rows])
        return torch.tensor([*map(relative_error, result[rows], expected)]).max().item()


@functools.lru_cache(maxsize=1)
def _forms(problem: Masked, device: torch.device) -> dict[str, Tensor]:
    mask = problem.mask(device)
    bits = F.pad(mask.flatten().view(torch.uint8), (0, -mask.numel() % 8)).view(-1, 8)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    return {"custom_mask": mask, "packed_custom_mask": (bits << shifts).sum(1, dtype=torch.uint8)}
