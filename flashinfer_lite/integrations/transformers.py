"""Runs the attention and the RMSNorms of Hugging Face transformers models on these kernels."""

import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.integrations.sdpa_attention import repeat_kv

from ..batch import batch_attention
from ..norm import gemma_rmsnorm, rmsnorm
from ._transformers_mask import Mask, create_mask

# transformers takes any name with "flash" in it for FlashAttention, and tries to import that.
ATTENTION_NAME = "fi_lite"
# Before 5.24, continuous batching calls the mask function too, after it has waited for the GPU to
# find where each request ends. So there the model takes this name, which has no mask function.
_PAGED_NAME = "fi_lite_paged"

# What some models pass to their attention, and these kernels cannot honour.
_UNSUPPORTED = ("position_bias", "head_mask", "indices", "block_indices", "sinks")
_DTYPES = (torch.float16, torch.bfloat16)
_switch_others = ContinuousBatchingManager.switch_to_cb_friendly_attn


def register_attention() -> str:
    """Registers the attention back end, and returns the name to give as `attn_implementation`."""
    AttentionInterface.register(ATTENTION_NAME, _attention)
    # Without a mask function of the same name, transformers drops the padding mask in silence.
    AttentionMaskInterface.register(ATTENTION_NAME, create_mask)
    AttentionInterface.register(_PAGED_NAME, _paged_attention)
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_to_paged
    return ATTENTION_NAME


def swap_rmsnorm(model: nn.Module) -> int:
    """Makes the model's RMSNorm modules call `rmsnorm` or `gemma_rmsnorm`, and returns how many.

    Only their `forward` is replaced, so parameters, hooks and the state dict stay as they are. A
    module that computes anything else, such as a gated or grouped norm, is left alone. A call
    that needs a gradient runs the module's own `forward`.
    """
    swapped = 0
    for module in model.modules():
        if equivalent := _equivalent_norm(module):
            module.forward = functools.partial(_normalise, module, *equivalent)
            swapped += 1
    return swapped


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """From `[B, heads, tokens, D]` inputs to a `[B, tokens, heads, D]` output, and no weights."""
    if "write_index" in options:
        inputs = query, key, value, attention_mask, dropout, scaling, softcap, s_aux
        return _paged_attention(module, *inputs, **options)
    query, key, value = _checked_inputs(query, key, value, dropout, s_aux, options)
    mask = _checked_mask(module, attention_mask, query, key.shape[2], options)
    if not isinstance(mask, Mask):
        return _biased_attention(query, key, value, mask, scaling, softcap, s_aux), None
    out = batch_attention(
        query.transpose(1, 2), key, value, kv_layout="HND", sm_scale=scaling,
        logits_soft_cap=softcap, sinks=s_aux, **mask.arguments(),
    )  # fmt: skip
    return out, None


