"""The sanitizers' program runs, and leaves out no kernel."""

import re

import pytest
import torch

from flashinfer_lite.jit import recipes
from tests.kernel_paths import run
from tests.support.calls import SANITIZER_CALLS


@pytest.mark.parametrize("name", SANITIZER_CALLS)
def test_each_path_runs(device, name):
    assert not run(name, device)[0].float().isnan().any()


@pytest.mark.gpu
@pytest.mark.exclusive  # By then the tests above have built the kernels.
def test_the_paths_launch_every_kernel():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper runs every kernel")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for name in SANITIZER_CALLS:
            run(name, "cuda")
        torch.cuda.synchronize()
    launched = {event.name for event in profile.events() if "flashinfer_lite" in event.name}

    def instances(kernel):
        return sum(f"::{kernel}(" in name or f"::{kernel}<" in name for name in launched)

    source = "".join(path.read_text() for path in recipes.source_dir().rglob("*.cu*"))
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source, re.S)
    assert kernels and not [kernel for kernel in kernels if not instances(kernel)], launched
    assert instances("merge_states") == instances("attention_combine_batch") == 2, launched
    for path in "RowInRegisters", "RowInCluster", "VectorLoop", "UnalignedLoop", "ScalarLoop":
        assert any("::norm<" in name and path in name for name in launched), path
    for path in "OneHeadALane", "ManyHeadsALane", "LoopOverVectors", "LoopOverElements":
        assert any("::rope_append<" in name and path in name for name in launched), path
    assert instances("sampling") >= 2, launched
    assert instances("linear") == 16, launched
    assert instances("activation_and_mul") >= 5, launched
