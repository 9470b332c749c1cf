"""Installing compiles nothing: it ships csrc/ inside the package, for the JIT."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCxxSources(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "flashinfer_lite")
        # setuptools reuses build/, where a source deleted since the last install would live on.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if not self.editable_mode:
            shutil.copytree("csrc", package / "csrc")


setup(cmdclass={"build_py": BuildWithCxxSources})
