"""Runs a test that takes `device` or `target` on the CPU and on the GPU.

A `device` is "cpu" or "cuda". A `target` is "cpu" or one of the attention kernels, so `-k warp`
and `-k hopper` select a kernel. A test marked `gpu` has no CPU form.

The CPU path is the reference itself, so a CPU case shows only that its arguments reach it.
`on_cpu(queries=[3])` keeps the CPU cases with those values, and leaves the GPU all of them.

Each variant of a kernel is a build, so the GPU pairs head dims with types and options. A case
marked `full_cross` runs there only in the long sweep, and `full_cross(dim=[64])` marks those
with these values.
"""

import os
import tempfile
import threading
import zlib

import pytest
import torch

from flashinfer_lite import jit
from tests.support.sweeping import USUAL_CASES, is_long_sweep

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    about = "cases for each sweep test; more than the default also runs the full_cross cases"
    parser.addoption("--sweep-cases", type=int, default=USUAL_CASES, help=about)
    parser.addoption("--sweep-seed", type=int, default=0, help="chooses the cases of the sweeps")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    cases = sum(dict(report.user_properties).get("sweep cases", 0) for report in reports)
    if cases:
        terminalreporter.write_line(f"{cases} sweep cases passed")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_cpu(**values): the parameters that the CPU runs with")
    config.addinivalue_line("markers", "full_cross(**values): on a GPU, only in the long sweep")
    config.addinivalue_line("markers", "slow: builds kernels of its own or starts a process")
    # The slow tests come first, so xdist must not hand one worker a long run of them.
    config.option.maxschedchunk = config.getoption("maxschedchunk", None) or 2
    if not IS_WORKER:  # Workers inherit the variables.
        # A graph that an earlier run cached would be served without being compiled again.
        caches = tempfile.TemporaryDirectory(prefix="compile-caches-", ignore_cleanup_errors=True)
        config.add_cleanup(caches.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches.name, "inductor")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(caches.name, "triton")
        if config.getoption("numprocesses", None):
            # Every worker needs the binding, which can be built while they start and collect.
            threading.Thread(target=jit.binding).start()


def pytest_generate_tests(metafunc):
    on_cpu = [] if metafunc.definition.get_closest_marker("gpu") else ["cpu"]
    for argument, names in [("device", ["cuda"]), ("target", ["warp", "hopper"])]:
        if argument in metafunc.fixturenames:
            on_gpu = [pytest.param(name, marks=pytest.mark.gpu) for name in names]
            metafunc.parametrize(argument, on_cpu + on_gpu)


def is_wanted(item):
    def applies(marker):
        return all(item.callspec.params[name] in values for name, values in marker.kwargs.items())

    if not item.get_closest_marker("gpu"):
        return all(map(applies, item.iter_markers("on_cpu")))
    return is_long_sweep(item.config) or not any(map(applies, item.iter_markers("full_cross")))


def parallel_order(item):
    """Slow tests come first, so that no worker is left alone with one at the end.

    Neighbours in a file need the same kernel, and their workers would all wait for one build. A
    hash of the name spreads them out, in the same order for every worker.
    """
    is_slow = (
        item.get_closest_marker("slow")
        or "variant" in item.fixturenames
        or item.path.parent.name in ("jit", "manual", "pytorch", "wrappers")
    )
    return not is_slow, zlib.crc32(item.nodeid.encode())


@pytest.hookimpl(trylast=True)  # After pytest's own reordering.
def pytest_collection_modifyitems(items):
    items[:] = filter(is_wanted, items)
    if IS_WORKER:
        items.sort(key=parallel_order)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def seeded_and_isolated(request):
    torch.manual_seed(0)
    yield
    if not request.node.get_closest_marker("gpu"):
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # A fault ruins the CUDA context and would fail every later test. xdist replaces a worker
        # that dies, and names the test that it died in.
        if IS_WORKER:
            os._exit(1)
        request.session.shouldstop = f"{request.node.nodeid} ruined the CUDA context"
        raise
    if request.node.get_closest_marker("exclusive"):
        torch.cuda.empty_cache()
