"""`python -m flashinfer_lite` and its commands."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from flashinfer_lite import jit
from flashinfer_lite.__main__ import main
from flashinfer_lite.jit import cache, prebuild, recipes


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    jit.binding()  # From the usual cache, to save building it again.
    monkeypatch.setenv(cache.DIR_VARIABLE, str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def listed(capsys, options):
    main(["build", "--list", *options.split()])
    return capsys.readouterr().out.split()


def test_main_job_reports_error_and_time(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = subprocess.run(
        [sys.executable, "-m", "flashinfer_lite", "--tokens", "96", "--context", "300"],
        cwd=recipes.source_dir().parent,
        env={**os.environ, **hidden},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert all(line.startswith("flashinfer_lite: ") for line in result.stderr.splitlines())
    assert ("running the PyTorch reference on CPU tensors" in result.stdout) == (device == "cpu")
    for operator, size in [("decode", 300), ("prefill", 96), ("rmsnorm", 96)]:
        row = re.search(rf"^{operator} +{size} .*", result.stdout, re.MULTILINE)[0]
        error, rounding, time = (float(cell.replace(",", "")) for cell in row.split()[-3:])
        # Attention rounds twice: the softmax weights, and the result.
        assert 0 < rounding <= error <= 3 * rounding and time > 0


def test_build_fills_the_cache_once(empty_cache, capsys):
    command = ["build", "--arch", "80", "90", "--operators", "merge", "--dtype", "float16"]
    main(command)
    out, err = capsys.readouterr()
    assert f"2 kernel libraries are in {empty_cache}" in out and err.count("building") == 2
    main(command)
    for variant in prebuild.Selection([80, 90], ["merge"], ["float16"]).variants():
        assert jit.kernel_library(*variant).startswith(str(empty_cache))
    assert capsys.readouterr().err == ""
    main(["info"])
    assert re.search(r"^libraries +2 ", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    "options, part",
    [
        ("--arch 90 120", "_sm120"),
        ("--dtype float16 bfloat16", "_bf16"),
        ("--head-dim 128 192/128", "_d192_v128"),
        ("--kv-dtype same float8_e5m2", "_e5m2"),
        ("--weight-dtype same float32", "_f32"),
        ("--norm-out-dtype same float8_e4m3fn", "_e4m3"),
        ("--rope", "_rope"),
        ("--modifiers", "_modifiers|_padding|_sparse|_mask_tiles"),
    ],
)
def test_each_build_option_adds_its_libraries(empty_cache, capsys, options, part):
    plain = set(listed(capsys, "--arch 90 --dtype float16"))
    more = set(listed(capsys, f"--arch 90 --dtype float16 {options}"))
    assert plain < more and all(re.search(part, name) for name in more - plain)
    assert not empty_cache.exists()


LLAMA = {"torch_dtype": "bfloat16", "hidden_size": 2048, "num_attention_heads": 32}
DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FP8_CACHE = {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}


@pytest.mark.parametrize(
    "entries, flags, options",
    [
        ({}, "", ""),
        ({"head_dim": 128}, "", "--head-dim 128"),
        ({"head_dim": None, "torch_dtype": "float32"}, "", "--dtype float16 bfloat16"),
        ({"dtype": "float16"}, "", "--dtype float16"),
        ({"attn_logit_softcapping": 50.0}, "", "--modifiers"),
        ({"layer_norm_eps": 1e-5}, "", "--weight-dtype same float32"),
        (
            {"text_config": {"head_dim": 256, "global_head_dim": 512, "torch_dtype": None}},
            "",
            "--head-dim 256 512",
        ),
        (DEEPSEEK, "", f"--head-dim 192/128 --operators {' '.join(prebuild.OPERATORS)}"),
        (FP8_CACHE, "", "--kv-dtype same float8_e4m3fn --norm-out-dtype same float8_e4m3fn"),
        ({}, "--kv-dtype float8_e5m2 --rope", "--kv-dtype float8_e5m2 --rope"),
    ],
)
def test_a_models_config_stands_for_its_options(tmp_path, capsys, entries, flags, options):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | entries))
    operators = " ".join(name for name in prebuild.OPERATORS if name != "mla")
    plain = f"--arch 90 --dtype bfloat16 --head-dim 64 --operators {operators}"
    expected = set(listed(capsys, f"{plain} {options}"))
    assert expected > set(listed(capsys, "--arch 90 --operators sampling --dtype float32"))
    for model in tmp_path, tmp_path / "config.json":
        assert set(listed(capsys, f"--arch 90 --model {model} {flags}")) == expected


@pytest.mark.parametrize(
    "text, reason",
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "'list'"),
        ("{}", "its hidden_size is None"),
        ('{"head_dim": "128"}', "its head_dim is '128'"),
    ],
)
def test_a_file_that_describes_no_model(tmp_path, text, reason):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit, match=f"expected a decoder's config.json .*{reason}"):
        main(["build", "--arch", "90", "--model", str(tmp_path)])


def test_fp8_queries_add_only_libraries_that_take_them(capsys):
    names = listed(capsys, "--arch 90 --dtype float8_e4m3fn --kv-dtype float8_e5m2")
    needed = prebuild.Selection([90], ["attention", "batch"], ["float8_e4m3fn"]).variants()
    expected = [f"{name}_sm{arch}" for name, _, _, arch in needed]
    # fp8 keys may be stored as they are, and the other two serve every type.
    assert sorted(names) == sorted([*expected, "append_e4m3_sm90a", "packbits_sm90a", "page_sm90a"])
    assert {"sm90_attention_e4m3_d128_sm90a", "attention_prepass_e4m3_d128_sm90a"} <= set(names)


def test_build_for_a_gpu_newer_than_nvcc_serves_that_gpu(empty_cache, monkeypatch):
    main(["build", "--arch", "199", "--operators", "merge", "--dtype", "float16"])
    monkeypatch.setenv("CXX", "absent++")
    (variant,) = prebuild.Selection([199], ["merge"], ["float16"]).variants()
    assert jit.kernel_library(*variant).startswith(str(empty_cache))


def test_spellings_of_an_architecture(capsys):
    assert listed(capsys, "--arch 9.0 90a sm_90 sm90a") == listed(capsys, "--arch 90")
    assert listed(capsys, "--arch 12.0") == listed(capsys, "--arch 120")


@pytest.mark.parametrize(
    "command, message",
    [
        ("build --arch 75", "'75' is not 80 or later"),
        ("build --arch hopper", "'hopper' is not 80 or later"),
        ("build --arch 90 --head-dim 128 100", "head dim 100"),
        ("build --arch 90 --dtype float16 half", "'half'"),
        ("build --arch 90 --dtype float8_e5m2 --operators norm", "float8_e5m2"),
        ("build --arch 90 --jobs 0", "'0' is not a positive"),
        ("build", "no GPU is visible"),
        ("--tokens -3", "'-3' is not a positive"),
    ],
)
def test_bad_commands_fail_before_building(empty_cache, monkeypatch, capsys, command, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit) as failure:
        main(command.split())
    assert failure.value.code and message in f"{failure.value.code}{capsys.readouterr().err}"
    assert not empty_cache.exists()


def test_without_a_compiler_info_works_and_build_says_why_not(empty_cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "absent++")
    main(["info"])
    out = capsys.readouterr().out
    assert re.search(r"^C\+\+ compiler +missing.*'absent\+\+'", out, re.MULTILINE)
    assert str(empty_cache) in out and torch.__version__ in out and "not built yet" in out
    assert not empty_cache.exists()
    with pytest.raises(SystemExit, match=r"'absent\+\+' was not found"):
        main(["build", "--arch", "90"])
