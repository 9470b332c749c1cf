"""Works out what to build ahead of time from a Hugging Face model's config.json."""

import json
from pathlib import Path
from typing import Any

from .prebuild import OPERATORS, SAME

_FP8 = "float8_e4m3fn"


def options_for(model: Path) -> dict[str, Any]:
    """The fields of the `Selection` that serves a model, given its config.json or its folder."""
    path = model / "config.json" if model.is_dir() else model
    try:
        config = json.loads(path.read_bytes())
        # A multimodal model keeps its decoder's entries apart.
        config |= {k: x for k, x in (config.get("text_config") or {}).items() if x is not None}
        return _options(config)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"model is {path}; expected a decoder's config.json ({error})") from None


def _options(config: dict[str, Any]) -> dict[str, Any]:
    def has(*names: str) -> bool:
        return any(config.get(name) for name in names)

    # Engines serve a float32 checkpoint in either 16-bit type.
    both, dtype = ["float16", "bfloat16"], config.get("dtype") or config.get("torch_dtype")
    quantization = config.get("quantization_config") or {}
    has_fp8_cache = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    has_alibi = has("alibi") or config.get("model_type") in ("bloom", "mpt")
    has_layernorm = has("layer_norm_eps", "layer_norm_epsilon")
    return {
        "operators": [name for name in OPERATORS if name != "mla" or has("kv_lora_rank")],
        "dtypes": [dtype] if dtype in both else both,
        "head_dims": _head_dims(config),
        "kv_dtypes": [SAME, _FP8] if has_fp8_cache else [SAME],
        "weight_dtypes": [SAME, "float32"] if has_layernorm else [SAME],
        "norm_out_dtypes": [SAME, _FP8] if quantization else [SAME],
        "modifiers": has_alibi or has("attn_logit_softcapping"),
    }


def _head_dims(config: dict[str, Any]) -> list[tuple[int, int]]:
    def size(*names: str) -> int:
        value = next((config[name] for name in names if config.get(name)), None)
        if type(value) is not int or value < 1:
            raise ValueError(f"its {names[0]} is {value!r}")
        return value

    if config.get("kv_lora_rank"):  # MLA's prefill runs in the expanded form.
        return [(size("qk_nope_head_dim") + size("qk_rope_head_dim"), size("v_head_dim"))]
    if config.get("head_dim"):
        dims = [size("head_dim")]
    else:
        width = size("hidden_size", "n_embd", "d_model")
        dims = [width // size("num_attention_heads", "n_head", "n_heads")]
    if config.get("global_head_dim"):  # Of the layers that have no window.
        dims.append(size("global_head_dim"))
    return [(dim, dim) for dim in dims]
