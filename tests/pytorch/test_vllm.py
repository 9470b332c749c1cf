"""vLLM's own attention layer, caches and metadata give the right output on our back end."""

import contextlib
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checking import BF16, F16, assert_no_faults, assert_same_bits, mismatch, roundoff
from tests.support.running import ROOT, capture, no_waits, run_python

HEADS, KV_HEADS, HEAD_SIZE, SCALE, LAYER = 4, 2, 128, 0.07, "model.layers.0.attn"
K_SCALE, V_SCALE = 2**-4, 2**-6  # Dividing by these is exact, so the cache's rounding is known.
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
REQUESTS, MOST_TOKENS, MOST_KEYS = 4, 96, 192  # The sizes of a graph, to which steps are padded.


@pytest.fixture(scope="module")
def backend():
    pytest.importorskip("vllm", minversion="0.36")
    from _flashinfer_lite_vllm import register

    with torch.no_grad():
        yield register().get_class()


class Runner:
    """Does what vLLM's model runner does around one layer, with buffers that a graph can keep."""

    def __init__(self, backend, device="cpu", dtype=F16, block_size=16, layout="LBNHC", **options):
        from vllm import config
        from vllm.model_executor.layers.attention import Attention
        from vllm.utils.torch_utils import set_default_torch_dtype
        from vllm.v1 import kv_cache_interface as caches

        self.device, self.dtype, self.block_size = device, dtype, block_size
        cache = config.CacheConfig(block_size=block_size, cache_dtype=options.pop("cache", "auto"))
        self.config = config.VllmConfig(
            cache_config=cache,
            device_config=config.DeviceConfig(device),
            additional_config=options.pop("settings", {}),
        )
        self.config.model_config = SimpleNamespace(dtype=dtype)  # A real one needs a checkpoint.
        with config.set_current_vllm_config(self.config), set_default_torch_dtype(dtype):
            self.layer = Attention(
                HEADS, HEAD_SIZE, SCALE, KV_HEADS, cache_config=cache, prefix=LAYER,
                attn_backend=backend, **options,
            ).to(device)  # fmt: skip
        self.options, self.history = options, [[] for _ in range(REQUESTS)]
        self.layer._k_scale.fill_(K_SCALE)
        self.layer._v_scale.fill_(V_SCALE)

        spec, layout = (
            self.layer.get_kv_cache_config(self.config).spec,
            caches.KVCacheLayout[layout],
        )
        blocks = REQUESTS * MOST_KEYS // block_size
        size = 2 * blocks * spec.page_size_bytes
        strides = caches.compute_layout_strides(spec, blocks, 2, layout)
        place = caches.KVCacheTensor(size, ["another", LAYER], *strides[:2])
        not_a_number = torch.full([size], -1, dtype=torch.int8, device=device)
        self.other_cache, self.layer.kv_cache = caches.create_kv_cache_views(
            not_a_number, spec, blocks, layout, place
        )
        self.builder = backend.get_builder_cls()(spec, [LAYER], self.config, torch.device(device))

        self.table = torch.randperm(blocks, dtype=torch.int32).view(REQUESTS, -1)
        self.offsets = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32, device=device)
        self.slots = torch.full([MOST_TOKENS], -1, device=device)
        width = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
        self.qkv = torch.zeros(MOST_TOKENS, width, dtype=dtype, device=device)

    def metadata(self, **options):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        batch = CommonAttentionMetadata(
            self.offsets, self.offsets.cpu(), self.lengths, REQUESTS, MOST_TOKENS, MOST_TOKENS,
            MOST_KEYS, self.table.to(self.device), self.slots, **options,
        )  # fmt: skip
        return self.builder.build(0, batch)

    def forward(self, metadata):
        from vllm.forward_context import set_forward_context

        inputs = self.qkv.split([n * HEAD_SIZE for n in (HEADS, KV_HEADS, KV_HEADS)], -1)
        with set_forward_context(metadata, self.config, slot_mapping={LAYER: self.slots}):
            return self.layer(*inputs)

    def share(self, blocks, requests):
        """As prefix hits do, starts these requests with the first one's leading blocks."""
        for request in requests:
            self.table[request, :blocks] = self.table[0, :blocks]
            self.history[request] = [torch.cat(self.history[0])[: blocks * self.block_size]]

    def schedule(self, counts):
        """Fills the buffers with each request's new tokens, and returns the output to expect."""
        qkv, slots, expected = torch.randn(self.qkv.shape).to(self.dtype), [], []
        for request, new in enumerate(qkv[: sum(counts)].split(counts)):
            self.history[request].append(new)
            tokens = torch.cat(self.history[request]).unflatten(-1, (-1, HEAD_SIZE))
            positions = torch.arange(len(tokens) - len(new), len(tokens))
            blocks = self.table[request, positions // self.block_size]
            slots.append(blocks * self.block_size + positions % self.block_size)
            expected.append(self.attend(tokens, positions))
        self.qkv.copy_(qkv)
        self.slots.fill_(-1)[: sum(counts)] = torch.cat(slots)
        self.offsets.copy_(torch.tensor([0, *counts]).cumsum(0))
        self.lengths.copy_(torch.tensor([sum(map(len, steps)) for steps in self.history]))
        return torch.cat([*expected, torch.zeros(MOST_TOKENS - sum(counts), HEADS * HEAD_SIZE)])

    def attend(self, tokens, positions):
        q, k, v = tokens.float().split([HEADS, KV_HEADS, KV_HEADS], 1)
        if fp8 := FP8.get(self.layer.kv_cache_dtype):
            scales = [x.cpu().view(-1, 1) for x in (self.layer._k_scale, self.layer._v_scale)]
            k, v = ((x / s).to(fp8).float() * s for x, s in zip([k, v], scales, strict=True))
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        logits = SCALE * torch.einsum("mhd,nhd->hmn", q[positions], k)
        if cap := self.options.get("logits_soft_cap"):
            logits = cap * torch.tanh(logits / cap)
        distances = positions[:, None] - torch.arange(len(k))
        if slopes := self.options.get("alibi_slopes"):
            logits -= torch.tensor(slopes)[:, None, None] * distances
        window = self.options.get("per_layer_sliding_window") or MOST_KEYS
        logits.masked_fill_((distances < 0) | (distances >= window), -torch.inf)
        sinks = self.options.get("sinks", torch.full([HEADS], -torch.inf)).cpu()
        column = sinks[:, None, None].expand(-1, len(positions), 1)
        weights = torch.cat([logits, column], -1).softmax(-1)[..., :-1]
        return torch.einsum("hmn,nhd->mhd", weights, v).flatten(1)

    def check(self, steps, run):
        """Rounding the weights and the output may each cost one rounding of the largest value."""
        for counts in steps:
            expected = self.schedule(counts)
            bound = 2 * roundoff(self.dtype) * self.qkv.abs().max().item()
            assert_no_faults(counts, mismatch("output", run().cpu(), expected, bound))
        assert (self.other_cache.view(torch.int8) == -1).all()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    steps=st.lists(
        st.lists(st.sampled_from([0, 1, 1, 3, 16, 23]), min_size=REQUESTS, max_size=REQUESTS),
        min_size=2,
        max_size=4,
    ),
    options=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from([F16, BF16]),
            "cache": st.sampled_from(["auto", *FP8]),
            "block_size": st.sampled_from([16, 32]),
            "layout": st.sampled_from(["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]),
            "per_layer_sliding_window": st.sampled_from([None, 1, 9]),
            "alibi_slopes": st.sampled_from([None, [0.5, 0.01, 0.2, 1.0]]),
            "logits_soft_cap": st.sampled_from([None, 0.8]),
        }
    ),
    has_sinks=st.booleans(),
)
def test_any_steps_over_any_cache(backend, steps, options, has_sinks):
    torch.manual_seed(0)
    sinks = {"sinks": torch.nn.Parameter(3 * torch.randn(HEADS))} if has_sinks else {}
    runner = Runner(backend, **options, **sinks)
    runner.check(steps, lambda: runner.forward(runner.metadata()))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_metadata_of_a_capture_serves_later_steps(backend, device, cache):
    sinks = torch.randn(HEADS, device=device)
    runner = Runner(backend, device, cache=cache, per_layer_sliding_window=40, sinks=sinks)
    metadata, steps = runner.metadata(), [[70, 1, 20, 0], [1, 1, 1, 0], [90, 1, 1, 3]]
    if device == "cpu":
        runner.check(steps, lambda: runner.forward(metadata))
        return
    runner.forward(metadata)
    with no_waits():
        runner.forward(metadata)
    graph, output = capture(lambda: runner.forward(metadata))
    runner.check(steps, lambda: graph.replay() or output)


