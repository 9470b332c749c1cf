"""Makes `import flashinfer` and `import flash_attn` give this library. See docs/engines.md.

Each child process runs this file as Python starts, through _startup/sitecustomize.py. So it imports
neither torch nor the rest of the package until one of those two is asked for.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The packages that we stand in for, with the release whose signatures we follow.
_VERSIONS = {"flashinfer": "0.7.8", "flash_attn": "2.8.3"}
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def stand_in() -> None:
    """From now on `flashinfer` and `flash_attn` give this library, here and in child processes.

    Call it before anything imports them. If the real package is installed, it still serves the
    names that this library lacks. A second call does nothing.
    """
    if _FINDER not in sys.meta_path:
        for package in _VERSIONS.keys() & sys.modules.keys():
            raise RuntimeError(
                f"{package} is already imported, and its importers would keep its functions; "
                "expected stand_in() before that, or `python -m flashinfer_lite run`"
            )
        sys.meta_path.insert(0, _FINDER)
    folders = [folder for folder in [os.environ.get("PYTHONPATH")] if folder]
    if not folders or folders[0].split(os.pathsep)[0] != _STARTUP_FOLDER:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *folders])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _VERSIONS:
            others = (finder for finder in sys.meta_path if finder is not self)
            real = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
            spec = real or ModuleSpec(name, None, is_package=True)
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
            return spec
        # Python also comes here for `from flashinfer.decode import absent`, as an overlay is a
        # package. `importlib.util.find_spec` is how programs probe, and must answer None.
        is_absent = path == [] and name.partition(".")[0] in _VERSIONS
        if is_absent and sys._getframe(2).f_code is not importlib.util.find_spec.__code__:
            raise ModuleNotFoundError(_lacking(name))
        return None


class _Loader:
    """Loads the real package if there is one, and then puts overlays in its modules' places."""

    def __init__(self, real_loader: Any) -> None:
        self._real_loader = real_loader

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, package: ModuleType) -> None:
        assert package.__spec__ is not None
        ours = _our_names(package.__name__)
        if self._real_loader is None:
            vars(package)["__version__"] = f"{_VERSIONS[package.__name__]}+lite"
        else:
            package.__loader__ = package.__spec__.loader = self._real_loader
            self._real_loader.exec_module(package)
        # All real modules load before any is replaced, so that they go on calling each other.
        overlays = {name: _overlay(_real_or_empty(name), names) for name, names in ours.items()}
        sys.modules.update(overlays)
        for name in overlays.keys() - {package.__name__}:
            attribute = name.rpartition(".")[2]
            if attribute not in ours[package.__name__]:
                setattr(overlays[package.__name__], attribute, overlays[name])


def _our_names(package: str) -> dict[str, dict[str, Any]]:
    """For each module of `package` that we serve, our functions and classes by name."""
    import pkgutil

    library = importlib.import_module("flashinfer_lite")

    def public_names(submodule: str) -> dict[str, Any]:
        module = importlib.import_module(f"flashinfer_lite.{submodule}")
        exported = {*library.__all__, *getattr(module, "__all__", ())}
        return {
            name: value
            for name, value in vars(module).items()
            if name in exported
            or (not name.startswith("_") and getattr(value, "__module__", "") == module.__name__)
        }

    if package == "flash_attn":
        return dict.fromkeys([package, f"{package}.flash_attn_interface"], public_names(package))
    # Subpackages are left out: FlashInfer's `jit` and `testing` serve its own kernels.
    modules = {
        f"{package}.{name}": public_names(name)
        for _, name, is_package in pkgutil.iter_modules(library.__path__)
        if not (is_package or name.startswith("_") or name in _VERSIONS)
    }
    return {package: {n: x for names in modules.values() for n, x in names.items()}} | modules


def _real_or_empty(name: str) -> ModuleType:
    if name in sys.modules or importlib.util.find_spec(name):
        return importlib.import_module(name)
    return importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))


def _overlay(real: ModuleType, ours: dict[str, Any]) -> ModuleType:
    """A copy of `real` with our names. Its own functions keep the globals that they had."""

    def look_up(name: str) -> Any:
        try:
            return getattr(real, name)
        except AttributeError as error:
            raise AttributeError(_lacking(f"{real.__name__}.{name}")) from error

    overlay = ModuleType(real.__name__)
    vars(overlay).update(vars(real), **ours, __getattr__=look_up)
    return overlay


def _lacking(name: str) -> str:
    package = name.partition(".")[0]
    return (
        f"flashinfer_lite stands in for {package} and lacks {name}; "
        f"a real {package} that has it would serve it, if installed beside flashinfer_lite"
    )


_FINDER = _Finder()
