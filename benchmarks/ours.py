"""flashinfer_lite as a contender."""

import functools
from dataclasses import replace

import torch

import flashinfer_lite
from flashinfer_lite.jit import prebuild

from .harness.spec import Call, Contender
from .problems.attention import Attention
from .problems.batch import Batch, Metadata, Requests, sinks_of
from .problems.cascade import SharedPrefix
from .problems.layer import Gated, Indexing, LayerProblem, Mask, Projected
from .problems.linear import DecodeLayer, Product
from .problems.masks import Masked
from .problems.mla import SM_SCALE, WIDTHS, Absorbed
from .problems.norm import Norm
from .problems.sampling import SamplingProblem


def single(problem: Attention) -> Contender:
    def bind(q, k, v, tensors) -> Call:
        function = getattr(flashinfer_lite, problem.function)
        return functools.partial(function, q, k, v, **problem.options, **tensors)

    return Contender("ours", problem, bind, needs=_attention_needs("attention", problem))


def masked(problem: Masked) -> list[Contender]:
    """With a bool mask, with a packed one, and with a bool one as a batch of one over pages."""

    def alone(argument: str, q, k, v, masks) -> Call:
        mask = {argument: masks[argument]}
        return functools.partial(flashinfer_lite.single_prefill_with_kv_cache, q, k, v, **mask)

    def paged(q, k, v, masks) -> Call:
        requests, mask = Requests((len(k),), (len(q),)), masks["custom_mask"].flatten()
        metadata = requests.metadata(q.device)
        caches = (requests.paged(rows, metadata) for rows in (k, v))
        offsets = torch.tensor([0, len(mask)], device=q.device)
        options = {"causal": False, "custom_mask": mask, "mask_indptr": offsets}
        options = _describe(requests, metadata) | options
        return functools.partial(flashinfer_lite.batch_attention, q, *caches, **options)

    forms = [
        ("ours", functools.partial(alone, "custom_mask"), "attention"),
        ("ours_packed", functools.partial(alone, "packed_custom_mask"), "attention"),
        ("ours_paged", paged, "batch"),
    ]
    form = replace(problem.unmasked, mask=True)
    return [
        Contender(name, problem, bind, needs=_attention_needs(operator, form))
        for name, bind, operator in forms
    ]


def batch(problem: Batch, name: str = "ours", **given: object) -> Contender:
    def bind(q, k, v, metadata) -> Call:
        options = _describe(problem.requests, metadata) | problem.form.options | sinks_of(metadata)
        return functools.partial(flashinfer_lite.batch_attention, q, k, v, **options | given)

    return Contender(name, problem, bind, needs=_attention_needs("batch", problem.form))


def told_of_prefix(problem: SharedPrefix, name: str, keys: int) -> Contender:
    """The plain call on the whole tables, told that the requests share their first `keys`."""
    plain = batch(problem, name)

    def bind(q, *others) -> Call:
        length = torch.full((1,), keys, dtype=torch.int32, device=q.device)
        return functools.partial(plain.bind(q, *others), shared_prefix_len=length)

    return replace(plain, bind=bind)


def cascade(problem: SharedPrefix) -> Contender:
    def bind(q, *others) -> Call:
        return problem.cascade_run(flashinfer_lite, q.new_empty(0), q, *others)

    _, merge = _needs("merge", problem.form.dtypes[0])
    return Contender("ours", problem, bind, needs=(*_attention_needs("batch", problem.form), merge))


def absorbed(problem: Absorbed) -> Contender:
    def bind(q, cache, metadata) -> Call:
        tensors = (*q.split(WIDTHS, -1), *cache.split(WIDTHS, -1))
        options = _describe(problem.requests, metadata) | {"sm_scale": SM_SCALE}
        return functools.partial(flashinfer_lite.mla_attention, *tensors, **options)

    return Contender("ours", problem, bind, needs=_needs("mla", torch.bfloat16))


def expanded(problem: Batch) -> Contender:
    def bind(q, k, v, _) -> Call:
        q, k, v = problem.as_dense(q, k, v)
        _, tokens, heads, head_dim = q.shape
        out = torch.empty(v.shape, dtype=torch.bfloat16, device=v.device)
        return functools.partial(
            flashinfer_lite.prefill.fmha_v2_prefill_deepseek,
            *(q, k, v, out, heads, head_dim, tokens),
            scale_softmax=1.0,
            scale_bmm1=SM_SCALE,
        )

    return replace(batch(problem), bind=bind, as_ours=lambda out: out.flatten(0, 1))


