"""`stand_in` and `python -m flashinfer_lite run`. Each test needs a Python process of its own."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest

from flashinfer_lite.__main__ import main
from tests.support.running import ROOT, run_python

pytestmark = pytest.mark.slow
without_real_packages = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ["flashinfer", "flash_attn"])),
    reason="a real flashinfer or flash_attn is installed",
)
REAL_FLASHINFER = {
    "__init__": """
        from . import gemm
        from .norm import rmsnorm, other_norm
        from .decode import fast_decode_plan
        __version__ = "0.1"
        def __getattr__(name):
            if name == "lazy":
                return "real"
            raise AttributeError(name)
    """,
    "norm": """
        print("norm loads")
        def rmsnorm(): return "real"
        def other_norm(): return rmsnorm()
    """,
    "decode": "def fast_decode_plan(): ...",
    "gemm": "from .norm import rmsnorm",
    "comm": "from .norm import other_norm",
    "page": "from .norm import rmsnorm as used",
}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return folder


def checks_pass(code, *folders):
    code = f"import importlib.util, sys, pytest, flashinfer_lite\n{textwrap.dedent(code)}"
    return run_python(code, PYTHONPATH=os.pathsep.join(map(str, folders)))


@without_real_packages
def test_alone_it_serves_every_public_name_and_says_what_it_lacks():
    checks_pass("""
        assert not any(map(importlib.util.find_spec, ["flashinfer", "flash_attn"]))
        flashinfer_lite.stand_in()
        flashinfer_lite.stand_in()
        assert "flashinfer" not in sys.modules and importlib.util.find_spec("flashinfer")

        from flashinfer.decode import trtllm_batch_decode_with_kv_cache as decode
        assert decode is flashinfer_lite.decode.trtllm_batch_decode_with_kv_cache
        import flashinfer, flashinfer.prefill as prefill
        assert flashinfer.prefill is prefill and flashinfer.__version__.startswith("0.7")
        for name in flashinfer_lite.__all__:
            ours = getattr(flashinfer_lite, name)
            assert getattr(flashinfer, name) is ours, name
            module = getattr(ours, "func", ours).__module__.replace("_lite", "")
            assert getattr(importlib.import_module(module), name) is ours, name
        assert flashinfer.fast_decode_plan is flashinfer_lite.decode.fast_decode_plan

        from flash_attn import flash_attn_func
        from flash_attn.flash_attn_interface import flash_attn_varlen_func
        assert flash_attn_func is flashinfer_lite.flash_attn.flash_attn_func
        assert flash_attn_varlen_func is flashinfer_lite.flash_attn.flash_attn_varlen_func

        for statement, error, name in [
            ("import flashinfer.gemm", ModuleNotFoundError, "flashinfer.gemm"),
            ("from flashinfer.jit.core import x", ImportError, "flashinfer.jit"),
            ("from flashinfer import mm_fp4", ImportError, "flashinfer.mm_fp4"),
            ("from flashinfer.norm import absent", ImportError, "flashinfer.norm.absent"),
            ("flashinfer.decode.torch", AttributeError, "flashinfer.decode.torch"),
            ("from flash_attn.bert_padding import x", ImportError, "flash_attn.bert_padding"),
        ]:
            with pytest.raises(error, match=f"flashinfer_lite stands in .* lacks {name};"):
                exec(statement)
        assert not hasattr(flashinfer, "gemm") and not importlib.util.find_spec("flashinfer.gemm")
        exec("from flashinfer import *; rmsnorm")
    """)


def test_a_real_package_keeps_its_other_names_and_its_own_calls(tmp_path):
    write(tmp_path / "flashinfer", REAL_FLASHINFER)
    write(tmp_path / "flash_attn", {"cute": "name = 'real'"})  # A namespace package.
    code = """
        flashinfer_lite.stand_in()
        import flashinfer.norm, flashinfer.comm, flashinfer.prefill, flash_attn.cute
        assert flashinfer.rmsnorm is flashinfer.norm.rmsnorm is flashinfer_lite.rmsnorm
        assert flashinfer.fast_decode_plan is flashinfer_lite.decode.fast_decode_plan
        assert flashinfer.prefill.trtllm_ragged_attention_deepseek
        assert flashinfer.__version__ == "0.1"
        assert flashinfer.other_norm() == flashinfer.comm.other_norm() == "real"
        assert flashinfer.gemm.rmsnorm() == flashinfer.lazy == flash_attn.cute.name == "real"
        assert flash_attn.flash_attn_func is flashinfer_lite.flash_attn.flash_attn_func
        import importlib.resources
        assert (importlib.resources.files("flashinfer") / "gemm.py").is_file()
        with pytest.raises(AttributeError, match="lacks flashinfer.absent"):
            flashinfer.absent
    """
    assert checks_pass(code, tmp_path) == ["norm loads"]


def test_it_shadows_nothing_unasked_and_refuses_to_come_too_late(tmp_path):
    write(tmp_path / "flashinfer", REAL_FLASHINFER)
    code = """
        from flashinfer import rmsnorm
        assert rmsnorm() == "real"
        with pytest.raises(RuntimeError, match="flashinfer is already imported"):
            flashinfer_lite.stand_in()
    """
    checks_pass(code, tmp_path)


PROGRAM = """
    import multiprocessing, os, sys

    def worker():
        from flashinfer.norm import rmsnorm
        print(rmsnorm.__module__, flush=True)

    if __name__ == "__main__":
        print(sys.argv[1:], "torch" in sys.modules, os.environ["CUSTOMISED"], flush=True)
        if sys.argv[-1] == "spawn":
            process = multiprocessing.get_context("spawn").Process(target=worker)
            process.start()
            process.join()
        else:
            print(type(sys.meta_path[0]).__module__)
        sys.exit(7)
