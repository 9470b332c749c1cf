"""The cache: a folder for each library, named by its inputs, that appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from .errors import BuildError
from .recipes import Recipe

DIR_VARIABLE = "FLASHINFER_LITE_CACHE_DIR"
LIBRARY_FILE = "library.so"
LOG_FILE = "build.log"


def cache_dir() -> Path:
    """$FLASHINFER_LITE_CACHE_DIR, or else flashinfer_lite in the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get(DIR_VARIABLE) or os.path.join(user_cache, "flashinfer_lite")
    return Path(os.path.expanduser(chosen)).absolute()


def library_path(recipe: Recipe) -> Path:
    return cache_dir() / recipe.entry_name / LIBRARY_FILE


def library(recipe: Recipe) -> Path:
    """Return the path of the recipe's library. A hit takes no lock and writes nothing."""
    path = library_path(recipe)
    if not os.path.exists(path):
        with _lock(path.parent):
            if not os.path.exists(path):
                _build(recipe, path.parent)
    return path


@contextlib.contextmanager
def _lock(entry: Path) -> Iterator[None]:
    """Exclude other threads and processes. The kernel drops a flock when its owner dies."""
    locks = entry.parent / "locks"
    try:
        locks.mkdir(parents=True, exist_ok=True)
        file = open(locks / entry.name, "a")
    except OSError as error:
        raise BuildError(
            f"{entry.name} is not in the cache, and {entry.parent} cannot be written "
            f"({error.strerror}). Set {DIR_VARIABLE} to a writable folder, or prebuild the "
            "library with `python -m flashinfer_lite build`."
        ) from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not do: a child forked meanwhile keeps the file open.
            fcntl.flock(file, fcntl.LOCK_UN)


def _build(recipe: Recipe, entry: Path) -> None:
    from .compiler import compile_library  # Slow to import, and a hit does not need it.

    sys.stderr.write(f"flashinfer_lite: building {recipe.name} (once; cached in {entry.parent})\n")
    # A failed or killed build leaves this folder, with its log, for the next attempt to replace.
    staging = entry.with_name(f"{entry.name}.unfinished")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    content = compile_library(recipe, log=staging / LOG_FILE)
    with open(staging / LIBRARY_FILE, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could publish an empty library.
    shutil.rmtree(entry, ignore_errors=True)  # An entry whose library was deleted.
    staging.rename(entry)
