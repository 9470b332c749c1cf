"""Each peer gets the problem that we get. Stand-ins with their interfaces do the arithmetic."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import flashinfer_lite
from benchmarks import cascade, peers
from benchmarks.peers import (
    flash_attention_3,
    flash_mla,
    flashinfer,
    flashinfer_modules,
    floors,
    pytorch,
)
from benchmarks.problems.batch import TABLE_KEYS
from benchmarks.problems.norm import Norm
from flashinfer_lite import reference
from tests.bench.test_problems import (
    BATCHES,
    EXPANDED,
    FP8,
    LATENT,
    PLAIN,
    SHARED,
    WITH_OPTIONS,
    error_of,
)

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="the floors need nvcc on PATH")


class FlashAttention3:
    """Its schedule is what it was asked for, and a call checks that this describes the call."""

    @staticmethod
    def get_scheduler_metadata(**description):
        return description

    @staticmethod
    def flash_attn_varlen_func(q, k, v, fa_version, scheduler_metadata=None, **given):
        table, offsets = given.get("block_table"), given.get("cu_seqlens_k")
        lengths = offsets.diff() if table is None else given["seqused_k"]
        assert fa_version == 3 and q.dtype == k.dtype == v.dtype
        assert given["max_seqlen_k"] == (lengths.max() if table is None else TABLE_KEYS)
        assert given["max_seqlen_q"] == given["cu_seqlens_q"].diff().max()
        call = given | {
            "batch_size": len(lengths),
            "num_heads_q": q.shape[1],
            "num_heads_kv": k.shape[-2],
            "headdim": q.shape[2],
            "headdim_v": v.shape[-1],
            "cache_seqlens": lengths,
            "qkv_dtype": q.dtype,
            "page_size": None if table is None else k.shape[1],
        }
        for name, value in (scheduler_metadata or {}).items():
            assert torch.equal(value, call[name]) if torch.is_tensor(value) else value == call[name]
        if "q_v" in given:
            q, k = torch.cat([given["q_v"], q], -1), torch.cat([v, k], -1)
        scales = {f"{x}_scale": given[f"{x}_descale"][0] for x in "qkv" if "q_descale" in given}
        if scales:
            scales["q_scale"] = scales["q_scale"].repeat_interleave(q.shape[1] // k.shape[-2])
        return reference.batch_attention(
            *(q, k, v),
            q_indptr=given["cu_seqlens_q"],
            block_tables=table,
            kv_indptr=offsets,
            kv_lens=lengths,
            causal=given["causal"],
            window_left=given["window_size"][0],
            sm_scale=given.get("softmax_scale"),
            sinks=given.get("s_aux"),
            **scales,
        )[0]

    @classmethod
    def fixed_length(cls, q, k, v, is_causal, num_splits, **descales):
        out = cls.flash_attn_varlen_func(
            *(x.flatten(0, 1) for x in (q, k, v)),
            fa_version=3,
            cu_seqlens_q=q.shape[1] * torch.arange(len(q) + 1),
            cu_seqlens_k=k.shape[1] * torch.arange(len(k) + 1),
            max_seqlen_q=q.shape[1],
            max_seqlen_k=k.shape[1],
            causal=is_causal,
            window_size=(-1, -1),
            **descales,
        )
        return (out.unflatten(0, q.shape[:2]),)


class FlashMla:
    @staticmethod
    def get_mla_metadata():
        return object(), None

    @staticmethod
    def flash_mla_with_kvcache(q, cache, table, lengths, width, schedule, softmax_scale, causal):
        options = {"block_tables": table, "kv_lens": lengths, "sm_scale": softmax_scale}
        return reference.batch_attention(q, cache, cache[..., :width], causal=causal, **options)


class FlashInferMla:
    def __init__(self, workspace, backend):
        self.options = {}

    def plan(self, metadata, causal, sm_scale, **_):
        names = ("q_indptr", "kv_indptr", "page_indices", "kv_lens", "causal", "sm_scale")
        self.options = dict(zip(names, (*metadata, causal, sm_scale), strict=True))

    def run(self, query, kv_cache):
        return flashinfer_lite.mla_attention(*query, *kv_cache, **self.options)


@pytest.fixture
def stand_ins(monkeypatch):
    def flash(q, k, v, is_causal):
        mask = causal_lower_right(q.shape[2], k.shape[2]) if is_causal else None
        return (F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    metadata = SimpleNamespace(csr=lambda *tensors: tensors)
    mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=FlashInferMla, MLAPlanMetadata=metadata)
    library = SimpleNamespace(**vars(flashinfer_lite) | {"mla": mla})
    monkeypatch.setattr(flashinfer_modules, "load", lambda: library)
    monkeypatch.setattr(flash_attention_3, "load", lambda: FlashAttention3)
    monkeypatch.setattr(
        flash_attention_3, "load_fixed_length", lambda: FlashAttention3.fixed_length
    )
    monkeypatch.setattr(flash_mla, "load", lambda: FlashMla)
    monkeypatch.setattr(pytorch, "sdpa_kernel", lambda backend: torch.no_grad())
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention", flash)


@pytest.mark.parametrize(
    "contenders",
    [
        *map(peers.single, [*PLAIN, *WITH_OPTIONS, FP8]),
        *map(peers.batch, [*BATCHES, *EXPANDED]),
        *map(peers.absorbed, LATENT),
        cascade.paths(SHARED),
        *([flash_attention_3.fixed_batch(problem)] for problem in EXPANDED),
        [pytorch.sdpa(PLAIN[0]), pytorch.dense_batch(EXPANDED[0])],
        [pytorch.norm(Norm("rmsnorm", 3, 128, per_head=True))],
        [peer(Norm("fused_add_rmsnorm", 3, 96)) for peer in (pytorch.norm, flashinfer.norm)],
    ],
)
def test_peers_get_the_same_problem(contenders, stand_ins):
    errors = {peer.name: error_of(peer) for peer in contenders if not peer.skip_reason}
    assert errors and all(error < 0.01 for error in errors.values()), errors


@pytest.mark.parametrize("contenders", [*map(peers.single, PLAIN), *map(peers.absorbed, LATENT)])
def test_no_peer_is_left_out_of_a_plain_problem(contenders):
    assert not any(peer.skip_reason for peer in contenders)


def test_flashinfer_builds_each_module_once_with_only_the_masks_in_use(tmp_path, monkeypatch):
    builds = []

    def spec(*_):
        names = [f"kernel_mask_{mode}" for mode in range(4)] + ["a_ragged_kernel_mask_1", "host"]
        sources = [tmp_path / f"{name}.cu" for name in names]
        paths = {"sources": sources, "jit_library_path": tmp_path / "module.so"}
        return SimpleNamespace(name="module", extra_ldflags=None, **paths)

    def build_jit_specs(specs, skip_prebuilt):
        (only,) = specs
        builds.append([source.stem for source in only.sources])
        only.jit_library_path.touch()

    env = SimpleNamespace(FLASHINFER_AOT_DIR=tmp_path / "built")
    jit = SimpleNamespace(env=env, gen_single_prefill_module=spec, build_jit_specs=build_jit_specs)
    monkeypatch.setattr(flashinfer_modules, "load", lambda: SimpleNamespace(jit=jit))
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0")
    for mode in (1, 1, 2, 1):
        flashinfer_modules.build([flashinfer_modules.Module("fa2", mask_mode=mode)], 90)
    assert builds == [["kernel_mask_1", "host"], ["kernel_mask_1", "kernel_mask_2", "host"]]
    flashinfer_modules.build([flashinfer_modules.Module("fa2", mask_mode=1, ragged=True)], 90)
    assert builds[2:] == [["kernel_mask_1", "kernel_mask_2", "a_ragged_kernel_mask_1", "host"]]
    assert (tmp_path / "built/module/module.so").exists()


@needs_nvcc
def test_the_floors_compile_and_export_their_entry_points():
    library = floors.library_path(90)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    assert {"floor_stream", "floor_empty"} <= set(symbols)


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("words", [4, 4 * 257, 20_000_004])
def test_the_floors_touch_every_byte_once(words, persistent):
    source = torch.randint(0, 1 << 30, (words,), dtype=torch.int32, device="cuda")
    checksum, target = source.new_zeros(1), source.new_full((words + 4,), -1)
    floors.stream(source, persistent=persistent, checksum=checksum)
    assert checksum.item() % 2**32 == source.sum().item() % 2**32
    floors.stream(source, target, persistent=persistent)
    assert torch.equal(target[:words], source) and (target[words:] == -1).all()
