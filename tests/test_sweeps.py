"""Seeded sweeps over shapes, strides, options and plans, within variants that are built anyway."""

import pytest
import torch
from checking import BF16, E4M3, F16, F32, placed
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from problems import (
    ALIBI,
    DECODE,
    DEFAULT,
    MERGES,
    NORM_TYPES,
    NORMS,
    ROPE,
    Attention,
    Norm,
    Variant,
    check_merge,
    merge_inputs,
    pack_bits,
)

sweep = settings(
    max_examples=60 if torch.cuda.is_available() else 15,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # A failure describes its case, and shrinking on a GPU is slow.
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)

near_a_tile_edge = st.builds(lambda n, off: 16 * n + off, st.integers(1, 40), st.integers(-1, 1))
lengths = st.integers(1, 700) | near_a_tile_edge
scales = st.sampled_from([0.5, 1.25, -1.0, 0.0])
plans = st.fixed_dictionaries(
    {},
    optional={
        "splits": st.integers(1, 20),
        "merge": st.sampled_from(["cluster", "kernel"]),
        "sm_count": st.integers(1, 200),
    },
)


def scattered(draw, x, unit):
    """`x` with its leading axes in any order, and gaps and an offset of a few times `unit`."""
    strides, extent = [1] * x.dim(), x.shape[-1]
    for axis in draw(st.permutations(range(x.dim() - 1))):
        strides[axis] = extent + unit * draw(st.integers(0, 2))
        extent = strides[axis] * x.shape[axis]
    return placed(x, strides, unit * draw(st.integers(0, 3)))


def draw_options(draw, p, position, modifiers):
    def scale(heads):
        per_head = [st.lists(scales, min_size=heads, max_size=heads).map(p.tensor)] if heads else []
        return st.one_of(scales, scales.map(p.tensor), *per_head)

    optional = {
        "window_left": lengths | st.integers(0, 9),
        "k_scale": scale(0),
        "v_scale": scale(0),
        "sinks": st.just(p.tensor(3 * torch.randn(p.heads))),
    }
    if p.queries is not DECODE:
        optional |= {"scale_q": scale(p.heads), "scale_v": scale(p.kv_heads)}
        optional |= {"causal": st.just(True)}
    if modifiers:
        optional["logits_soft_cap"] = st.sampled_from([1.0, 30.0])
    if modifiers and p.queries is not DECODE:
        masks = st.sampled_from([0.02, 0.5]).map(p.mask)
        packed = draw(st.booleans())
        optional |= (
            {"packed_custom_mask": masks.map(pack_bits)} if packed else {"custom_mask": masks}
        )
    return position | draw(st.fixed_dictionaries({}, optional=optional))


@pytest.mark.parametrize("many_rows", [False, True], ids=["few", "many"])
@pytest.mark.parametrize(
    "variant, position, modifiers",
    [
        (DEFAULT, {}, False),
        (DEFAULT, {}, True),
        (DEFAULT, ALIBI, True),
        (DEFAULT, ROPE, True),
        (Variant(BF16, BF16), {}, False),
        (Variant(BF16, E4M3), {}, False),
        (Variant(dim=64), {}, False),
        (Variant(dim=256), {}, False),
    ],
    ids=str,
)
@sweep
@given(data=st.data())
def test_attention(target, variant, position, modifiers, many_rows, data):
    torch.manual_seed(0)
    draw = data.draw
    queries = draw(st.integers(17, 200) if many_rows else st.none() | st.integers(1, 4))
    group = draw(st.integers(1, 9 if many_rows else 16 // (queries or 1)))
    kv_heads, layout = draw(st.integers(1, 3)), draw(st.sampled_from(["NHD", "HND"]))
    heads = group * kv_heads, kv_heads
    p = Attention(target, queries, draw(lengths), heads, variant, kv_layout=layout)
    p.q, p.k, p.v = (scattered(draw, x, 16 // x.itemsize) for x in (p.q, p.k, p.v))
    if draw(st.booleans()):
        p.limited_to(draw(st.integers(0, p.keys)))
    p.using(**draw_options(draw, p, position, modifiers)).check([{}, draw(plans)])


@pytest.mark.parametrize("name", NORMS)
@sweep
@given(data=st.data())
def test_norms(device, name, data):
    torch.manual_seed(0)
    draw = data.draw
    width = draw(st.integers(1, 300) | st.integers(1, 2200).map(lambda n: 8 * n))
    shape = (*draw(st.lists(st.integers(1, 5), max_size=3)), width)
    problem = Norm(name, device, shape, draw(st.sampled_from(NORM_TYPES)))
    unit = draw(st.sampled_from([16, 8, 1]))
    for argument, x in problem.arguments.items():
        if isinstance(x, torch.Tensor):
            problem.arguments[argument] = scattered(draw, x, unit)
    problem.check()


@pytest.mark.parametrize("name", MERGES)
@sweep
@given(data=st.data())
def test_merges(device, name, data):
    torch.manual_seed(0)
    draw = data.draw
    tokens, parts, heads = (draw(st.integers(1, most)) for most in (9, 40, 5))
    dim = draw(st.integers(1, 300) | st.integers(1, 80).map(lambda n: 8 * n))
    shape = tokens, parts if name == "merge_states" else 2, heads, dim
    v, s = merge_inputs(device, shape, draw(st.sampled_from([F16, BF16, F32])))
    empty = (torch.rand(s.shape) < draw(st.sampled_from([0, 0.5]))).to(device)
    v.masked_fill_(empty[..., None], torch.nan), s.masked_fill_(empty, -torch.inf)
    check_merge(name, scattered(draw, v, draw(st.sampled_from([8, 1]))), scattered(draw, s, 1))
