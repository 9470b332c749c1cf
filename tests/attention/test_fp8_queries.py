"""Prefill with q, K and V in fp8, held to PyTorch's error on the widened inputs at `o_dtype`."""

import pytest
import torch

from tests.attention.problems import ALIBI, ROPE, Attention, Variant
from tests.support.checking import (
    BF16,
    E4M3,
    E5M2,
    F16,
    assert_same_bits,
    describe,
    placed,
    poisoned,
)

FP8 = Variant(E4M3, E4M3)
both_types = pytest.mark.parametrize("variant", [FP8, Variant(E5M2, E5M2)], ids=str)
both_outputs = pytest.mark.parametrize("o_dtype", [F16, BF16], ids=describe)


def quantized(problem):
    """Spreads each head over its own part of fp8's range, with scales that bring it back."""
    for name in "qkv":
        x, head_axis = getattr(problem, name), 1 if name == "q" else 1 - problem.key_axis
        gains = problem.tensor(torch.linspace(70, 3, x.shape[head_axis]))
        x.copy_((x.float() * gains[:, None].unsqueeze(1 - head_axis)).clamp(-448, 448))
        problem.using(**{f"scale_{name}": 1 / gains})
    return problem


@pytest.mark.on_cpu(queries=[3])
@both_types
@both_outputs
@pytest.mark.parametrize("queries", [1, 3, 150])
def test_per_head_scales(target, variant, o_dtype, queries):
    quantized(Attention(target, queries, 333, variant=variant, o_dtype=o_dtype)).check()


@pytest.mark.slow
@pytest.mark.on_cpu(dim=[192])
@pytest.mark.full_cross(target=["warp"], dim=[64, 192, 256])
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_head_dims_with_nan_past_kv_len(target, dim):
    options = {"variant": FP8._replace(dim=dim), "causal": True}
    quantized(Attention(target, 150, 5, o_dtype=BF16, **options)).on_its_target_alone().check()
    for length in 0, 13, 601:
        problem = Attention(target, 150, 700, o_dtype=F16, kv_layout="HND", **options)
        quantized(problem).limited_to(length).on_its_target_alone().check()


OPTIONS = {
    "rope": lambda p: ROPE | {"causal": True},
    "rope and window": lambda p: ROPE | {"window_left": 77},
    "window": lambda p: {"window_left": 100, "causal": True},
    "soft cap": lambda p: {"logits_soft_cap": 1.5},
    "alibi": lambda p: ALIBI,
    "mask": lambda p: {"custom_mask": p.mask()},
    "sinks and a negative scale": lambda p: {"sinks": p.tensor(range(8)), "sm_scale": -0.1},
}


@pytest.mark.gpu
@pytest.mark.slow
@both_outputs
@pytest.mark.parametrize("option", OPTIONS)
def test_option(target, option, o_dtype):
    problem = quantized(Attention(target, 150, 900, variant=FP8, o_dtype=o_dtype))
    problem.using(**OPTIONS[option](problem)).check()
    problem.limited_to(777).check()


def test_slices_of_a_fused_tensor(target):
    problem = Attention(target, 150, 150, (28, 4), FP8, o_dtype=F16, causal=True)
    fused = torch.cat([x.view(torch.uint8) for x in (problem.q, problem.k, problem.v)], 1)
    problem.q, problem.k, problem.v = placed(fused.view(E4M3)).split([28, 4, 4], 1)
    problem.check()
    problem.check_visible_keys()


@pytest.mark.gpu
@both_types
def test_the_largest_values_do_not_overflow(target, variant):
    problem = Attention(target, 150, 333, variant=variant, o_dtype=BF16)
    top = torch.finfo(variant.dtype).max
    for x in problem.q, problem.k, problem.v:
        x.copy_(x.float().sign() * top)
    problem.using(scale_q=1 / top, scale_k=1 / top).check()
    if variant == FP8:
        problem.using(**ROPE).check()


@pytest.mark.gpu
@both_types
@both_outputs
@pytest.mark.parametrize("v_mean", [0, 2])
def test_accuracy_at_32k_keys(target, variant, o_dtype, v_mean):
    """With a mean in V, a long sum that truncates drifts instead of cancelling."""
    problem = Attention(target, 150, 32768, variant=variant, o_dtype=o_dtype, causal=True)
    problem.v.copy_(problem.v.float() + v_mean)
    quantized(problem).check()


def test_out_may_name_the_output_type(device):
    problem = Attention(device, 150, 333, variant=FP8)
    assert_same_bits("the default", problem.run(), problem.run(o_dtype=BF16))
    for dtype in F16, BF16:
        allocated = problem.run(o_dtype=dtype)
        assert allocated[0].dtype == dtype
        assert_same_bits(
            dtype, problem.run(out=poisoned(problem.q.shape, dtype, device)), allocated
        )
