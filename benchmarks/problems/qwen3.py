"""What an engine needs to start offline: a folder that describes a Qwen3, and a process group."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed

# The entries of Qwen3-0.6B's config.json that affect speed, and those in which the others differ.
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    }
}
SHAPES["1.7B"] = SHAPES["0.6B"] | {"hidden_size": 2048, "intermediate_size": 6144}
SHAPES["8B"] = SHAPES["0.6B"] | {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}


def describe(folder: Path, shape: dict[str, Any]) -> Any:
    """Writes a model's folder, less its weights, and returns its config. Prompts must be ids."""
    import tokenizers
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = transformers.Qwen3Config(
        architectures=["Qwen3ForCausalLM"], dtype="bfloat16", rope_parameters=rope, **shape
    )
    config.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    # mini-sglang asks the hub for a chat template if the tokenizer has none.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="?")
    tokenizer.save_pretrained(folder)
    return config


def use_private_process_group(then: Callable[[], Any] = lambda: None) -> None:
    """Engines meet at a fixed port even with one rank, so two could not run side by side.

    `then` runs as the engine makes its group: after it has started CUDA, and before its model.
    """
    initialise = torch.distributed.init_process_group

    def in_memory(backend: str, *_: Any, **__: Any) -> None:
        initialise(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        then()

    torch.distributed.init_process_group = in_memory
