"""100,000 calls over threads, streams and graphs: the bits of a serial run, and no leak."""

import gc
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.calls import CALLS
from tests.support.checking import bits
from tests.support.running import capture

THREADS, TOTAL_CALLS = 4, 100_000


def joined(parts):
    return torch.cat([words for part in parts for words in part])


def written_by(call):
    versions = {name: x._version for name, x in call.tensors.items()}
    call()
    return [name for name, x in call.tensors.items() if x._version > versions[name]]


def words_of(x):
    return x.view(-1).view(torch.int32) if x.nbytes % 4 == 0 else bits(x).view(-1).int()


class Client:
    """Makes every call on inputs and a stream of its own, eagerly and from a graph by turns."""

    def __init__(self):
        self.calls = {name: make("cuda").copy() for name, make in CALLS.items()}
        self.written = {name: written_by(call.copy()) for name, call in self.calls.items()}
        parts = self.call_each()
        self.sizes, self.serial = [sum(map(len, part)) for part in parts], joined(parts)
        self.graph, self.replayed = capture(lambda: joined(self.call_each()))
        self.stream = torch.cuda.Stream()
        self.wrong = torch.zeros_like(self.serial, dtype=torch.bool)

    def call_each(self):
        """Returns, for each call, the words of each tensor that it writes."""
        parts = []
        for name, call in self.calls.items():
            if {*self.written[name]} - {
                "out",
                "lse",
            }:  # A second call would see the first's result.
                call = call.copy()
            tensors = call.tensors
            results = call()[: -len(tensors)] or [tensors[n] for n in self.written[name]]
            parts.append([*map(words_of, results)])
        return parts

    def work(self, turns):
        with torch.cuda.stream(self.stream):
            for _ in range(turns):
                self.wrong |= joined(self.call_each()) != self.serial
                self.replayed.zero_()
                self.graph.replay()
                self.wrong |= self.replayed != self.serial

    def wrong_calls(self):
        parts = self.wrong.split(self.sizes)
        return [name for name, part in zip(self.calls, parts, strict=True) if part.any()]


def memory():
    torch.cuda.synchronize()
    gc.collect()
    return {
        "allocated on the device": torch.cuda.memory_stats()["requested_bytes.all.current"],
        "taken from the driver": -torch.cuda.mem_get_info()[0],
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
        "Python objects": sys.getallocatedblocks(),
    }


@pytest.mark.gpu
@pytest.mark.exclusive
def test_many_calls_at_once():
    clients = [Client() for _ in range(THREADS)]
    turns = -(-TOTAL_CALLS // (2 * len(CALLS) * THREADS))
    torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(Client.work, clients, [turns // 5] * THREADS))  # Fills caches and queues.
        before = memory()
        list(pool.map(Client.work, clients, [turns] * THREADS))
        growth = {name: size - before[name] for name, size in memory().items()}
    assert [client.wrong_calls() for client in clients] == [[]] * THREADS
    assert growth["allocated on the device"] <= 0 and growth["Python objects"] < 2 * turns, growth
    # These allocators grow in steps.
    assert growth["taken from the driver"] <= 64 << 20 and growth["resident"] <= 4 << 20, growth