def _switch_to_paged(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Continuous batching would replace a back end that it does not know, or refuse it."""
    name = model.config._attn_implementation
    if name not in (ATTENTION_NAME, _PAGED_NAME):
        _switch_others(manager, model, *args, **kwargs)
    elif name == ATTENTION_NAME and not hasattr(masking_utils, "PagedAttentionCache"):
        model.set_attn_implementation(_PAGED_NAME)
        manager._original_attn_impl = name  # It goes back to this when it stops.


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """As `_attention`, with B = 1 and the tokens of all requests one after another."""
    if "write_index" not in options:
        raise ValueError(
            "the model is set up for continuous batching; expected that its manager is stopped "
            "before any other call"
        )
    if attention_mask is not None:
        raise ValueError("the model makes its own mask; expected none in continuous batching")
    query, key, value = _checked_inputs(query, key, value, dropout, s_aux, options)
    window = options.get("sliding_window", getattr(module, "sliding_window", None))
    cache = options.get("cache")  # From transformers 5.24, the model has updated it already.
    if cache is not None and "max_seqlen_q" in options:  # Before 5.19.
        indices = options["read_index"], options["write_index"]
        key, value = cache.update(key, value, module.layer_idx, *indices)
        options["max_length_q"] = options["max_seqlen_q"]
        if isinstance(offsets := options["cu_seq_lens_k"], dict):
            options["cu_seq_lens_k"] = offsets["sliding_attention" if window else "full_attention"]
    else:
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx, options)
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    out = batch_attention(
        query[0].transpose(0, 1), key, value, q_indptr=options["cu_seq_lens_q"],
        max_q_len=options["max_length_q"], kv_indptr=options["cu_seq_lens_k"], causal=True,
        window_left=window - 1 if window else -1, sm_scale=scaling, logits_soft_cap=softcap,
        sinks=s_aux,
    )  # fmt: skip
    return cast(Tensor, out)[None], None


def _checked_inputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    s_aux: Tensor | None,
    options: dict[str, Any],
) -> list[Tensor]:
    """Refuses what the kernels cannot honour, and returns query, key and value in 16 bits."""
    if dropout:
        raise ValueError(f"dropout is {dropout}; expected 0, as it is after model.eval()")
    if options.get("output_attentions"):
        raise ValueError("output_attentions is True; expected False, as no weights are formed")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(f"the model's attention takes {name}; expected one that does not")
    if s_aux is not None and s_aux.requires_grad and torch.is_grad_enabled():
        raise ValueError("the sinks require grad; expected a call under torch.no_grad()")
    if not query.dtype == key.dtype == value.dtype in _DTYPES:
        return _autocast(query, key, value)
    return [query, key, value]


def _autocast(*inputs: Tensor) -> list[Tensor]:
    """Under autocast, RoPE and norms give float32, which torch's attention casts back too."""
    device_type = inputs[0].device.type
    if not torch.is_autocast_enabled(device_type):
        raise ValueError(
            f"the model's query, key and value are {', '.join(str(x.dtype) for x in inputs)}; "
            "expected a model loaded with dtype=torch.bfloat16 or dtype=torch.float16, or a call "
            "under torch.autocast"
        )
    return [x.to(torch.get_autocast_dtype(device_type)) for x in inputs]


def _checked_mask(
    module: nn.Module, mask: Tensor | Mask | None, query: Tensor, keys: int, options: dict[str, Any]
) -> Tensor | Mask:
    """A `Mask` if the kernels can apply it, and otherwise a tensor to add to the logits."""
    if isinstance(mask, Mask):
        if mask.shape[3] != keys:
            raise ValueError(f"attention_mask is for {mask.shape[3]} keys; expected {keys}")
        return mask
    batch, heads, queries, _ = query.shape
    like = (batch, 1, queries, keys), query.dtype, query.device
    if mask is None:  # As in a vision encoder.
        causal, window = options.get("is_causal"), options.get("sliding_window")
        if causal is None:
            causal = getattr(module, "is_causal", True)
        if window is not None and not causal:
            raise ValueError(f"sliding_window is {window} in both directions; expected a mask")
        return Mask(*like, causal, -1 if window is None else window - 1)
    shape = [batch, heads, queries, keys]
    if (
        not (mask.dtype == torch.bool or mask.is_floating_point())
        or mask.ndim != 4
        or any(size != 1 and size != full for size, full in zip(mask.shape, shape, strict=True))
    ):
        raise ValueError(
            f"attention_mask is {mask.dtype} of shape {list(mask.shape)}; expected a 2-D padding "
            f"mask, or a bool or floating-point one of 4 axes that broadcasts to {shape}"
        )
    if mask.is_floating_point():
        return mask
    return Mask(*like, visible=mask) if mask.shape[1] == 1 else torch.where(mask, 0.0, -math.inf)


def _biased_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention in torch, since the kernels add no bias.

    Most biases only hide keys, but the host could not tell without waiting for the GPU.
    """
    batch, heads, queries, head_dim = query.shape
    key, value = (repeat_kv(x, heads // x.shape[1]) for x in (key, value))
    if not softcap and sinks is None:
        bias = bias.to(query.dtype).expand(-1, -1, -1, key.shape[2]).contiguous()
        out = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scaling)
    else:
        logits = (query * (head_dim**-0.5 if scaling is None else scaling) @ key.mT).float()
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        # Without sinks this column still takes the weight of a query that sees no key.
        column = logits.new_full((batch, heads, queries, 1), torch.finfo(torch.float32).min)
        if sinks is not None:
            column[:] = sinks[:, None, None]
        weights = torch.cat([logits + bias, column], -1).softmax(-1)
        out = weights[..., :-1].to(value.dtype) @ value
    return out.transpose(1, 2).contiguous()


def _equivalent_norm(module: nn.Module) -> tuple[Callable, float] | None:
    """Our function that does what the module does, and its eps.

    Every model defines a class of its own, and the name does not tell what it computes. So the
    module is tried on the CPU, with a weight and an input made for the purpose.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if (
        not type(module).__name__.endswith("RMSNorm")
        or "forward" in vars(module)  # Swapped already, or wrapped by accelerate.
        or not isinstance(eps, float)
        or {name: x.ndim for name, x in module.state_dict().items()} != {"weight": 1}
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return None
    width = len(module.get_parameter("weight"))
    ramp = torch.linspace(0.5, 2, width, dtype=torch.float32, device="cpu")
    x = torch.stack([ramp, -(eps**0.5) * ramp])[None]  # The second row shows where eps goes.
    trial = copy.copy(module)
    trial._parameters = {"weight": nn.Parameter(ramp, requires_grad=False)}
    try:
        result = trial.forward(x)
    except (RuntimeError, IndexError, ValueError):  # It is not a norm over the last axis.
        return None
    for function, weight in (rmsnorm, ramp), (gemma_rmsnorm, 1 + ramp):
        expected = nn.functional.rms_norm(x, [width], weight, eps)
        if result.shape == x.shape and torch.allclose(result, expected):
            return function, eps
    return None


def _normalise(module: Any, function: Callable, eps: float, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    if torch.is_grad_enabled() and (weight.requires_grad or hidden_states.requires_grad):
        return type(module).forward(module, hidden_states)
    # Some 16-bit models keep their residual stream in float32.
    return function(
        hidden_states, weight if weight.dtype == hidden_states.dtype else weight.float(), eps
    )
