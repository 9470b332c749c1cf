"""Random steps of an engine, over the attention layers of real models."""

import functools
import random
from dataclasses import dataclass, replace

from .attention import Attention
from .batch import Batch, Requests, between, decoding, lengths


def _layer(heads: int, kv_heads: int, head_dim: int = 128, **options) -> Attention:
    return Attention(0, None, heads, kv_heads, (head_dim, head_dim), **options)


# A "local" layer is one with a sliding window, in a model that also has others.
LAYERS = {
    "llama3-8b": _layer(32, 8),
    "llama3-70b-tp4": _layer(16, 2),
    "llama3.2-1b": _layer(32, 8, 64),
    "mistral-7b": _layer(32, 8, window=4095),
    "qwen2.5-7b": _layer(28, 4),
    "qwen3-0.6b": _layer(16, 8),
    "qwen3-235b": _layer(64, 4),
    "qwen3-next": _layer(16, 2, 256),
    "gemma3-12b-local": _layer(16, 8, 256, window=1023),
    "gemma3-27b-local": _layer(32, 16, window=1023),
    "gpt-oss": _layer(64, 8, 64, sinks=True),
    "gpt-oss-local": _layer(64, 8, 64, sinks=True, window=127),
}
# Bounds that keep a cell short. Keys outside a window count, since they take room.
_MOST_FLOPS, _MOST_BYTES = 4e11, 1 << 29


def _decode(seeded: random.Random, tokens: int = 1) -> Requests:
    cached = lengths(seeded, between(seeded, 1, 256), between(seeded, 200, 32000))
    return decoding(*(keys + tokens for keys in cached), tokens=tokens)


def _speculative(seeded: random.Random) -> Requests:
    return _decode(seeded, seeded.choice([2, 3, 4, 5, 8]))


def _prefill(seeded: random.Random, most_prompts: int = 16) -> Requests:
    """Half of the prompts continue from an earlier chunk or from a cached prefix."""
    new = lengths(seeded, between(seeded, 1, most_prompts), between(seeded, 32, 4096))
    keys = (tokens + seeded.choice([0, between(seeded, 200, 16000)]) for tokens in new)
    return Requests(tuple(keys), new)


def _mixed(seeded: random.Random) -> Requests:
    first, second = _decode(seeded), _prefill(seeded, 3)
    return Requests(first.keys + second.keys, first.queries + second.queries)


KINDS = {"decode": _decode, "speculative": _speculative, "prefill": _prefill, "mixed": _mixed}


@dataclass(frozen=True)
class Step:
    layer: str
    kind: str
    problem: Batch

    def __str__(self) -> str:
        requests, form = self.problem.requests, self.problem.form
        live, empty = sum(map(bool, requests.keys)), requests.keys.count(0)
        return (
            f"{self.layer} {form.kv_dtype or form.dtype} {self.kind}, "
            f"pages of {requests.page_size}, {live} requests + {empty} empty, "
            f"{sum(requests.queries)} queries, {sum(requests.keys)} keys up to {max(requests.keys)}"
        )


@functools.cache
def draw(seed: int, step: int) -> Step:
    seeded = random.Random(f"{seed} {step}")
    layer, kind = seeded.choice([*LAYERS]), seeded.choice([*KINDS, "decode"])
    form = LAYERS[layer]
    # Each head dim would need kernels of its own for fp8, so only the commonest has it.
    if form.head_dims[0] == 128 and seeded.random() < 0.4:
        form = replace(form, kv_dtype="e4m3")
    while True:
        requests = KINDS[kind](seeded)
        stored = Batch(requests, replace(form, window=-1)).bytes
        if stored <= _MOST_BYTES and Batch(requests, form).flops <= _MOST_FLOPS:
            break
    requests = replace(requests, page_size=seeded.choice([1, 16, 16, 64]))
    if seeded.random() < 0.3:
        requests = requests.padded(between(seeded, 1, 64))
    return Step(layer, kind, Batch(requests, form))
