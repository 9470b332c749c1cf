"""Runs the attention and the RMSNorms of Hugging Face transformers models on these kernels."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..batch import batch_attention
from ..norm import gemma_rmsnorm, rmsnorm

# transformers takes any name with "flash" in it for FlashAttention, and tries to import that.
ATTENTION_NAME = "fi_lite"

# What some models pass to their attention, and these kernels cannot honour.
_UNSUPPORTED = ("position_bias", "head_mask", "indices", "block_indices", "sinks", "cache")


def register_attention() -> str:
    """Registers the attention back end, and returns the name to give as `attn_implementation`."""
    AttentionInterface.register(ATTENTION_NAME, _attention)
    # Without a mask function of the same name, transformers drops the padding mask in silence.
    AttentionMaskInterface.register(ATTENTION_NAME, _mask)
    return ATTENTION_NAME


def swap_rmsnorm(model: nn.Module) -> int:
    """Makes the model's RMSNorm modules call `rmsnorm` or `gemma_rmsnorm`, and returns how many.

    Only their `forward` is replaced, so parameters, hooks and the state dict stay as they are. A
    module that computes anything else, such as a gated or grouped norm, is left alone.
    """
    swapped = 0
    for module in model.modules():
        if equivalent := _equivalent_norm(module):
            module.forward = functools.partial(_normalise, module, *equivalent)
            swapped += 1
    return swapped


class _KeyRanges(NamedTuple):
    """A mask in the kernels' terms: of `keys` keys, sequence b has `starts[b]:ends[b]`."""

    keys: int
    starts: Tensor | None
    ends: Tensor | None
    causal: bool
    window_left: int

    @property
    def ndim(self) -> int:
        """For a static cache, generate() passes a finished mask to the model, which asks this."""
        return 4


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | _KeyRanges | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | _KeyRanges:
    """Runs once a forward pass for each kind of layer, before the cache takes the new tokens."""
    if isinstance(attention_mask, _KeyRanges):
        return attention_mask
    window = _causal_window(q_length, kv_length, options)
    causal = window is not None or mask_function is masking_utils.causal_mask_function
    if not causal and mask_function is not masking_utils.bidirectional_mask_function:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            device=device, **options,
        ).contiguous()  # fmt: skip

    starts = ends = None
    if causal and (isinstance(q_offset, Tensor) or q_offset + q_length != kv_offset + kv_length):
        # A static cache passes its whole buffer. Its length is a tensor that it will advance in
        # place before attention runs, so this must be a new one.
        ends = torch.full((batch_size,), q_length - kv_offset, device=device) + q_offset
    if attention_mask is not None:
        starts, real_ends = _real_tokens(attention_mask[:, kv_offset : kv_offset + kv_length])
        # Causal queries line up with the last keys, so padding on the right stays in the range.
        # It follows every real query, and none of them sees it.
        if not causal:
            ends = real_ends
        elif ends is not None:
            starts = torch.minimum(starts, ends)
    return _KeyRanges(kv_length, starts, ends, causal, -1 if window is None else window - 1)


def _causal_window(q_length: int, kv_length: int, options: dict[str, Any]) -> int | None:
    """The size of the sliding window, if the mask is causal within one and nothing more.

    The mask function is an opaque closure then, so this goes by the options that come with it.
    """
    size = options.get("local_size")
    if size is None or size == getattr(options.get("config"), "attention_chunk_size", None):
        return None
    if options.get("allow_is_causal_skip"):
        return size
    # That is also false for one token on a static cache. There the window holds every key, and
    # only a model's own mask function, which brings use_vmap, could hide one.
    is_own_or_bidirectional = options.get("use_vmap") or "allow_is_bidirectional_skip" in options
    return size if q_length == 1 and kv_length <= size and not is_own_or_bidirectional else None


def _real_tokens(is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's run of True starts and ends. A second run fails, on the mask's device."""
    seen = is_real.cumsum(-1)
    counts = seen[:, -1]
    torch._assert_async(
        (is_real | (seen == 0) | (seen == counts[:, None])).all(),
        "attention_mask has padding between real tokens; expected it at the ends only "
        "(to generate, pad on the left)",
    )
    starts = (seen == 0).sum(-1)
    return starts, starts + counts


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _KeyRanges | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """From `[B, heads, tokens, D]` inputs to a `[B, tokens, heads, D]` output, and no weights."""
    if dropout:
        raise ValueError(f"dropout is {dropout}; expected 0, as it is after model.eval()")
    if options.get("output_attentions"):
        raise ValueError("output_attentions is True; expected False, as no weights are formed")
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(f"the model's attention takes {name}; expected one that does not")
    if attention_mask is None:
        attention_mask = _implied_mask(module, key.shape[2], options)
    out = batch_attention(
        query.transpose(1, 2), key, value, kv_layout="HND", sm_scale=scaling,
        logits_soft_cap=softcap, sinks=s_aux, **_visibility(attention_mask, query, key.shape[2]),
    )  # fmt: skip
    return out, None


def _implied_mask(module: nn.Module, keys: int, options: dict[str, Any]) -> _KeyRanges:
    """For a layer that is given no mask, such as one of a vision encoder."""
    causal, window = options.get("is_causal"), options.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if window is not None and not causal:
        raise ValueError(f"sliding_window is {window} in both directions; expected a mask for it")
    return _KeyRanges(keys, None, None, causal, -1 if window is None else window - 1)


def _visibility(mask: Tensor | _KeyRanges, query: Tensor, keys: int) -> dict[str, Any]:
    """The mask as arguments of `batch_attention`."""
    if isinstance(mask, _KeyRanges):
        if mask.keys != keys:
            raise ValueError(f"attention_mask is for {mask.keys} keys; expected {keys}")
        ranges = {"kv_starts": mask.starts, "kv_ends": mask.ends}
        return {**ranges, "causal": mask.causal, "window_left": mask.window_left}
    batch, _, queries, _ = query.shape
    shape = (batch, 1, queries, keys)
    if mask.dtype != torch.bool or mask.shape not in (shape, (1, *shape[1:])):
        raise ValueError(
            f"attention_mask is {mask.dtype} of shape {list(mask.shape)}; expected a 2-D padding "
            f"mask, or torch.bool of shape {list(shape)}"
        )
    step = queries * keys if mask.shape[0] > 1 else 0
    offsets = torch.arange(batch, device=query.device) * step
    return {"custom_mask": mask.flatten(), "mask_indptr": offsets}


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
    # Some 16-bit models keep their residual stream in float32.
    return function(
        hidden_states, weight if weight.dtype == hidden_states.dtype else weight.float(), eps
    )
