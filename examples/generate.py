"""Streams text from a Llama or Qwen3 checkpoint, with six launches a layer in one CUDA graph.

    python examples/generate.py Qwen/Qwen3-0.6B "Why is the sky blue?"

transformers only reads the checkpoint and the tokenizer. Without a GPU it runs on the CPU.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import flashinfer_lite as fl


def projection(*parts: nn.Linear, norm: nn.Module | None = None, **options) -> Callable:
    """One `linear` for these projections of one input, and for the norm before them."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    if parts[0].bias is not None:
        options["bias"] = joined([part.bias for part in parts])
    if norm is not None:
        options |= {"norm_weight": norm.weight, "eps": norm.variance_epsilon}
    weight = joined([part.weight for part in parts])
    return functools.partial(fl.linear, weight=weight, constant_weight=True, **options)


class Layer:
    def __init__(self, source: nn.Module, batch: int, capacity: int) -> None:
        attention, mlp = source.self_attn, source.mlp
        q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = projection(q, k, v, norm=source.input_layernorm)
        self.output = projection(attention.o_proj)
        self.gate_up = projection(
            mlp.gate_proj, mlp.up_proj, norm=source.post_attention_layernorm, activation="silu"
        )
        self.down = projection(mlp.down_proj)
        self.head_norms = {}
        if hasattr(attention, "q_norm"):
            norms = {"q_weight": attention.q_norm.weight, "k_weight": attention.k_norm.weight}
            self.head_norms = norms | {"eps": attention.q_norm.variance_epsilon}
        self.heads = [part.out_features // attention.head_dim for part in (q, k, v)]
        shape = 2, batch, capacity, self.heads[1], attention.head_dim
        self.cache = k.weight.new_empty(shape).unbind()

    def __call__(self, x: Tensor, slots: Tensor, lengths: Tensor, **rope: Tensor) -> None:
        """Updates `x`, the hidden states of all sequences' new tokens."""
        q, k, v = self.qkv(x).unflatten(1, (sum(self.heads), -1)).split(self.heads, 1)
        fl.rope_append(q, k, v, *self.cache, slots, **rope, **self.head_norms)
        mixed = fl.batch_attention(q, *self.cache, kv_lens=lengths, causal=True)
        self.output(mixed.flatten(1), residual=x, out=x)
        self.down(self.gate_up(x), residual=x, out=x)


class Model:
    """Takes the weights out of transformers' model. Caches hold `batch` sequences of `capacity`."""

    def __init__(self, source: nn.Module, device: str, capacity: int, batch: int = 1) -> None:
        body = source.requires_grad_(False).model
        # Layers move one at a time, so the device never holds two copies of all their weights.
        self.layers = [
            Layer(body.layers.pop(0).to(device), batch, capacity) for _ in range(len(body.layers))
        ]
        source.to(device)
        self.embedding = body.embed_tokens.weight
        self.head = projection(source.lm_head, norm=body.norm)
        rope = body.rotary_emb  # Its frequencies include the checkpoint's scaling, as Llama 3.1's.
        angles = torch.arange(capacity, device=device)[:, None] * rope.inv_freq
        self.table = torch.cat([angles.cos(), angles.sin()], 1) * rope.attention_scaling
        self.first_slots = capacity * torch.arange(batch, device=device)[:, None]
        ends = source.generation_config.eos_token_id
        self.end_tokens = ends if isinstance(ends, list) else [ends]

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Takes `[batch, new tokens]` of each, and returns the logits after the last tokens."""
        x = F.embedding(tokens, self.embedding)
        slots, lengths = (self.first_slots + positions).flatten(), positions[:, -1] + 1
        rope = {"positions": positions.flatten(), "cos_sin_cache": self.table}
        for layer in self.layers:
            layer(x.flatten(0, 1), slots, lengths, **rope)
        return self.head(x[:, -1])


def load(checkpoint: str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    if config.model_type not in ("llama", "qwen3"):
        raise ValueError(f"the model's type is {config.model_type!r}; expected llama or qwen3")
    for name, value, allowed in [
        ("rope_type", config.rope_parameters["rope_type"], ["default", "linear", "llama3", "yarn"]),
        ("hidden_act", config.hidden_act, ["silu"]),
        ("sliding_window", getattr(config, "sliding_window", None), [None]),
        ("quantization_config", getattr(config, "quantization_config", None), [None]),
    ]:
        if value not in allowed:
            raise ValueError(f"the model's {name} is {value!r}; expected one of {allowed}")
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)


def generate(
    model: Model, prompt: list[int], count: int, temperature: float = 0.0, top_p: float = 1.0
) -> Iterator[int]:
    """Yields up to `count` tokens. The model has room for those and the prompt."""
    device = model.embedding.device
    positions = torch.arange(len(prompt), device=device)[None]
    token, position = positions.new_empty(1, 1), positions[:, -1:] + 1

    def sample(logits: Tensor) -> None:
        fl.top_k_top_p_sampling_from_logits(
            logits, None, top_p, temperature=temperature, out=token[0]
        )

    def step() -> None:
        sample(model(token, position))
        position.add_(1)

    sample(model(torch.tensor([prompt], device=device), positions))
    advance = step
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        advance = graph.replay
    for _ in range(count):
        if (latest := int(token)) in model.end_tokens:
            return
        advance()  # The GPU works on the next token while the caller prints this one.
        yield latest


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args(arguments)
    if not options.prompt or options.tokens < 1:
        parser.error("expected a prompt that is not empty, and --tokens of 1 or more")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer.encode(options.prompt)
    model = Model(load(options.model), options.device, len(prompt) + options.tokens)

    streamer, times = transformers.TextStreamer(tokenizer), []
    for token in generate(model, prompt, options.tokens, options.temperature, options.top_p):
        times.append(time.perf_counter())
        streamer.put(torch.tensor([token]))
    streamer.end()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second")


if __name__ == "__main__":
    main()
