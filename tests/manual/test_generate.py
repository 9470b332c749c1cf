"""examples/generate.py gives transformers' logits and text."""

import re

import pytest
import torch

from tests.support.checking import BF16, F32

transformers = pytest.importorskip("transformers")
generate = pytest.importorskip("examples.generate")

SMALL = {
    **{"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 520, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "eos_token_id": None},
    **{"max_position_embeddings": 128, "initializer_range": 0.06, "rms_norm_eps": 1e-3},
}
SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA31 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 with YaRN": ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "llama 3.1": ("llama", {"rope_parameters": LLAMA31}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
}


def save_random(folder, kind, options):
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    for vector in (x.data for x in model.parameters() if x.dim() == 1):
        vector += 0.3 * torch.randn_like(vector)  # Norms start as ones, and biases as zeros.
    model.save_pretrained(folder)
    return str(folder)


def check_logits(folder, device):
    """A prompt of many rows, a chunk of few, and then single tokens, for two sequences."""
    tokens, chunks = torch.randint(1000, (2, 50), device=device), [36, 6, *[1] * 8]
    positions = torch.arange(50, device=device).expand(2, -1)
    model = generate.Model(generate.load(folder), device, capacity=50, batch=2)
    ours = torch.stack([*map(model, tokens.split(chunks, 1), positions.split(chunks, 1))], 1)
    with torch.no_grad():
        load = transformers.AutoModelForCausalLM.from_pretrained
        truth, theirs = (
            load(folder, dtype=dtype, attn_implementation="eager")
            .to(device)(tokens)
            .logits[:, torch.tensor(chunks).cumsum(0) - 1]
            for dtype in (F32, BF16)
        )
    assert (ours - truth).norm() <= (theirs - truth).norm() < 0.05 * truth.norm()


def test_logits_are_as_close_to_float32_as_those_of_transformers(device, tmp_path):
    check_logits(save_random(tmp_path / "my model", *MODELS["qwen3"]), device)


@pytest.mark.parametrize("name", [*MODELS][1:])
def test_other_kinds_of_checkpoint(name, tmp_path):
    check_logits(save_random(tmp_path, *MODELS[name]), "cpu")


def test_generation_follows_the_logits_and_stops_at_an_end_token(device, tmp_path):
    source = generate.load(save_random(tmp_path, *MODELS["qwen3"]))
    model = generate.Model(source, device, capacity=20)
    prompt, expected = [5, 6, 7], []
    tokens, positions = torch.tensor([prompt], device=device), torch.arange(3, device=device)[None]
    for _ in range(17):
        tokens, positions = model(tokens, positions).argmax(1)[None], positions[:, -1:] + 1
        expected.append(int(tokens))
    assert [*generate.generate(model, prompt, 17)] == expected
    # A graph that repeated its random numbers would repeat its token at this temperature.
    assert len({*generate.generate(model, prompt, 17, temperature=1e4)}) > 12
    model.end_tokens = [expected[9]]
    assert [*generate.generate(model, prompt, 17)] == expected[: expected.index(expected[9])]


@pytest.mark.parametrize(
    "kind, options, word",
    [
        ("gpt2", {}, "gpt2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"hidden_act": "relu"}, "relu"),
        ("qwen3", {"use_sliding_window": True}, "sliding_window"),
    ],
)
def test_other_models_are_refused(tmp_path, kind, options, word):
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{word}.*; expected"):
        generate.load(str(tmp_path))


def test_a_real_model_gives_the_greedy_text_of_transformers(capsys):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=F32)
    except OSError as error:
        pytest.skip(f"{name} is out of reach: {str(error).splitlines()[0]}")
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    capsys.readouterr()
    generate.main([name, question, "--tokens=10", "--temperature=0", "--device=cpu"])
    text, speed = capsys.readouterr().out.splitlines()
    assert text == tokenizer.decode(answer, skip_special_tokens=True) and "Paris" in text
    assert re.fullmatch(r"[\d.]+ tokens a second", speed)
