"""Continuous batching over a paged fp8 cache, with the decode step captured once as a CUDA graph.

Requests join and leave, lengths grow, pages are reused and the fp8 scales change. All of these live
in device tensors that the kernels read, so nothing is planned or captured again.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

import flashinfer_lite as flashinfer

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
SLOTS, PAGES, PAGE_SIZE, MOST_PAGES = 3, 25, 16, 8
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


@dataclass
class Request:
    """Random tensors stand in for what a model would project from each token."""

    q: Tensor  # [tokens to decode, heads, head dim]
    kv: Tensor  # [prompt and tokens to decode, 2, KV heads, head dim]
    outputs: list[Tensor] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    @property
    def cached(self) -> int:
        return len(self.kv) - len(self.q) + len(self.outputs)


class Engine:
    def __init__(self, device: str) -> None:
        with torch.device(device):
            self.cache = torch.zeros(PAGES, 2, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=FP8)
            self.scales = torch.full((2, 1, 1), 1e-6)  # Of K and of V.
            self.block_tables = torch.zeros(SLOTS, MOST_PAGES, dtype=torch.int64)
            self.kv_lens = torch.zeros(SLOTS, dtype=torch.int64)  # 0 in an idle slot.
            self.q = torch.zeros(SLOTS, HEADS, HEAD_DIM, dtype=torch.float16)
            self.kv = torch.zeros(SLOTS, 2, KV_HEADS, HEAD_DIM, dtype=torch.float16)
            self.out = torch.empty_like(self.q)
        self.free_pages = list(range(1, PAGES))  # Idle slots write to page 0.
        self.running: dict[int, Request] = {}
        self.decode = self._decode
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._decode()
            self.decode = graph.replay

    def _store(self, kv: Tensor, pages: Tensor, positions: Tensor) -> None:
        quantized = (kv / self.scales).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        self.cache.view(torch.uint8)[pages, :, positions % PAGE_SIZE] = quantized.view(torch.uint8)

    def _decode(self) -> None:
        positions = (self.kv_lens - 1).clamp(min=0)
        pages = self.block_tables.gather(1, positions[:, None] // PAGE_SIZE)[:, 0]
        self._store(self.kv, pages, positions)
        flashinfer.batch_attention(
            self.q,
            self.cache,
            block_tables=self.block_tables,
            kv_lens=self.kv_lens,
            k_scale=self.scales[0],
            v_scale=self.scales[1],
            out=self.out,
        )

    def _grow(self, slot: int, length: int) -> None:
        pages = self.running[slot].pages
        while len(pages) * PAGE_SIZE < length:
            pages.append(self.free_pages.pop())
            self.block_tables[slot, len(pages) - 1].fill_(pages[-1])
        self.kv_lens[slot].fill_(length)

    def admit(self, request: Request) -> None:
        """Widens the scales until the prompt fits twice over, and caches it."""
        prompt = request.kv[: request.cached]
        needed = 2 * prompt.float().abs().amax((0, 2, 3)) / FP8_MAX
        scales = torch.maximum(self.scales, needed.log2().ceil().exp2()[:, None, None])
        self.cache.copy_(self.cache.float() * (self.scales / scales)[..., None])
        self.scales.copy_(scales)

        slot = min(set(range(SLOTS)) - self.running.keys())
        self.running[slot] = request
        self._grow(slot, len(prompt))
        positions = torch.arange(len(prompt), device=prompt.device)
        self._store(prompt, self.block_tables[slot][positions // PAGE_SIZE], positions)

    def step(self) -> None:
        """Decodes one token of each running request, and retires those that are done."""
        for slot, request in self.running.items():
            self.q[slot] = request.q[len(request.outputs)]
            self.kv[slot] = request.kv[request.cached]
            self._grow(slot, request.cached + 1)
        self.decode()
        for slot, request in list(self.running.items()):
            request.outputs.append(self.out[slot].clone())
            if len(request.outputs) == len(request.q):
                self.free_pages += self.running.pop(slot).pages
                self.block_tables[slot].zero_()
                self.kv_lens[slot].zero_()


def main(device: str) -> list[Request]:
    requests = []
    for index, (prompt, new) in enumerate([(40, 9), (5, 20), (90, 4), (16, 12), (63, 7), (30, 5)]):
        gain = 2.0**index  # Later requests have larger keys and values, and need wider scales.
        q = torch.randn(new, HEADS, HEAD_DIM, device=device) / gain
        kv = torch.randn(prompt + new, 2, KV_HEADS, HEAD_DIM, device=device) * gain
        requests.append(Request(q.half(), kv.half()))

    engine, waiting = Engine(device), requests.copy()
    while waiting or engine.running:
        if waiting and len(engine.running) < SLOTS:
            engine.admit(waiting.pop(0))
        engine.step()
    print(f"Decoded {sum(len(r.outputs) for r in requests)} tokens of {len(requests)} requests")
    return requests


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
