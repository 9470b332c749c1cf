"""What goes into each library, and so into its cache key. Nothing here needs a compiler."""

import functools
import hashlib
import platform
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

BINDING_MODULE = "flashinfer_lite_binding"

# Path relative to csrc/ -> content.
Sources = dict[str, bytes]


@dataclass(frozen=True)
class Recipe:
    name: str
    sources: Sources  # The compiler sees these files and no others of ours.
    units: tuple[str, ...]  # The sources that are compiled; the rest are headers.
    flags: tuple[str, ...]
    abi: tuple[str, ...]  # What must be the same in every process that loads the library.
    uses_cuda: bool
    arch: str | None = None  # A kernel library's GPU. The binding has none.

    @functools.cached_property
    def entry_name(self) -> str:
        """The cache entry's name. No path, time or compiler is in it, so a cache can be moved."""
        files = [(path, hashlib.sha256(text).digest()) for path, text in self.sources.items()]
        inputs = (sorted(files), self.units, self.flags, self.abi, platform.machine())
        return f"{self.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


def cuda_release() -> tuple[int, int]:
    """The CUDA release to build for: torch's, whose libcudart the libraries share."""
    major, minor = (torch.version.cuda or "13.0").split(".")[:2]
    return int(major), int(minor)


def source_dir() -> Path:
    """csrc/ lies inside an installed package, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def read_sources(root: Path) -> Sources:
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in sorted(root.rglob("[!.]*"))
        if path.suffix in (".h", ".hpp", ".cpp", ".cuh", ".cu")
    }


@functools.cache
def package_sources() -> Sources:
    """Read once, so that an upgrade under a live process cannot mix two versions' structs."""
    return read_sources(source_dir())


def kernel(sources: Sources, name: str, source: str, key: int, arch: str) -> Recipe:
    used = {
        path: text
        for path, text in sources.items()
        if path == source
        or (path.startswith(("kernels/", "device/", "core/")) and not path.endswith(".cu"))
    }
    flags = (
        "-std=c++20",
        "-O3",
        "--expt-relaxed-constexpr",
        f"-DFLASHINFER_LITE_VARIANT={key}ull",
        f"-gencode=arch=compute_{arch},code=sm_{arch}",
        "-Xptxas=-v",
    )
    abi = (f"libcudart.so.{cuda_release()[0]}",)
    return Recipe(f"{name}_sm{arch}", used, (source,), flags, abi, uses_cuda=True, arch=arch)


def binding(sources: Sources) -> Recipe:
    uses_cuda = torch.version.cuda is not None
    folders = ("bindings/", "plan/", "core/") + (("runtime/",) if uses_cuda else ())
    used = {path: text for path, text in sources.items() if path.startswith(folders)}
    units = tuple(path for path in used if path.endswith(".cpp"))
    flags = (
        "-std=c++20",
        "-O2",
        "-fvisibility=hidden",
        f"-DFLASHINFER_LITE_WITH_CUDA={int(uses_cuda)}",
    )
    abi = (
        str(torch.__version__),
        torch.version.git_version,
        str(torch.version.cuda),
        sysconfig.get_config_var("SOABI"),
    )
    return Recipe("binding", used, units, flags, abi, uses_cuda)