def norm(problem: Norm) -> Contender:
    bind = functools.partial(functools.partial, getattr(flashinfer_lite, problem.form))
    needs = _needs(
        "norm",
        torch.bfloat16,
        weight_dtypes=_names(problem.weight_dtype),
        norm_out_dtypes=_names(problem.out_dtype),
    )
    return Contender("ours", problem, bind, needs=needs)


def layer(problem: LayerProblem) -> Contender:
    def bind(t) -> Call:
        if not isinstance(problem, Projected) or problem.form != "fused":
            return problem.bind(flashinfer_lite, t)
        return functools.partial(
            flashinfer_lite.rope_append,
            *(t.q, t.k, t.v, t.k_cache, t.v_cache, t.slots),
            positions=t.positions,
            cos_sin_cache=t.table,
            q_weight=t.q_weight,
            k_weight=t.k_weight,
        )

    if isinstance(problem, Projected):
        needs = _needs("rope", torch.bfloat16, kv_dtypes=_names(problem.cache_dtype))
    else:
        operator = {Gated: "activation", Mask: "packbits", Indexing: "page"}[type(problem)]
        needs = _needs(operator, torch.bfloat16)
    return Contender("ours", problem, bind, needs=needs)


def linear(problem: Product) -> Contender:
    bind = functools.partial(functools.partial, flashinfer_lite.linear)
    return Contender("ours", problem, bind, needs=_needs("linear", torch.bfloat16))


def decode_layer(problem: DecodeLayer) -> Contender:
    project = functools.partial(flashinfer_lite.linear, constant_weight=True)

    def six_launches(t) -> tuple[torch.Tensor]:
        x = t.hidden
        q, k, v = problem.split(project(x, t.qkv, norm_weight=t.attention_norm))
        rope = {"positions": t.positions, "cos_sin_cache": t.table}
        norms = {"q_weight": t.q_norm, "k_weight": t.k_norm}
        flashinfer_lite.rope_append(q, k, v, *t.caches, t.slots, **rope, **norms)
        paging = _describe(problem.attention.requests, t.metadata)
        mixed = flashinfer_lite.batch_attention(q, *t.caches, **paging)
        project(mixed.flatten(1), t.output, residual=x, out=x)
        inner = project(x, t.gate_up, norm_weight=t.mlp_norm, activation="silu")
        return (project(inner, t.down, residual=x, out=x),)

    others = (_needs(operator, torch.bfloat16)[1] for operator in ("linear", "rope"))
    needs = (*_attention_needs("batch", problem.attention.form), *others)
    bind = functools.partial(functools.partial, six_launches)
    return Contender("ours", problem, bind, needs=needs)


def serving_needs() -> tuple:
    """What an engine may call for a dense bf16 model with a paged cache, at head dim 128."""
    operators = tuple(sorted(set(prebuild.OPERATORS) - {"attention", "mla", "merge"}))
    return _build, prebuild.Selection((), operators, ("bfloat16",))


def sampling(problem: SamplingProblem) -> Contender:
    bind = functools.partial(problem.bind, flashinfer_lite)
    return Contender("ours", problem, bind, needs=_needs("sampling", torch.bfloat16))


def _describe(requests: Requests, metadata: Metadata) -> dict:
    """The arguments that describe a batch, from an engine that knows its longest query."""
    names = ["block_tables", "kv_lens"] if requests.page_size else ["kv_indptr"]
    prefill = {"q_indptr": metadata["q_indptr"], "max_q_len": max(requests.queries), "causal": True}
    return {name: metadata[name] for name in names} | ({} if requests.decode else prefill)


def _names(dtype: torch.dtype) -> tuple[str]:
    return (str(dtype).removeprefix("torch."),)


def _attention_needs(operator: str, form: Attention) -> tuple:
    dtype, kv_dtype = form.dtypes
    variant = {"head_dims": (form.head_dims,), "rope": form.rope, "modifiers": form.mask}
    return _needs(operator, dtype, kv_dtypes=_names(kv_dtype), **variant)


def _needs(operator: str, dtype: torch.dtype, **fields: object) -> tuple:
    return _build, prebuild.Selection((), (operator,), _names(dtype), **fields)


def _build(selections: set[prebuild.Selection], capability: int) -> None:
    lists = (replace(each, capabilities=[capability]).variants() for each in selections)
    prebuild.build(sorted({variant for variants in lists for variant in variants}))
