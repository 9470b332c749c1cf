"""transformers models give the logits of their own eager attention and norms.

The truth is the model in float32. We may be twice as far from it as the same model at 16 bits.
"""

import copy
from unittest.mock import Mock

import pytest
import torch
from checking import BF16, F16, assert_no_faults, assert_same_bits, largest, mismatch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_every_call import no_waits, run_in_new_process
from torch import nn

from flashinfer_lite import batch_attention

# Importing takes seconds, which every xdist worker would pay while it collects.
pytestmark = pytest.mark.usefixtures("imports")
transformers = integration = None

WINDOW = 9
SIZES = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.1,  # So that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # No routing for rounding to flip.
MODELS = {
    "llama": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": WINDOW, "experts_implementation": "eager", **EXPERTS},
    "mistral": {"sliding_window": WINDOW},
    "llama4_text": {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64},
}


@pytest.fixture(scope="module")
def imports():
    global transformers, integration
    transformers = pytest.importorskip("transformers")
    from flashinfer_lite.integrations import transformers as integration

    with torch.no_grad():
        yield


def random_model(name, device="cpu", **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        if "norm" in key or "sinks" in key:
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if "norm" in key else 3)
    return model.eval().to(device)


def on_our_kernels(model, dtype=F16):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation(integration.register_attention())
    assert model.config._attn_implementation == integration.ATTENTION_NAME
    integration.swap_rmsnorm(model)
    return model


def assert_like_eager(model, run, dtype=F16):
    __tracebackhide__ = True
    truth, yardstick = run(model), run(copy.deepcopy(model).to(dtype))
    bound = 2 * largest(yardstick - truth)
    assert bound < 0.1 * largest(truth), "the test could not see a fault"
    assert_no_faults("ours", mismatch("logits", run(on_our_kernels(model, dtype)), truth, bound))


def padded_batch(device, length, left=(0, 3, 11), right=(0, 0, 0)):
    columns = torch.arange(length)
    mask = (columns >= torch.tensor(left)[:, None]) & (
        columns.flip(0) >= torch.tensor(right)[:, None]
    )
    return torch.randint(1, 99, mask.shape).to(device), mask.long().to(device)


def new_cache(model, kind):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=200)
    return transformers.DynamicCache(config=model.config)


def in_steps(ids, mask, steps, cache_kind):
    """Returns a function that feeds a model `steps` tokens at a time, for the real ones' logits."""

    def run(model):
        cache, logits, end = new_cache(model, cache_kind), [], 0
        for step in steps:
            end += step
            so_far = None if mask is None else mask[:, :end]
            logits.append(model(ids[:, end - step : end], so_far, past_key_values=cache).logits)
        return torch.cat(logits, 1) if mask is None else torch.cat(logits, 1)[mask.bool()]

    return run


@pytest.mark.parametrize("name", MODELS)
def test_left_padding_over_dynamic_and_static_caches(device, name):
    """The steps start inside the window, cross its edge, and go on with a long chunk."""
    model, steps = random_model(name, device), [5, 1, 1, 6, 1, 150, 1, 1]
    ids, mask = padded_batch(device, sum(steps))
    for cache_kind in "dynamic", "static":
        assert_like_eager(model, in_steps(ids, mask, steps, cache_kind))
        assert_like_eager(model, in_steps(ids, None, steps, cache_kind))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(st.sampled_from([1, 1, 2, 8, 9, 10]), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=2),
    st.sampled_from(["dynamic", "static"]),
)
def test_any_padding_at_the_ends_and_any_steps(steps, padding, cache_kind):
    torch.manual_seed(0)
    ids, mask = padded_batch("cpu", sum(steps), *zip((0, 0), *padding, strict=True))
    assert_like_eager(random_model("qwen3"), in_steps(ids, mask, steps, cache_kind))


def test_right_padding(device):
    ids, mask = padded_batch(device, 40, left=(0, 0, 5), right=(0, 17, 2))
    model = random_model("qwen3", device)
    assert_like_eager(model, lambda m: m(ids, mask, use_cache=False).logits[mask.bool()])


@pytest.mark.parametrize("name", ["llama", "gemma2", "mistral"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_generate(device, name, cache_kind, monkeypatch):
    """For a static cache it makes the masks itself: one, or one for each kind of layer."""
    monkeypatch.setattr(integration, "batch_attention", spy := Mock(wraps=batch_attention))
    ids, mask = padded_batch(device, 12)
    forced = torch.randint(1, 99, [20]).tolist()  # Or rounding could change the path.

    def run(model):
        output = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=4,
            cache_implementation=cache_kind,
            disable_compile=True,
            prefix_allowed_tokens_fn=lambda _, so_far: [forced[len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(output.logits)

    assert_like_eager(random_model(name, device), run)
    assert ["custom_mask" in call.kwargs for call in spy.call_args_list] == [False] * 8


def test_packed_sequences_and_a_bool_mask(device):
    model, ids = random_model("gemma2", device), padded_batch(device, 30)[0]
    positions = torch.cat([torch.arange(13), torch.arange(17)])[None].to(device)
    assert_like_eager(model, lambda m: m(ids, position_ids=positions, use_cache=False).logits)

    def run(model, keep):
        is_eager = model.config._attn_implementation == "eager"
        return model(ids, keep.to(model.dtype).log() if is_eager else keep).logits

    for batch in 1, 3:
        keep = ((torch.rand(batch, 1, 30, 30) < 0.5) | torch.eye(30, dtype=torch.bool)).to(device)
        assert_like_eager(model, lambda m, keep=keep: run(m, keep))


def test_encoders_with_and_without_a_mask(device):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 64, "initializer_range": 0.1, "attn_implementation": "eager"}
    ids, mask = padded_batch(device, 40, left=(0, 0, 5), right=(0, 17, 2))
    text = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes))
    assert_like_eager(text.eval().to(device), lambda m: m(ids, mask).last_hidden_state)
    vision = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=64, **sizes))
    image = torch.randn(2, 3, 64, 64, device=device)
    assert_like_eager(vision.eval().to(device), lambda m: m(image.to(m.dtype)).last_hidden_state)


