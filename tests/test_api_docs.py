"""The manual's API page: its samples run, and it covers every public function."""

import re
from pathlib import Path

import flashinfer_lite

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def test_the_samples_run(device):
    samples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    script = "\n".join(samples).replace("torch.cuda.is_available()", str(device == "cuda"))
    variables = {}
    exec(compile(script, PAGE, "exec"), variables)
    assert variables["merged"].device.type == device


def test_every_function_is_listed():
    text = PAGE.read_text(encoding="utf-8")
    assert [name for name in flashinfer_lite.__all__ if f"`{name}`" not in text] == []
