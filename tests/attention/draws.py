"""Random arguments of attention, for its own sweeps and those of the wrappers."""

import torch

from tests.attention.batches import Mla
from tests.attention.problems import ALIBI, DEFAULT, ROPE, Variant
from tests.support.checking import BF16, E4M3, F16, F32

# Each row is a variant, its position encoding, and whether it has masks, ALiBi and soft caps.
BATCH_KERNELS = [
    (DEFAULT, {}, False),
    (DEFAULT, {}, True),
    (DEFAULT, ROPE, False),
    (Variant(BF16, BF16), {}, False),
    (Variant(F16, E4M3), {}, False),
    (Variant(BF16, BF16, 192), {}, False),
    (Variant(dim=64), {}, False),
]
LAYOUTS, INDEX_TYPES, OUT_TYPES = ("NHD", "HND"), (torch.int32, torch.int64), (F16, BF16)


def scale(draw, p, heads=0, unit=1.0):
    """A float, a tensor, or a tensor of one for each of `heads`."""
    values = [unit * x for x in draw.choices([0.5, 1.25, -1.0, 0.0], [4, 4, 3, 1], k=heads or 1)]
    form = draw.one_of(values[0], values)
    return form if form is not values and draw.flip() else p.tensor(form)


def sinks(draw, p):
    return p.tensor(3 * torch.randn(p.heads), draw.one_of(F32, F16, BF16))


def heads(draw, most_group=9):
    group, kv_heads = draw.randint(1, most_group), draw.randint(1, 3)
    return group * kv_heads, kv_heads


def page_size(draw):
    return draw.one_of(draw.randint(1, 40), draw.one_of(1, 8, 16, 64, 128, 256))


def logit_options(draw, p, position, modifiers):
    """Those that every form of attention but MLA has."""
    sm_scale = scale(draw, p, unit=p.q.shape[-1] ** -0.5)
    optional = {"window_left": draw.length() - 1, "sm_scale": sm_scale}
    if position:
        optional |= {"rope_scale": draw.one_of(0.5, 8.0), "rope_theta": draw.one_of(500.0, 1e6)}
    if modifiers:
        optional |= ALIBI | {"logits_soft_cap": draw.one_of(1.0, 30.0)}
    return draw.some_of(**optional) | position


def right_window_and_slopes(draw, p, modifiers, requests=None):
    """Those that the wrappers lack. A batch may have a row of slopes for each of its `requests`."""
    optional = {"window_right": draw.one_of(0, draw.randint(1, 4), draw.randint(1, 150), 2**31 - 1)}
    if modifiers:
        rows = [requests] if requests and draw.flip() else []
        optional["alibi_slopes"] = draw.strided(p.tensor(torch.rand(*rows, p.heads) ** 4 / 2))
    return draw.some_of(**optional)


def requests(draw, many_rows=True, uniform=False):
    def queries():
        if many_rows:
            return draw.one_of(1, draw.randint(0, 9), draw.randint(10, 150))
        return draw.one_of(1, draw.randint(0, 4))

    keys = [draw.length() * (draw.random() < 0.9) for _ in range(draw.randint(1, 7))]
    common = queries() or 1
    return [(common if uniform else queries(), count) for count in keys]


def scatter_batch(draw, p):
    """Lays the inputs out anew, and gives each index tensor its own type and strides."""
    p.q, p.k = draw.scattered(p.q), draw.scattered(p.k)
    if p.v is not None and not isinstance(p, Mla):
        p.v = draw.scattered(p.v)
    for name, x in p.metadata.items():
        if name != "kv_layout" and x.dtype != torch.uint8:
            x = x if x.dtype == torch.bool else x.to(draw.choice(INDEX_TYPES))
            p.metadata[name] = draw.strided(x)
