"""The samples of the README and the manual run, and the API page covers every public function."""

import re

import pytest

import flashinfer_lite
from tests.support.running import ROOT, run_python

PAGE = ROOT / "docs" / "api.md"


@pytest.mark.parametrize(
    "page, result",
    [
        ("README.md", "token"),
        ("docs/api.md", "merged"),
        ("docs/serving.md", "direct"),
        ("docs/prefixes.md", "shared"),
        ("docs/sparse.md", "blocked"),
        ("docs/invariance.md", "decoded"),
        ("docs/mla.md", "wrapped"),
        ("docs/layer.md", "packed"),
        ("docs/sampling.md", "chains"),
        ("docs/flash_attn.md", "step"),
        ("docs/integration.md", "tokens"),
    ],
)
def test_the_samples_run(device, page, result, monkeypatch, tmp_path):
    text = (ROOT / page).read_text(encoding="utf-8")
    samples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    script = "\n".join(samples).replace("torch.cuda.is_available()", str(device == "cuda"))
    if "import transformers" in script:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(compile(script, page, "exec"), variables)
    assert variables[result].device.type == device


def test_the_sample_of_standing_in_runs():
    text = (ROOT / "docs/engines.md").read_text(encoding="utf-8")
    (sample,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert run_python(f"{sample}print(rmsnorm.__module__)") == ["flashinfer_lite.norm"]


def test_every_function_is_listed():
    text = PAGE.read_text(encoding="utf-8")
    assert [name for name in flashinfer_lite.__all__ if f"`{name}`" not in text] == []