def test_what_cannot_be_expressed_raises():
    model, (ids, mask) = on_our_kernels(random_model("llama")), padded_batch("cpu", 20)
    for bad in torch.zeros(3, 1, 20, 20, dtype=F16), torch.ones(3, 4, 20, 20, dtype=torch.bool):
        with pytest.raises(ValueError, match="attention_mask is torch.* of shape .*; expected"):
            model(ids, bad)
    with pytest.raises(ValueError, match="takes position_bias"):
        model(ids, position_bias=torch.zeros(20, 20))
    with pytest.raises(ValueError, match="output_attentions is True"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="dropout is 0.5"):
        on_our_kernels(random_model("llama", attention_dropout=0.5)).train()(ids)
    mask[1, 7] = 0
    with pytest.raises(RuntimeError, match="padding between real tokens"):
        model(ids, mask)
    ids, mask = padded_batch("cpu", 20, right=(0, 1, 0))
    with pytest.raises(RuntimeError, match="pad on the left"):
        model.generate(ids, attention_mask=mask, max_new_tokens=2)


@pytest.mark.gpu
def test_padding_between_tokens_fails_on_the_device():
    result = run_in_new_process("""
from flashinfer_lite.integrations.transformers import _mask
_mask(1, 3, 3, attention_mask=torch.tensor([[True, False, True]], device="cuda"), device="cuda")
torch.cuda.synchronize()
""")
    assert result.returncode != 0 and "padding between real tokens" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_a_step_never_waits_for_the_gpu(cache_kind):
    """This mode also refuses a copy from the host. The first step lets the cache allocate."""
    model, (ids, mask) = on_our_kernels(random_model("llama", "cuda")), padded_batch("cuda", 20)
    expected = in_steps(ids, mask, [12, 7, 1], cache_kind)(model)[-1]
    cache = new_cache(model, cache_kind)
    model(ids[:, :12], mask[:, :12], past_key_values=cache)
    with no_waits():
        model(ids[:, 12:19], mask[:, :19], past_key_values=cache)
        logits = model(ids[:, 19:], mask, past_key_values=cache).logits
    assert_same_bits(cache_kind, [logits[-1, -1]], [expected])


def test_a_compiled_step_over_a_static_cache(device):
    """On the GPU it is also a CUDA graph, whose replays must see the cache grow."""
    ids, mask = padded_batch(device, 200)
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}

    def run(model):
        cache, step = new_cache(model, "static"), model
        if model.config._attn_implementation != "eager":
            step = torch.compile(model, fullgraph=True, **how)
        model(ids[:, :12], mask, past_key_values=cache)
        tokens = [ids[:, i : i + 1].clone() for i in range(12, 16)]
        return torch.cat([step(t, mask, past_key_values=cache).logits.clone() for t in tokens])

    torch.compiler.reset()
    assert_like_eager(random_model("llama", device, num_hidden_layers=1), run)


@pytest.mark.parametrize("name, count", [("llama", 5), ("qwen3", 9), ("gemma2", 9)])
def test_every_norm_is_swapped_once_and_keeps_its_weight(name, count):
    model = random_model(name)
    before, generator = model.state_dict(keep_vars=True), torch.get_rng_state()
    assert [integration.swap_rmsnorm(model) for _ in range(2)] == [count, 0]
    assert torch.equal(torch.get_rng_state(), generator)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    twin, x = copy.deepcopy(model).half().model.norm, torch.randn(3, 128)
    twin.weight.fill_(-1 if name == "gemma2" else 0)
    assert not twin(x).any() and model.model.norm(x).all()
    assert integration.swap_rmsnorm(random_model(name, "meta")) == count


def test_other_norms_are_left_alone():
    def norm(forward):
        return type("OtherRMSNorm", (nn.RMSNorm,), {"forward": forward})(8, eps=1e-6)

    plain = nn.RMSNorm.forward
    others = [
        norm(lambda self, x, gate=None: plain(self, x)),
        norm(lambda self, x: plain(self, x - x.mean(-1, keepdim=True))),
        norm(lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight),
        norm(lambda self, x: plain(self, x.movedim(1, -1))),
        nn.RMSNorm(8, eps=1e-6, elementwise_affine=False),
        nn.RMSNorm([2, 8], eps=1e-6),
        nn.LayerNorm(8),
    ]
    assert [integration.swap_rmsnorm(module) for module in others] == [0] * len(others)
    assert integration.swap_rmsnorm(norm(plain)) == 1


@pytest.fixture(scope="module")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        options = {"attn_implementation": "eager", "dtype": torch.float32}
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} is out of reach: {str(error).splitlines()[0]}")


def test_real_weights(smollm):
    tokenizer, model = smollm
    prompts = ["The capital of France is", "Count with me: one, two, three, four, five,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    assert_like_eager(model, in_steps(ids, mask, [ids.shape[1] - 1, 1], "static"))
    answers = on_our_kernels(model, BF16).generate(**batch, max_new_tokens=1)[:, -1:]
    assert tokenizer.batch_decode(answers) == [" Paris", " six"]
