"""transformers models give the logits of their own eager attention and norms.

The truth is the model in float32. We may be twice as far from it as the same model at 16 bits.
"""

import copy
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from flashinfer_lite import batch_attention
from tests.support.checking import BF16, F16, assert_no_faults, assert_same_bits, largest, mismatch
from tests.support.running import no_waits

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
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 99,
    "hidden_size_per_layer_input": 16,
    "initializer_range": 0.02,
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


@pytest.fixture(autouse=True)
def plain_sdpa():
    """SDPA's fused back ends disagree about a query that sees no key. This one gives it 0."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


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
    """Models take it by position, after `position_ids`, since its keyword differs by version."""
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
            logits.append(model(ids[:, end - step : end], so_far, None, cache).logits)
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
    st.lists(st.lists(st.integers(0, 40), max_size=4), min_size=1, max_size=2),
    st.sampled_from(["dynamic", "static"]),
)
def test_any_padding_and_any_steps(steps, edges, cache_kind):
    """A row starts as padding, and changes between padding and real tokens at each of its edges."""
    torch.manual_seed(0)
    rows = [[sum(i >= e for e in row) % 2 for i in range(sum(steps))] for row in [[0], *edges]]
    mask = torch.tensor(rows)
    ids = torch.randint(1, 99, mask.shape)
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


def on_sdpa(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("sdpa")
    return model


def assert_generates_like_sdpa(model, ids, **options):
    """Returns sdpa's tokens. A query that sees no key gets 0 there, and a mean in eager."""
    __tracebackhide__ = True
    options |= {"max_new_tokens": 3, "disable_compile": True}
    model = on_sdpa(model)
    tokens = model.generate(ids, **options)

    def run(model):
        output = model.generate(
            ids,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.stack(output.logits)

    assert_like_eager(model, run)
    return tokens


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_generate_with_padding_between_real_tokens(device, cache_kind, monkeypatch):
    monkeypatch.setattr(integration, "batch_attention", spy := Mock(wraps=batch_attention))
    model, how = random_model("qwen3", device), {"cache_implementation": cache_kind}
    assert_generates_like_sdpa(model, torch.tensor([[1, 5, 0, 7]], device=device), **how)

    ids, mask = padded_batch(device, 14, left=(0, 0, 0), right=(0, 11, 14))
    assert_generates_like_sdpa(model, ids, attention_mask=mask, **how)

    ids, mask = padded_batch(device, 12)
    first_turn = assert_generates_like_sdpa(model, ids, attention_mask=mask, **how)
    follow_up, follow_up_mask = padded_batch(device, 6, left=(4, 0, 2))
    mask = torch.cat([mask, torch.ones_like(mask[:, :3]), follow_up_mask], 1)
    ids = torch.cat([first_turn, follow_up], 1)
    assert_generates_like_sdpa(model, ids, attention_mask=mask, **how)
    assert spy.called and not any("custom_mask" in call.kwargs for call in spy.call_args_list)


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_gemma4_slices_the_mask_for_layers_that_share_keys(device, cache_kind, monkeypatch):
    monkeypatch.setattr(integration, "batch_attention", spy := Mock(wraps=batch_attention))
    model, (ids, mask) = random_model("gemma4_text", device, **GEMMA4), padded_batch(device, 20)
    assert_generates_like_sdpa(model, ids, attention_mask=mask, cache_implementation=cache_kind)
    assert_like_eager(model, lambda m: m(ids, mask, logits_to_keep=3).logits)
    assert ["custom_mask" in call.kwargs for call in spy.call_args_list] == [False] * 16


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "bidirectional", "chunked"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_a_model_that_computes_with_the_mask_gets_that_of_eager(kind, cache_kind):
    name = "llama4_text" if kind == "chunked" else "qwen3"
    create = f"create_{kind.replace('chunked', 'chunked_causal')}_mask"
    model, (ids, padding) = random_model(name), padded_batch("cpu", 20)
    padding[:, 13] = 0
    model(ids[:, :15], padding[:, :15], None, cache := new_cache(model, cache_kind))
    rest = (None, cache) if kind == "bidirectional" else (cache,)
    eager, ours = (
        getattr(transformers.masking_utils, create)(m.config, torch.ones(3, 5, 1), padding, *rest)
        for m in (model, on_our_kernels(model))
    )
    for use in [
        lambda mask: torch.tensor([*mask.shape, mask.ndim, mask.size(2), mask.dtype.itemsize]),
        lambda mask: mask[:, :, -2:, :] + 0,
        lambda mask: mask[:, :, -9:, :] + 0,
        lambda mask: mask[:, :, 1:3, :],
        lambda mask: mask[:, :, -2:, :7],
        lambda mask: mask[:, 0],
        lambda mask: mask == 0,
        lambda mask: 1 - mask,
        lambda mask: torch.ones(1) + mask,
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: mask.to("cpu").squeeze(1),
        lambda mask: mask.to(torch.float64),
    ]:
        assert torch.equal(use(ours), use(eager))
    assert torch.equal(ours.logical_not(), eager != 0)
    assert torch.equal(nn.functional.pad(ours, (0, 0), value=False), eager == 0)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_additive_masks(device, name):
    """These three have neither a soft cap nor sinks, the one, and the other."""
    model, ids = random_model(name, device), padded_batch(device, 30)[0]
    hidden = ((torch.rand(3, 4, 30, 30) < 0.5) & ~torch.eye(30, dtype=torch.bool)).to(device)
    zeros, bias = torch.zeros(3, 1, 30, 30, device=device), torch.randn(1, 4, 1, 30, device=device)
    for mask in [
        lambda m: zeros.to(m.dtype).masked_fill(hidden[:, :1], torch.finfo(m.dtype).min),
        lambda m: zeros.masked_fill(hidden[:, :1], -torch.inf).to(m.dtype),
        lambda m: bias.to(m.dtype),
    ]:
        assert_like_eager(model, lambda m, mask=mask: m(ids, mask(m)).logits)
    ours, per_head = on_our_kernels(model), torch.where(hidden, -torch.inf, 0.0)
    assert torch.equal(ours(ids, ~hidden).logits, ours(ids, per_head).logits)
    if name != "llama":  # There, what a query that sees no key gets is up to SDPA.
        assert ours(ids, zeros - torch.inf).logits.isfinite().all()


def test_float32_weights_under_autocast(device):
    model, (ids, mask) = random_model("qwen3", device), padded_batch(device, 20)
    run = in_steps(ids, mask, [19, 1], "dynamic")
    truth = run(model)
    with torch.autocast(device, F16):
        yardstick, ours = run(on_sdpa(model)), run(on_our_kernels(model, torch.float32))
    assert_no_faults("ours", mismatch("logits", ours, truth, 2 * largest(yardstick - truth)))


def test_a_float32_model_is_told_which_dtype_to_pass():
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=1, vocab_size=99)
    model = on_our_kernels(transformers.GPT2Model(config).eval(), torch.float32)
    with pytest.raises(ValueError, match="loaded with dtype=torch.bfloat16 or dtype=torch.float16"):
        model(torch.tensor([[1, 5]]))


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
    mask[1:, 9:14] = 0
    text = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes))
    assert_like_eager(text.eval().to(device), lambda m: m(ids, mask).last_hidden_state)
    assert_like_eager(on_sdpa(text), lambda m: m(ids, mask * 0).last_hidden_state)
    vision = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=64, **sizes))
    image = torch.randn(2, 3, 64, 64, device=device)
    assert_like_eager(vision.eval().to(device), lambda m: m(image.to(m.dtype)).last_hidden_state)


