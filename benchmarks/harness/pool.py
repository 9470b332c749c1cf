"""Random tensors for every cell, as views of a few buffers that are filled once."""

import math

import torch

_ALIGNMENT = 512
_FILL_CHUNK = 1 << 27


class PoolExhausted(MemoryError):
    pass


class Pool:
    """Tensors taken between two rewinds do not overlap."""

    def __init__(self, device: torch.device, bytes_per_type: int) -> None:
        self.device, self._bytes = device, bytes_per_type
        self._buffers: dict[tuple, torch.Tensor] = {}
        self._used: dict[tuple, int] = {}

    def take(self, shape: tuple, dtype: torch.dtype, written: bool = False) -> torch.Tensor:
        """Standard normal values, or uniform bytes. Only a `written` tensor may be changed."""
        key, count = (dtype, written), math.prod(shape)
        start = self._used.get(key, 0)
        if (start + count) * dtype.itemsize > self._bytes:
            raise PoolExhausted(f"the inputs exceed the {self._bytes >> 20} MiB kept for each type")
        if key not in self._buffers:
            self._buffers[key] = self._random(dtype)
        self._used[key] = start + count + -count % _ALIGNMENT
        return self._buffers[key][start : start + count].view(shape)

    def input_sets(self, problem, most: int) -> list[tuple]:
        """Rewinds, and takes as many separate sets of inputs as fit, up to `most`."""
        self._used.clear()
        sets = [problem.inputs(self)]
        try:
            while len(sets) < most:
                sets.append(problem.inputs(self))
        except PoolExhausted:
            pass
        return sets

    def _random(self, dtype: torch.dtype) -> torch.Tensor:
        buffer = torch.empty(self._bytes // dtype.itemsize, dtype=dtype, device=self.device)
        for chunk in buffer.split(_FILL_CHUNK):
            if dtype == torch.uint8:
                chunk.random_(0, 256)
            else:
                chunk.copy_(torch.randn(len(chunk), device=self.device))
        return buffer
