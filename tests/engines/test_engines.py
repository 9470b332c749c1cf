"""mini-sglang and nano-vllm run unedited on this library alone, where they are installed."""

import contextlib
import importlib.util
import io
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.problems import qwen3
from flashinfer_lite.__main__ import main
from tests.support.running import ROOT

# The widths are Qwen3-0.6B's, for which mini-sglang may have built its own kernels already.
SHAPE = qwen3.SHAPES["0.6B"] | {
    "num_hidden_layers": 2,
    "intermediate_size": 1024,
    "vocab_size": 3001,
    "tie_word_embeddings": False,
}
SAMPLINGS = [
    {"temperature": 0.8},
    {"temperature": 1.3, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.3},
    {"temperature": 1.0, "top_k": 50, "top_p": 0.5},
]


def needs(package, *backends):
    is_absent = importlib.util.find_spec(package) is None
    skip = pytest.mark.skipif(is_absent, reason=f"{package} is not installed")
    return [pytest.param(f"{package}{backend}", marks=skip) for backend in backends or [""]]


def random_checkpoint(folder):
    import transformers

    model = transformers.Qwen3ForCausalLM(qwen3.describe(folder, SHAPE)).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:  # This also sharpens attention, so that a wrong key shows in the logits.
            weight.uniform_(0.5, 2)
    model.bfloat16().save_pretrained(folder)


def rounds_of_requests():
    """Long prompts go in chunks, later rounds share their prefixes, and batches shrink unevenly."""

    def tokens(count):
        return torch.randint(SHAPE["vocab_size"], (count,)).tolist()

    first = [tokens(count) for count in (900, 37, 253, 1, 530)]
    rounds = [{"prompts": first, "new_tokens": [12, 4, 9, 7, 5], "sampling": {}}]
    for sampling in SAMPLINGS:
        prompts = [first[0][:600] + tokens(70), tokens(20), first[4][:300] + tokens(340)]
        rounds.append({"prompts": prompts, "new_tokens": [8, 5, 6], "sampling": sampling})
    return rounds


def serve(engine, folder, rounds):
    """An empty package hides a real one that is installed, so that nothing can come from it."""
    for package in filter(importlib.util.find_spec, ["flashinfer", "flash_attn"]):
        (folder / "empty" / package).mkdir(parents=True)
        (folder / "empty" / package / "__init__.py").touch()
    torch.save(rounds, folder / "rounds.pt")
    path = os.pathsep.join(filter(None, [str(folder / "empty"), os.environ.get("PYTHONPATH")]))
    # Compiling nano-vllm's own norms and RoPE would be most of the test's time.
    environment = os.environ | {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}
    launcher = [sys.executable, "-m", "flashinfer_lite", "run"]
    command = [*launcher, "-m", "tests.engines.drivers", engine, folder]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=600)
    return torch.load(folder / f"{engine}.pt")


def logits_of_transformers(folder, dtype, requests):
    """For each step of each (prompt, steps), given the tokens that the engine chose before it."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
    rows = []
    # cuDNN's attention builds a plan for each new length.
    backends = torch.nn.attention.SDPBackend
    with (
        torch.inference_mode(),
        torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.MATH]),
    ):
        for prompt, steps in requests:
            tokens = prompt + [step["token"] for step in steps if step["end"] >= len(prompt)]
            logits = model(torch.tensor([tokens], device=model.device)).logits[0]
            rows.append(logits[[step["end"] - 1 for step in steps]].float().cpu())
    return torch.cat(rows)


def check_tokens(steps, temperature=0, top_k=None, top_p=1):
    logits = torch.stack([step["logits"] for step in steps])
    chosen = logits.gather(1, torch.tensor([[step["token"]] for step in steps]))
    is_likelier = logits > chosen
    assert is_likelier.any() == (temperature > 0)
    if top_k:
        assert is_likelier.sum(1).max() < top_k
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        mass = ((logits / temperature).softmax(1) * is_likelier).sum(1)
        assert mass.max() < top_p + 1e-4


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("engine", [*needs("minisgl", "-fi", "-trtllm"), *needs("nanovllm")])
def test_an_unedited_engine_is_as_accurate_as_transformers(engine, tmp_path):
    random_checkpoint(tmp_path)
    rounds = rounds_of_requests()
    record = serve(engine, tmp_path, rounds)
    assert all(file.startswith(str(tmp_path)) for file in record["real_files"])

    requests = []
    for given, served in zip(rounds, record["rounds"], strict=True):
        requests += zip(given["prompts"], served, strict=True)
        counts = zip(given["prompts"], given["new_tokens"], strict=True)
        assert [steps[-1]["end"] for steps in served] == [len(p) + n - 1 for p, n in counts]
        if engine != "nanovllm":
            check_tokens([step for steps in served for step in steps], **given["sampling"])
    assert any(steps[0]["start"] >= 512 for _, steps in requests), "no prefix was hit"
    assert any(steps[1]["end"] < len(prompt) for prompt, steps in requests), "none was chunked"
    for prompt, steps in requests:
        assert all(step["in_graph"] == (step["end"] > len(prompt)) for step in steps)

    exact = logits_of_transformers(tmp_path, torch.float32, requests)
    theirs = (logits_of_transformers(tmp_path, torch.bfloat16, requests) - exact).norm(dim=1)
    logits = torch.stack([step["logits"] for _, steps in requests for step in steps])
    ours = (logits - exact).norm(dim=1)
    errors = [f"{x.norm() / exact.norm():.3%}, worst {x.max():.3g}" for x in (ours, theirs)]
    print(f"{engine}: logits err by {errors[0]}; transformers' by {errors[1]}")
    # Rounding differs by chance: a little over all steps, and more in the worst one.
    assert ours.norm() < 1.05 * theirs.norm() and ours.max() < 1.5 * theirs.max()

    with contextlib.redirect_stdout(io.StringIO()) as listed:
        main(["build", "--list", "--model", str(tmp_path)])
    prebuilt = {"binding", *listed.getvalue().split()}
    assert {"binding"} < set(record["libraries"]) <= prebuilt