def generate_batch(model, prompts, max_new_tokens, **options):
    """Each prompt's result. The batches are so small that prompts are chunked beside decodes."""
    pytest.importorskip("psutil")
    config = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=32, max_memory_percent=0.5, **options
    )
    greedy = transformers.GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, config, progress_bar=False).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return sorted(results, key=lambda result: prompts.index(result.prompt_ids))


@pytest.mark.parametrize(
    "name, graphs", [("llama", True), ("qwen3", False), ("gemma2", False), ("gpt_oss", False)]
)
def test_generate_batch(device, name, graphs, monkeypatch):
    """Capturing a graph also shows that nothing waits for the GPU. Its batches are padded."""
    monkeypatch.setattr(integration, "batch_attention", spy := Mock(wraps=batch_attention))
    model, prompts = random_model(name, device), [torch.randint(1, 99, [n]) for n in (3, 50, 1, 20)]
    ours, options = on_our_kernels(model), {"use_cuda_graph": graphs and device == "cuda"}
    results = generate_batch(
        ours, [x.tolist() for x in prompts], 8, return_logprobs=True, **options
    )
    assert "kv_indptr" in spy.call_args.kwargs
    assert ours.config._attn_implementation == integration.ATTENTION_NAME

    def logprobs(model, result):
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        logits = model(ids[:, :-1], use_cache=False).logits[0, -8:]
        return logits.float().log_softmax(-1).cpu()

    truth, yardstick = (
        torch.cat([logprobs(m, result) for result in results])
        for m in (model, copy.deepcopy(model).to(F16))
    )
    bound = 2 * largest(yardstick - truth)
    chosen = truth[range(32), [token for result in results for token in result.generated_tokens]]
    reported = torch.tensor([x for result in results for x in result.logprobs])
    assert_no_faults("ours", mismatch("logprobs", reported, chosen, bound))
    assert largest(truth.amax(-1) - chosen) <= 2 * bound


def test_continuous_batching_keeps_to_our_models_and_to_its_own_calls():
    model, ids = random_model("llama"), torch.tensor([[1, 5, 6]])
    ours, others = on_our_kernels(model), on_sdpa(model)
    tokens = others.generate(ids, max_new_tokens=2)[0, 3:].tolist()
    assert generate_batch(others, ids.tolist(), 2)[0].generated_tokens == tokens
    padding = torch.tensor([[0, 1, 1]])
    expected = ours(ids, padding).logits
    ours.init_continuous_batching()
    if ours.config._attn_implementation == integration.ATTENTION_NAME:
        assert torch.equal(ours(ids, padding).logits, expected)
    else:  # Under its other name it gets no mask, and would attend to the padding.
        with pytest.raises(ValueError, match="set up for continuous batching"):
            ours(ids, padding)


