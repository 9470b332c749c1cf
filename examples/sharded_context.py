"""Attention over a context that is sharded over the ranks of `torch.distributed`.

Each rank attends to its own keys. Only the outputs and their log-sum-exps travel, whatever the
length of the context. This starts one NCCL rank on each GPU, or else two gloo ranks on the CPU.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import flashinfer_lite as flashinfer

QUERIES, KEYS_PER_RANK, HEADS, KV_HEADS, HEAD_DIM = 4, 4096, 32, 8, 128


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention of the newest tokens, which every rank has, over all ranks' k and v.

    The ranks hold the context in order, so only the last has keys that a query may not see.
    """
    is_last = dist.get_rank() == dist.get_world_size() - 1
    out, lse = flashinfer.single_prefill_with_kv_cache(q, k, v, causal=is_last, return_lse=True)
    merged, _ = flashinfer.merge_states(gather(out), gather(lse))
    return merged


def gather(x: Tensor) -> Tensor:
    """Every rank's `[tokens, ...]`, as a view `[tokens, ranks, ...]`."""
    parts = x.new_empty(dist.get_world_size(), *x.shape)
    dist.all_gather(list(parts), x)
    return parts.transpose(0, 1)


def inputs(rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, and this rank's keys and values."""
    seeded = torch.Generator()
    q = torch.randn(QUERIES, HEADS, HEAD_DIM, generator=seeded.manual_seed(0))
    k, v = torch.randn(2, KEYS_PER_RANK, KV_HEADS, HEAD_DIM, generator=seeded.manual_seed(1 + rank))
    return q.half(), k.half(), v.half()


def run_rank(rank: int, ranks: int, device: str, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")  # All are on this machine.
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    out = attend(*(x.to(device) for x in inputs(rank)))
    torch.save(out.cpu(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def main(device: str) -> list[Tensor]:
    """Returns each rank's result."""
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(run_rank, (ranks, device, folder), ranks)
        results = [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
    print(f"Attended to {ranks} x {KEYS_PER_RANK} keys, giving {list(results[0].shape)}")
    return results


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
