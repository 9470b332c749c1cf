"""One DeepSeek MLA layer that extends a cached prefix, and then decodes under a CUDA graph.

The host never learns how long a prefix is: positions, cache slots and attention all come from
`lengths` on the device. That holds in both forms of attention, so either can be captured.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import flashinfer_lite as flashinfer

HIDDEN, HEADS, NOPE, ROPE, LATENT, VALUE = 1024, 16, 128, 64, 512, 128
REQUESTS, PAGES_EACH, PAGE_SIZE = 2, 3, 64
SM_SCALE = (NOPE + ROPE) ** -0.5
DTYPE = torch.bfloat16


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE on `[requests, tokens, heads, ROPE]`."""
    frequencies = torch.logspace(0, -4, ROPE // 2 + 1, device=x.device)[:-1]
    angles = positions[..., None, None] * frequencies
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class MlaLayer:
    """Random weights, and the cache of a few requests."""

    def __init__(self, device: str) -> None:
        def weight(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=DTYPE, device=device) / shape[-1] ** 0.5

        self.to_q = weight(HEADS * (NOPE + ROPE), HIDDEN)
        self.to_latent = weight(LATENT + ROPE, HIDDEN)
        self.up_k, self.up_v = weight(HEADS, NOPE, LATENT), weight(HEADS, VALUE, LATENT)
        self.to_hidden = weight(HIDDEN, HEADS * VALUE)
        self.norm_weight = torch.ones(LATENT, dtype=DTYPE, device=device)

        pages = REQUESTS * PAGES_EACH
        self.cache = torch.zeros(pages, PAGE_SIZE, LATENT + ROPE, dtype=DTYPE, device=device)
        self.block_tables = torch.randperm(pages, device=device).view(REQUESTS, PAGES_EACH)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int64, device=device)

    def __call__(self, x: Tensor, attend: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Appends `x` `[requests, tokens, HIDDEN]` to the cache, and attends in the given form."""
        positions = self.lengths[:, None] + torch.arange(x.shape[1], device=x.device)
        ckv, kpe = (x @ self.to_latent.T).split([LATENT, ROPE], -1)
        ckv = flashinfer.rmsnorm(ckv, self.norm_weight)
        kpe = rotate(kpe[:, :, None], positions)[:, :, 0]
        pages = self.block_tables.gather(1, positions // PAGE_SIZE)
        self.cache[pages, positions % PAGE_SIZE] = torch.cat([ckv, kpe], -1)
        self.lengths += x.shape[1]

        q_nope, q_pe = (x @ self.to_q.T).unflatten(-1, (HEADS, -1)).split([NOPE, ROPE], -1)
        return attend(q_nope, rotate(q_pe, positions)).flatten(-2) @ self.to_hidden.T

    def expanded(self, q_nope: Tensor, q_pe: Tensor) -> Tensor:
        """Projects the cache up to keys and values for each head, which many queries pay back."""
        ckv, kpe = self.cache[self.block_tables].flatten(1, 2).split([LATENT, ROPE], -1)
        k_nope, v = (torch.einsum("bnc,hdc->bnhd", ckv, up) for up in (self.up_k, self.up_v))
        k = torch.cat([k_nope, kpe[:, :, None].expand(-1, -1, HEADS, -1)], -1)
        q = torch.cat([q_nope, q_pe], -1)
        return flashinfer.batch_attention(
            q, k, v, kv_lens=self.lengths, sm_scale=SM_SCALE, causal=True
        )

    def absorbed(self, q_nope: Tensor, q_pe: Tensor) -> Tensor:
        """Attends to the cache itself, with the projections moved to the queries and the output."""
        latent = flashinfer.mla_attention(
            torch.einsum("bmhd,hdc->bmhc", q_nope, self.up_k),
            q_pe,
            *self.cache.split([LATENT, ROPE], -1),
            block_tables=self.block_tables,
            kv_lens=self.lengths,
            sm_scale=SM_SCALE,
            causal=True,
        )
        return torch.einsum("bmhc,hdc->bmhd", latent, self.up_v)


def graphed(step: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[Tensor], Tensor]:
    """`step` as a CUDA graph, for inputs like `x`. On the CPU it stays as it is."""
    if not x.is_cuda:
        return step
    graph, static_x = torch.cuda.CUDAGraph(), x.clone()
    with torch.cuda.graph(graph):
        out = step(static_x)

    def replay(x: Tensor) -> Tensor:
        static_x.copy_(x)
        graph.replay()
        return out.clone()

    return replay


def main(device: str, extend_as: str = "expanded", decode_as: str = "absorbed") -> Tensor:
    layer = MlaLayer(device)
    hidden = torch.randn(REQUESTS, 144, HIDDEN, dtype=DTYPE, device=device)
    prefix, extension, tokens = hidden.split([96, 40, 8], 1)

    layer(prefix, layer.expanded)
    layer.lengths[1].fill_(21)  # The second request finds only this much of its prompt cached.
    outputs = [layer(extension, getattr(layer, extend_as))]
    decode = graphed(lambda x: layer(x, getattr(layer, decode_as)), tokens[:, :1])
    outputs += [decode(token) for token in tokens.split(1, 1)]
    print(f"Extended and decoded to lengths {layer.lengths.tolist()}")
    return torch.cat(outputs, 1)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