def test_a_shared_prefix_is_found_on_the_device(backend, device, monkeypatch):
    monkeypatch.setattr("flashinfer_lite.integrations.vllm._FEWEST_SHARING_REQUESTS", REQUESTS)
    assert Runner(backend, device).builder._prefix_len is None
    runner, found = Runner(backend, device, settings={"flashinfer_lite_shared_prefix": True}), []

    def run():
        metadata = runner.metadata()
        with no_waits() if device == "cuda" else contextlib.nullcontext():
            runner.builder.update_draft_decode_metadata(metadata)
            output = runner.forward(metadata)
        found.append(int(metadata.shared_prefix_len))
        return output

    runner.check([[70, 0, 0, 0]], run)
    runner.share(4, [1])
    runner.share(3, [2])
    runner.check([[1, 5, 0, 0], [1, 1, 2, 0], [1, 1, 1, 20], [1, 1, 1, 1]], run)
    assert found == [0, 64, 48, 0, 0]


def test_batch_invariant_mode(backend, device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(backend, device)
    runner.schedule([70, 20, 0, 0])
    prefilled = runner.forward(runner.metadata())[69:70]
    runner.qkv[0], runner.slots[0] = runner.qkv[69], runner.slots[69]
    runner.slots[1:], runner.offsets[1:] = -1, 1
    assert runner.layer.impl.batch_invariant
    assert_same_bits("decoded", [runner.forward(runner.metadata())[:1]], [prefilled])


@pytest.mark.parametrize("cache", ["auto", *FP8])
def test_the_cache_holds_what_the_other_back_ends_would_write(backend, cache):
    """Connectors, and kernels that a model brings, read and write it too."""
    runner = Runner(backend, cache=cache)
    runner.schedule([1, 0, 0, 0])
    runner.forward(runner.metadata())
    k, v = runner.qkv[0].view(-1, HEAD_SIZE)[HEADS:].chunk(2)
    expected = torch.cat([k / K_SCALE, v / V_SCALE] if cache in FP8 else [k, v], -1)
    stored = runner.layer.kv_cache[runner.table[0, 0], :, 0]
    assert_same_bits(cache, [stored], [expected.to(FP8.get(cache, F16))])


def test_a_scale_for_each_head(backend):
    runner = Runner(backend, cache="fp8")
    runner.layer._k_scale = torch.tensor([K_SCALE, V_SCALE])
    runner.layer._v_scale = torch.tensor([V_SCALE, K_SCALE])
    runner.check([[20, 1, 0, 3], [1, 1, 5, 1]], lambda: runner.forward(runner.metadata()))


def test_keys_that_are_padded_beyond_the_slots(backend):
    runner = Runner(backend)
    expected = runner.schedule([5, 1, 0, 0])
    padded = runner.forward(runner.metadata())
    runner.layer.kv_cache.fill_(torch.nan)
    runner.slots = runner.slots[:6]
    assert expected.any() and torch.equal(runner.forward(runner.metadata()), padded)


def test_the_run_that_measures_memory_has_no_cache(backend):
    runner = Runner(backend)
    runner.schedule([5, 1, 0, 0])
    runner.layer.kv_cache = torch.tensor([])
    assert not runner.forward(None).any()


@pytest.mark.parametrize(
    "change, reason",
    [
        ({}, None),
        ({"kv_cache_dtype": "fp8", "has_sink": True, "has_sliding_window": True}, None),
        ({"head_size": 72, "kv_cache_dtype": "bfloat16", "block_size": 1}, None),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "multiple of 16"),
        ({"head_size": 320}, "head_size"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "float16"}, "expected fp8 or the model's"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"use_per_head_quant_scales": True}, None),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_batch_invariant": True}, None),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"capability": (7, 5)}, "compute capability"),
    ],
)
def test_vllm_refuses_what_is_lacking(backend, change, reason):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    options = {"head_size": 128, "dtype": BF16, "kv_cache_dtype": "auto", "block_size": 16} | change
    capability = DeviceCapability(*options.pop("capability", (9, 0)))
    reasons = backend.validate_configuration(
        device_capability=capability, **AttentionSelectorConfig(**options)._asdict()
    )
    assert [reason in text for text in reasons] == ([True] if reason else [])


def test_what_vllm_does_not_ask_about_raises(backend):
    with pytest.raises(ValueError, match="attn_type is encoder"):
        Runner(backend, attn_type="encoder")
    for causal in False, torch.ones(REQUESTS, dtype=torch.bool):
        with pytest.raises(ValueError, match="not causal"):
            Runner(backend).metadata(causal=causal)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")
def test_the_plug_in_imports_nothing_until_it_is_picked(backend):
    """A spawned engine gets the choice by pickle, before it has loaded any plug-in."""
    import tomllib
    from vllm.config import AttentionConfig

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (entry_point,) = project["entry-points"]["vllm.general_plugins"].values()
    choice = pickle.dumps(AttentionConfig(backend="flashinfer_lite"))
    printed = run_python(f"""
import pickle, pkgutil, sys
choice = pickle.loads({choice!r}).backend
assert choice is pkgutil.resolve_name({entry_point!r})()
assert "flashinfer_lite" not in sys.modules
print(choice.get_class().get_name())
""")
    assert printed[-1] == "FLASHINFER_LITE"
