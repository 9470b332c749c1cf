"""Random problems for RoPE and `rope_append`, and their calls for the tests of every operator."""

import inspect

import torch

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.page.cases import new_cache, offsets_of, rows_of
from tests.support.checking import (
    E4M3,
    F16,
    F32,
    F64,
    assert_no_faults,
    bits,
    changed_bits,
    describe,
    misrounded,
    placed,
    randn,
    roundoff,
    stray_writes,
)
from tests.support.running import Call

ROPES = [name for name in fl.__all__ if name.startswith("apply_")]
FREQUENCY_OPTIONS = {
    *("rope_scale", "rope_theta", "low_freq_factor", "high_freq_factor", "old_context_len")
}
TABLE_ROWS = 50
# As shares of a head's largest element. The second is what the documented error of an angle does.
ARITHMETIC_ERROR, ANGLE_ERROR = 16 * roundoff(F32), 2e-6


def table_of(rotary_dim, dtype, device, rows=TABLE_ROWS):
    return placed(reference.cos_sin_table(torch.arange(rows), rotary_dim).to(device, dtype))


def random_indices(count, limit, device, dtype=torch.int32):
    return placed(torch.randint(limit, [count]).to(device, dtype))


def slack_of(truth, share):
    return share * truth.abs().nan_to_num(0).amax(-1, keepdim=True)


