"""Every kernel family compiles for every supported generation. No GPU is needed."""

import ctypes
import re

import pytest
import torch

from flashinfer_lite import jit
from flashinfer_lite.jit import cache, prebuild, recipes

COMMON = [(80, "bfloat16"), (89, "float16"), (90, "float16"), (90, "bfloat16"), (120, "bfloat16")]
TUNED_HEAD_DIMS = [(64, 64), (128, 128), (256, 256), (192, 128)]
TUNED_ON_HOPPER = [(dtype, dims) for dtype in ("float16", "bfloat16") for dims in TUNED_HEAD_DIMS]
TUNED_ON_HOPPER += [("float8_e4m3fn", (128, 128))]


def ptxas_faults(log, most_spilled=0):
    """The kernels that spill registers, and the notes (mere "info") about serialised wgmma."""
    kernels = re.findall(r"properties for (\S+)\s.* (\d+) bytes spill stores, (\d+) bytes", log)
    assert kernels, f"ptxas's report is missing from:\n{log}"
    spills = [
        f"{name} spills {out} bytes"
        for name, out, back in kernels
        if max(int(out), int(back)) > most_spilled
    ]
    return spills + re.findall(r"\(C75\d\d\).*", log)


def build_logs(variants):
    assert variants
    libraries = prebuild.build(variants)
    if torch.version.cuda:  # Or there is no libcudart to load them with.
        assert all(hasattr(ctypes.CDLL(str(path)), "flashinfer_lite_kernels") for path in libraries)
    return {path.parent.name: path.with_name(cache.LOG_FILE).read_text() for path in libraries}


def build_faults(variants, most_spilled=0):
    logs = build_logs(variants)
    return [
        f"{name}: {fault}"
        for name, log in logs.items()
        for fault in ptxas_faults(log, most_spilled)
    ]


@pytest.mark.parametrize("operator", prebuild.OPERATORS)
@pytest.mark.parametrize("capability, dtype", COMMON)
def test_common_variants_compile_without_spills(capability, dtype, operator):
    variants = prebuild.Selection([capability], [operator], [dtype]).variants()
    if operator in ("rope", "activation") and (capability, dtype) != (90, "bfloat16"):
        # These have many libraries of one source, so the other targets share them out.
        variants = variants[COMMON.index((capability, dtype)) % 3 :: 3]
    elif operator == "sampling" and (capability, dtype) != (90, "bfloat16"):
        variants = [variants[3 * COMMON.index((capability, dtype)) % len(variants)]]
    # These two are held to few registers for their occupancy, and may spill a few values.
    assert not build_faults(variants, most_spilled=48 if operator in ("sampling", "rope") else 0)


def test_the_fused_store_to_fp8_compiles_without_spills():
    variants = prebuild.Selection(
        [90], ["rope"], ["bfloat16"], kv_dtypes=["float8_e4m3fn"]
    ).variants()
    assert not build_faults([v for v in variants if "table_f32_weight" in v[0]])


@pytest.mark.parametrize("dtype, head_dims", TUNED_ON_HOPPER, ids=str)
def test_tuned_hopper_variants_neither_spill_nor_serialise_wgmma(dtype, head_dims):
    variants = prebuild.Selection([90], ["attention"], [dtype], [head_dims]).variants()
    assert any(name.startswith("sm90") for name, *_ in variants)
    assert not build_faults([variant for variant in variants if not variant[0].startswith("sm80")])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_widening_does_not_serialise_wgmma(dtype):
    variants = prebuild.Selection([90], ["batch"], [dtype], kv_dtypes=["float8_e4m3fn"]).variants()
    widening = [variant for variant in variants if "widening" in variant[0]]
    assert not build_faults(widening, most_spilled=8)  # In the producers, which have 72 registers.


def test_following_a_masks_tile_lists_does_not_serialise_wgmma():
    variants = prebuild.Selection([90], ["batch"], ["bfloat16"], modifiers=True).variants()
    build_logs([variant for variant in variants if variant[0] == "attention_mask_tiles"])
    sparse = [variant for variant in variants if "d128_sparse" in variant[0]]
    assert not build_faults(sparse, most_spilled=48)


@pytest.mark.parametrize(
    "options",
    [
        # Operator, capability; types of q or input, KV, weight, out; head dims; RoPE, modifiers.
        ("attention", 80, "bfloat16", "float8_e4m3fn", "", "", 128, 128, True, True),
        ("attention", 89, "float16", "float16", "", "", 512, 512, False, False),
        ("attention", 90, "float16", "float8_e5m2", "", "", 192, 128, False, True),
        ("attention", 120, "float8_e5m2", "float8_e5m2", "", "", 16, 16, False, False),
        ("attention", 120, "float16", "float16", "", "", 72, 72, True, False),
        ("norm", 80, "bfloat16", "", "float32", "float8_e4m3fn", 0, 0, False, False),
        ("norm", 90, "float32", "", "float32", "float8_e5m2", 0, 0, False, False),
        ("merge", 90, "float32", "", "", "", 0, 0, False, False),
    ],
    ids=lambda options: "-".join(str(option) for option in options if option),
)
def test_unusual_variants_compile(options):
    """The binding lists them, since a Selection with RoPE or modifiers has the plain ones too."""
    options = [options[2] if option == "" else option for option in options]
    logs = build_logs(set(jit.binding().list_libraries(*options, None)))
    assert all(f"for 'sm_{options[1]}" in log for log in logs.values())


def test_common_variants_reach_every_kernel_source():
    variants = prebuild.Selection([90], rope=True, modifiers=True).variants()
    reached = {source for _, source, _, _ in variants}
    assert reached == {path for path in recipes.package_sources() if path.endswith(".cu")}


def test_a_real_spill_and_a_wgmma_note_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.DIR_VARIABLE, str(tmp_path))
    source = b"""
        __global__ __maxnreg__(24) void crowded(volatile float* data) {
          float held[64];
          for (int i = 0; i < 64; ++i) held[i] = data[i];
          for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
        }
    """
    library = cache.library(recipes.kernel({"toy.cu": source}, "toy", "toy.cu", 0, "90a"))
    note = "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    log = library.with_name(cache.LOG_FILE).read_text() + f"ptxas info    : {note}\n"
    spill, noted = ptxas_faults(log)
    assert re.search(r"crowded\S* spills [1-9]", spill) and noted == note
