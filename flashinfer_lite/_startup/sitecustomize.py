"""Python imports this as it starts. It stands in, and then runs the sitecustomize that it hid."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


def _load(spec: importlib.machinery.ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    # By its path, since importing the package would make every Python process wait for torch.
    _file = os.path.join(os.path.dirname(_folder), "_stand_in.py")
    _load(importlib.util.spec_from_file_location("flashinfer_lite._stand_in", _file)).stand_in()
    if _hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        _load(_hidden)