"""


@pytest.mark.parametrize(
    "program, last",
    [(["my folder/serve.py"], "spawn"), (["-m", "serve"], "-h"), (["--", "serve"], "--")],
    ids=["script", "module", "command"],
)
def test_the_launcher_passes_on_arguments_and_status_and_reaches_workers(tmp_path, program, last):
    customise = "import os; os.environ['CUSTOMISED'] = 'yes'"
    folder = write(tmp_path / "my folder", {"serve": PROGRAM, "sitecustomize": customise})
    (folder / "serve").write_text(f"#!{sys.executable}\n{textwrap.dedent(PROGRAM)}")
    (folder / "serve").chmod(0o755)
    arguments = ["--tokens", "a b", last]
    paths = {"PYTHONPATH": f"{folder}:{ROOT}", "PATH": f"{folder}:{os.environ['PATH']}"}
    result = subprocess.run(
        [sys.executable, "-m", "flashinfer_lite", "run", *program, *arguments],
        cwd=tmp_path,
        env=os.environ | paths,
        capture_output=True,
        text=True,
    )
    module = "flashinfer_lite.norm" if last == "spawn" else "flashinfer_lite._stand_in"
    assert result.stdout.splitlines() == [f"{arguments} False yes", module], result.stderr
    assert result.returncode == 7


def test_the_call_reaches_child_processes(tmp_path):
    code = """
        import subprocess
        flashinfer_lite.stand_in()
        again = "import flashinfer_lite; flashinfer_lite.stand_in()"
        child = f"import flashinfer; {again}; print(flashinfer.rmsnorm is flashinfer_lite.rmsnorm)"
        subprocess.run([sys.executable, "-c", child])
    """
    assert checks_pass(code) == ["True"]


def test_the_launcher_without_a_program(monkeypatch, capsys):
    monkeypatch.setattr("flashinfer_lite.__main__.stand_in", lambda: None)
    for words, status in [([], 2), (["--help"], 0)]:
        with pytest.raises(SystemExit) as stop:
            main(["run", *words])
        assert stop.value.code == status and "-m MODULE" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="'absent-program'; expected a .py file"):
        main(["run", "absent-program"])
