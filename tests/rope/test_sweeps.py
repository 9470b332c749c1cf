"""Random shapes, layouts and options of RoPE and `rope_append`, against float64."""

import pytest
import torch

from tests.rope.cases import ROPES, Fused, Rope
from tests.support.checking import BF16, E4M3, E5M2, F16, F32, describe
from tests.support.running import planned
from tests.support.sweeping import sweep


def names_of(types):
    return "-".join(map(describe, types))


def rotary_dim_of(draw, dim):
    any_pairs, whole_vectors = 2 * draw.randint(1, dim // 2), 16 * draw.randint(0, dim // 16)
    return draw.one_of(dim - dim % 2, whole_vectors or 2, whole_vectors or 2, any_pairs)


@pytest.mark.parametrize("types", [(F16, F32), (BF16, BF16), (F32, F32)], ids=names_of)
@sweep
def test_rope(draw, device, types):
    name, dim, options = draw.choice(ROPES), draw.head_dim(), {}
    if "cos_sin" not in name:
        options = draw.some_of(rope_scale=draw.uniform(0.5, 32), rope_theta=draw.uniform(1e3, 1e7))
    if "llama31" in name:
        options |= draw.some_of(low_freq_factor=2, high_freq_factor=32, old_context_len=4096)
    lengths = [draw.one_of(0, 1, draw.randint(1, 20)) for _ in range(draw.randint(1, 6))]
    heads = draw.randint(1, 17), draw.randint(1, 4)
    problem = Rope(
        *(name, device, lengths, heads, dim, types, rotary_dim_of(draw, dim)),
        **options | {"interleave": draw.flip(), "index": draw.index_type()},
    )
    problem.arguments = draw.laid_out(problem.arguments)
    with planned(**draw.some_of(sm_count=1)):
        problem.check()


@pytest.mark.parametrize(
    "types",
    [
        (F16, F32, F16, F16),
        (F16, F32, F16, E4M3),
        (BF16, BF16, F32, E5M2),
        (F32, F32, F32, F32),
        (F16, None, F16, F16),
        (F16, None, None, E4M3),
        (E4M3, None, None, E4M3),
    ],
    ids=names_of,
)
@sweep
def test_rope_append(draw, device, types):
    heads, dim = (draw.randint(1, 17), draw.randint(1, 4)), draw.head_dim()
    options = draw.some_of(eps=0.1, is_neox=False, kv_layout="HND", enable_pdl=False)
    options |= dict.fromkeys(draw.one_of([], [], ["q_weight"], ["k_weight"], ["q", "q_weight"]))
    for name in ["k_scale", "v_scale"] if types[0] != types[3] else []:
        per_head = torch.rand(heads[1]).add(0.05).to(device) / 20
        options |= draw.some_of(**{name: draw.one_of(0.02, per_head[0], per_head)})
    problem = Fused(
        *(device, draw.randint(1, 50), heads, (dim, draw.one_of(dim, dim, draw.head_dim())), types),
        *(rotary_dim_of(draw, dim), draw.one_of(None, 1, 5, 16)),
        **options | {"index": draw.index_type()},
    )
    problem.arguments = draw.laid_out(problem.arguments)
    with planned(**draw.some_of(sm_count=1)):
        problem.check()