def test_what_cannot_be_expressed_raises():
    model, (ids, mask) = on_our_kernels(random_model("llama")), padded_batch("cpu", 20)
    for bad in torch.zeros(3, 1, 20, 21, dtype=F16), torch.ones(3, 1, 20, 20, dtype=torch.int64):
        with pytest.raises(ValueError, match="attention_mask is torch.* of shape .*; expected"):
            model(ids, bad)
    with pytest.raises(ValueError, match="takes position_bias"):
        model(ids, position_bias=torch.zeros(20, 20))
    with pytest.raises(ValueError, match="output_attentions is True"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="dropout is 0.5"):
        on_our_kernels(random_model("llama", attention_dropout=0.5)).train()(ids)
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 20\]; expected \[3, "):
        model(ids, mask[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_a_step_never_waits_for_the_gpu(cache_kind):
    """This mode also refuses a copy from the host. The first step lets the cache allocate."""
    model, (ids, mask) = on_our_kernels(random_model("llama", "cuda")), padded_batch("cuda", 20)
    mask[:, 14] = 0
    expected = in_steps(ids, mask, [12, 7, 1], cache_kind)(model)[-1]
    cache = new_cache(model, cache_kind)
    model(ids[:, :12], mask[:, :12], None, cache)
    with no_waits():
        model(ids[:, 12:19], mask[:, :19], None, cache)
        logits = model(ids[:, 19:], mask, None, cache).logits
        model(ids, torch.zeros(3, 1, 20, 20, dtype=F16, device="cuda"), use_cache=False)
    assert_same_bits(cache_kind, [logits[-1, -1]], [expected])


def test_a_compiled_step_over_a_static_cache(device):
    """On the GPU it is also a CUDA graph, whose replays must see the cache grow."""
    ids, mask = padded_batch(device, 200)
    mask[0, 4:9] = 0
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}

    def run(model):
        cache, step = new_cache(model, "static"), model
        if model.config._attn_implementation != "eager":
            step = torch.compile(model, fullgraph=True, **how)
        model(ids[:, :12], mask, None, cache)
        tokens = [ids[:, i : i + 1].clone() for i in range(12, 16)]
        return torch.cat([step(t, mask, None, cache).logits.clone() for t in tokens])

    torch.compiler.reset()
    assert_like_eager(random_model("llama", device, num_hidden_layers=1), run)


def test_generate_hands_its_masks_to_one_compiled_step():
    """With a static cache it builds them outside the graph, so they are among its inputs."""
    model, (ids, mask) = on_our_kernels(random_model("llama")), padded_batch("cpu", 14)
    mask[0, 4:9] = 0
    how = {"attention_mask": mask, "max_new_tokens": 5, "cache_implementation": "static"}
    expected, graphs = model.generate(ids, **how), []
    config = transformers.CompileConfig(True, backend=lambda g, _: graphs.append(g) or g, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    assert torch.equal(model.generate(ids, compile_config=config, **how), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["gemma4_text", "doge"])
def test_a_model_that_works_on_its_mask_is_one_graph(name):
    model = on_our_kernels(random_model(name, **GEMMA4 if name == "gemma4_text" else {}))
    ids, mask = padded_batch("cpu", 20)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    results = [m(ids, mask, use_cache=False, logits_to_keep=2).logits for m in (model, compiled)]
    assert torch.equal(*results)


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


def test_a_swapped_norm_has_the_gradients_of_the_original(device):
    model, ids = random_model("llama", device).requires_grad_(False), padded_batch(device, 8)[0]
    integration.swap_rmsnorm(swapped := copy.deepcopy(model))
    for name in "model.norm.weight", "model.layers.0.input_layernorm.weight":
        with torch.enable_grad():
            expected, gradient = (
                torch.autograd.grad(m(ids, labels=ids).loss, weight)[0]
                for m in (model, swapped)
                for weight in [m.get_parameter(name).requires_grad_()]
            )
        torch.testing.assert_close(gradient, expected)


def test_training_only_the_sinks_raises():
    model = on_our_kernels(random_model("gpt_oss")).requires_grad_(False)
    model.model.layers[0].self_attn.sinks.requires_grad_()
    with torch.enable_grad(), pytest.raises(ValueError, match="the sinks require grad"):
        model(torch.tensor([[1, 5]]))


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


def test_real_weights_give_the_greedy_text_of_sdpa(smollm):
    tokenizer, model = smollm
    prompts = ["The capital of France is", "Count with me: one, two, three, four, five,"]
    batch, ours = tokenizer(prompts, padding=True, return_tensors="pt"), on_our_kernels(model)
    expected, generated = (
        m.generate(**batch, max_new_tokens=6)[:, -6:].tolist() for m in (on_sdpa(model), ours)
    )
    assert generated == expected
    results = generate_batch(ours, tokenizer(prompts).input_ids, 6)
    assert [result.generated_tokens for result in results] == expected
