"""What an install holds, and what importing it does."""

import importlib.metadata
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from flashinfer_lite import jit
from flashinfer_lite.jit import cache, recipes
from tests.support.calls import CALLS
from tests.support.checking import assert_same_bits
from tests.support.running import ROOT, lend_binding, run_python

NORMALISE = "print(flashinfer_lite.rmsnorm(torch.full((1, 2), 3.0), torch.ones(2), 0.0).tolist())"


def test_import_compiles_nothing_and_leaves_cuda_alone(tmp_path):
    code = """
import sys, torch
def forbid(event, arguments):
    assert event != "subprocess.Popen", arguments
sys.addaudithook(forbid)
torch.cuda.is_available = torch.cuda._lazy_init = None
import flashinfer_lite, flashinfer_lite.testing
hasattr(flashinfer_lite._native, "as_pickle_or_inspect_might_ask")
slow_imports = {"torch.utils.cpp_extension", "torch._dynamo", "transformers"}
print(torch.cuda.is_initialized(), slow_imports & sys.modules.keys())
"""
    assert run_python(code, **{cache.DIR_VARIABLE: str(tmp_path)}) == ["False set()"]
    assert not list(tmp_path.iterdir())


def test_wheel_made_from_the_sdist_ships_the_sources_and_runs(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "my site"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    backend = f"from setuptools import build_meta; print(build_meta.build_%s({str(tmp_path)!r}))"
    sdist = tmp_path / run_python(backend % "sdist", checkout, CXX="absent")[-1]
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    unpacked = tmp_path / sdist.name.removesuffix(".tar.gz")
    wheel = tmp_path / run_python(backend % "wheel", unpacked, CXX="absent")[-1]
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    (installed,) = importlib.metadata.distributions(path=[str(site)])
    required = {re.match(r"[\w-]+", line)[0] for line in installed.requires if "extra" not in line}
    assert {"filelock", "numpy"} <= required  # torch warns on import if NumPy is absent.

    package = site / "flashinfer_lite"
    assert recipes.read_sources(package / "csrc") == recipes.read_sources(checkout / "csrc")
    modules = (path.relative_to(checkout) for path in checkout.glob("flashinfer_lite/**/*.py"))
    plugin = Path("_flashinfer_lite_vllm.py")
    assert {path.relative_to(site) for path in site.rglob("*.py")} == {*modules, plugin}

    jit.binding()  # The installed copy has the same key, so it needs no compiler.
    code = "import torch, flashinfer_lite\nprint(flashinfer_lite.jit.recipes.source_dir())\n"
    output = run_python(code + NORMALISE, site, CXX="absent")
    assert output == [str(package / "csrc"), "[[1.0, 1.0]]"]


def test_binding_for_a_torch_without_cuda():
    code = "import torch, flashinfer_lite\ntorch.version.cuda = None\n"
    code += f"{NORMALISE}\nprint(flashinfer_lite.jit.binding().__file__)"
    result, library = run_python(code)
    assert result == "[[1.0, 1.0]]"
    assert b"libcudart" not in Path(library).read_bytes()


# By the operator of `build`, calls that its default options cover.
SERVED = {
    "attention": ["decode", "decode two kernels", "prefill", "prefill warp", "prefill hopper"],
    "batch": ["batch decode", "batch mixed", "batch warp"],
    "mla": ["mla decode", "mla mixed"],
    "norm": ["rmsnorm", "fused_add_rmsnorm", "layernorm"],
    "merge": ["merge_states"],
}


@pytest.mark.gpu
def test_a_cache_built_without_a_gpu_serves_read_only_without_a_compiler(tmp_path):
    built, moved = tmp_path / "built", tmp_path / "my kernels"
    lend_binding(built)
    arch = "{}{}".format(*torch.cuda.get_device_capability())
    command = ["build", "--arch", arch, "--dtype", "float16"]
    build = f"from flashinfer_lite.__main__ import main; main({command})"
    run_python(build, CUDA_VISIBLE_DEVICES="", **{cache.DIR_VARIABLE: str(built)})
    built.rename(moved)
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}  # Root could still write.

    names = [name for calls in SERVED.values() for name in calls]
    code = f"""
import sys, torch
from tests.support.calls import CALLS
torch.manual_seed(1)
torch.save([CALLS[name]("cuda").copy()() for name in {names}], {str(tmp_path / "results.pt")!r})
"""
    run_python(code, PATH="", CXX="absent", CUDA_HOME="absent", **{cache.DIR_VARIABLE: str(moved)})
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == before
    torch.manual_seed(1)
    for name, results in zip(names, torch.load(tmp_path / "results.pt"), strict=True):
        assert_same_bits(name, results, CALLS[name]("cuda").copy()())
