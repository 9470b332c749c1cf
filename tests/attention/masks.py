"""Masks that models use, whose tiles are empty, full or partly visible in different patterns.

Each takes the queries' positions as a column and the keys' as a row, and gives bools.
"""

import torch


def documents(p, j):
    return (p // 300 == j // 300) & (j <= p)


def prefix_lm(p, j):
    return (j < 270) | (j <= p)


def sliding_with_sinks(p, j):
    return (j <= p) & ((j < 4) | (j >= p - 200))


def random_blocks(size, density):
    def mask(p, j):
        blocks = torch.rand(len(p) // size + 1, len(j) // size + 1) < density
        return blocks[torch.arange(len(p))[:, None] // size, j // size]

    return mask


def random_elements(density):
    return lambda p, j: torch.rand(len(p), len(j)) < density


PATTERNS = {
    "documents": documents,
    "prefix-LM": prefix_lm,
    "sliding with sinks": sliding_with_sinks,
    "blocks of 128": random_blocks(128, 0.4),
    "blocks of 50": random_blocks(50, 0.2),
    "dense": random_elements(0.5),
    # One element decides whether a tile is empty, or whether it is full.
    "nearly empty": random_elements(1e-4),
    "nearly full": random_elements(1 - 1e-4),
    "empty rows": lambda p, j: (p // 70 % 2 == 0) & (j >= 0),
    "only the last key": lambda p, j: (j == len(j) - 1).repeat(len(p), 1),
    "empty": random_elements(0),
    "full": random_elements(1),
}


def mask_like(pattern, queries, keys):
    return PATTERNS[pattern](torch.arange(keys - queries, keys)[:, None], torch.arange(keys))


def any_mask(draw, queries, keys):
    return mask_like(draw.one_of("dense", draw.choice([*PATTERNS])), queries, keys)