class Rope:
    """A call of one of `ROPES`. Tests may change `arguments` before a check.

    `types` are those of the input and the table. `lengths` are the requests' numbers of tokens.
    """

    def __init__(
        self, name, device, lengths=(5, 0, 1, 7), heads=(4, 2), dim=128, types=(F16, F32),
        rotary_dim=None, interleave=False, index=torch.int32, **options,
    ):  # fmt: skip
        self.name, self.function, self.dim, tokens = name, getattr(fl, name), dim, sum(lengths)
        q, k = (placed(randn((tokens, count, dim), types[0], device)) for count in heads)
        if "cos_sin" in name:
            given = {"query": q.flatten(1), "key": k.flatten(1), "head_size": dim}
            given["positions"] = random_indices(tokens, TABLE_ROWS, device, index)
            given["cos_sin_cache"] = table_of(rotary_dim or dim, types[1], device)
            given["is_neox"] = not interleave
        else:
            given = {"q": q, "k": k, "rotary_dim": rotary_dim, "interleave": interleave}
            if "pos_ids" in name:
                given["pos_ids"] = random_indices(tokens, 2**20, device, index)
            else:
                given["indptr"] = placed(offsets_of(lengths, device, index))
                given["offsets"] = random_indices(len(lengths), 2**20, device, index)
        self.arguments = given | options

    def angles(self):
        """Each token's cosines and sines, whether pairs are neighbours, and the error allowed."""
        bound = inspect.signature(self.function).bind(**self.arguments)
        bound.apply_defaults()
        given = bound.arguments
        if "cos_sin_cache" in given:
            rows = given["cos_sin_cache"][given["positions"]]
            return rows, not given["is_neox"], ARITHMETIC_ERROR
        positions = given.get("pos_ids")
        if positions is None:
            positions = torch.zeros(len(given["q"]), dtype=torch.int64)  # This does not rotate.
            indptr = given["indptr"].tolist()
            for begin, end, first in zip(
                indptr, indptr[1:], given["offsets"].tolist(), strict=False
            ):
                positions[begin:end] = torch.arange(first, first + end - begin)
        rows = reference.cos_sin_table(
            positions.to(given["q"].device),
            given["rotary_dim"] or self.dim,
            is_llama31="llama31" in self.name,
            **{name: given[name] for name in given.keys() & FREQUENCY_OPTIONS},
        )
        return rows, given["interleave"], ARITHMETIC_ERROR + ANGLE_ERROR

    def check(self):
        """Returns the rotated q and k."""
        __tracebackhide__ = True
        given, (rows, interleave, share) = self.arguments, self.angles()
        inputs = {name: given[name] for name in ("q", "k", "query", "key") if name in given}
        before, results = [x.clone() for x in inputs.values()], self.function(**given)
        faults, rotated = [*map(stray_writes, inputs, inputs.values())], rows.shape[1]
        if self.name.endswith("inplace"):
            assert results is None
            results = [*inputs.values()]
        else:
            faults += map(changed_bits, inputs, inputs.values(), before)
        for name, out, x in zip(inputs, results, before, strict=True):
            assert (out.shape, out.dtype) == (x.shape, x.dtype)
            if x.dim() == 2:
                out, x = (t.unflatten(1, (x.shape[1] // self.dim, self.dim)) for t in (out, x))
            truth = reference.rope(x[..., :rotated], rows, interleave, F64)
            faults.append(misrounded(name, out[..., :rotated], truth, slack_of(truth, share)))
            faults.append(changed_bits(f"{name}'s rest", out[..., rotated:], x[..., rotated:]))
        assert_no_faults(f"{self.name} {describe(given)}", *faults)
        return results


class Fused:
    """A call of `rope_append`. A quarter of its tokens are padding.

    `types` are those of the input, the table, the weights and the cache. None leaves one out.
    """

    function = staticmethod(fl.rope_append)

    def __init__(
        self, device, tokens=13, heads=(4, 2), dims=(128, 128), types=(F16, F32, F16, F16),
        rotary_dim=None, page_size=16, kv_layout="NHD", index=torch.int32, **options,
    ):  # fmt: skip
        dtype, table, weight, cache = types
        shapes = {"q": (heads[0], dims[0]), "k": (heads[1], dims[0]), "v": (heads[1], dims[1])}
        given = {n: placed(randn((tokens, *shape), dtype, device)) for n, shape in shapes.items()}
        pages = tokens // (page_size or 1) + 3
        for name in "kv":
            given[f"{name}_cache"] = new_cache(pages, page_size, given[name], cache, kv_layout)
        slots = torch.randperm(pages * (page_size or 1))[:tokens]
        slots[3::4] = -1
        given |= {"slots": placed(slots.to(device, index)), "kv_layout": kv_layout}
        if table:
            given["positions"] = random_indices(tokens, TABLE_ROWS, device, index)
            given["cos_sin_cache"] = table_of(rotary_dim or dims[0], table, device)
        for name in ["q_weight", "k_weight"] if weight else []:
            given[name] = placed(randn(dims[:1], weight, device))
        self.arguments = given | options

    def truth(self, name):
        """The float64 values of q, k or v after the call, and how many columns it changes."""
        given = self.arguments
        x, weight, changed = given[name].double(), given.get(f"{name}_weight"), 0
        if weight is not None:
            x, changed = (
                reference.norm(x, weight, eps=given.get("eps", 1e-6), dtype=F64),
                x.shape[2],
            )
        if name != "v" and given.get("cos_sin_cache") is not None:
            rows = given["cos_sin_cache"][given["positions"]]
            x = reference.rope(x, rows, not given.get("is_neox", True), F64)
            changed = max(changed, rows.shape[1])
        return x, changed

    def check(self):
        __tracebackhide__ = True
        given, layout = self.arguments, self.arguments["kv_layout"]
        names = [name for name in "qkv" if given[name] is not None]
        before = {name: (given[name].clone(), *self.truth(name)) for name in names}
        old_rows = {name: rows_of(given[f"{name}_cache"], layout) for name in "kv"}
        assert self.function(**given) is None
        faults = [stray_writes(name, given[name]) for name in [*names, "k_cache", "v_cache"]]
        is_stored = given["slots"] >= 0
        slots = given["slots"][is_stored].long()
        for name, (old, truth, changed) in before.items():
            x, slack = given[name], slack_of(truth, 2 * ARITHMETIC_ERROR)
            faults.append(misrounded(name, x[..., :changed], truth[..., :changed], slack))
            faults.append(changed_bits(f"{name}'s rest", x[..., changed:], old[..., changed:]))
            if name == "q":
                continue
            rows, expected = rows_of(given[f"{name}_cache"], layout), old_rows[name]
            if rows.dtype == x.dtype:
                bits(expected)[slots] = bits(x)[is_stored]
            else:
                scale = torch.as_tensor(given.get(f"{name}_scale", 1.0), device=x.device).view(
                    -1, 1
                )
                bits(expected)[slots] = stored = bits(rows)[slots]
                truth, slack = ((t / scale)[is_stored] for t in (truth, slack))
                faults.append(
                    misrounded(f"fp8 {name}", stored.view(rows.dtype), truth, slack.abs())
                )
            faults.append(changed_bits(f"{name}_cache", rows, expected))
        assert_no_faults(f"rope_append {describe(given)}", *faults)


def rope(name, plan=None, **form):
    def make(device):
        problem = Rope(name, device, **form)
        return Call(problem.function, problem.arguments, plan or {})

    return make


def fused(plan=None, **form):
    return lambda device: Call(fl.rope_append, Fused(device, **form).arguments, plan or {})


def fused_fp8(device):
    scales = {"k_scale": torch.tensor(0.02), "v_scale": torch.tensor([0.01, 0.03])}
    scales = {name: x.to(device) for name, x in scales.items()}
    return fused(types=(F16, F32, F16, E4M3), **scales)(device)


CALLS = {
    **{name: rope(name) for name in ROPES},
    "rope_append": fused(),
    "rope_append fp8": fused_fp8,
    "rope_append only stores": fused(types=(F16, None, None, F16)),
}

KERNEL_PATHS = {
    "rope many heads": rope("apply_rope", {"sm_count": 1}, heads=(15, 1)),
    "rope_append many heads": fused({"sm_count": 1}, heads=(15, 1), rotary_dim=64),
}
for path, dim in {"head dim 96": 96, "vector loop": 1040, "scalar loop": 70}.items():
    KERNEL_PATHS[f"rope {path}"] = rope("apply_rope_pos_ids", dim=dim, interleave=True)
    KERNEL_PATHS[f"rope_append {path}"] = fused(dims=(dim, dim), rotary_dim=64)

TRACED = ["apply_llama31_rope", "apply_rope_with_cos_sin_cache_inplace", "rope_append fp8"]
