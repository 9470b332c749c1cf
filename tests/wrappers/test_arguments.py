"""What FlashInfer's batch functions and wrappers refuse."""

import inspect

import pytest
import torch

from tests.attention.batches import DECODES
from tests.attention.problems import Variant
from tests.support.checking import (
    BF16,
    E4M3,
    F16,
    POISON,
    bits,
    poisoned,
)
from tests.support.wrappers import (
    WRAPPERS,
    Wrapped,
    entry_point,
    every_wrapper,
    lengths_of,
    mask_of,
    on_host,
    prefill_wrappers,
    problem_for,
    steps_for,
    table_of,
)

ENTRY_POINTS = [f"{kind} {method}" for kind in WRAPPERS for method in ("init", "plan", "run")]
ENTRY_POINTS += ["trtllm decode", "trtllm context"]
# The unsupported options that are not annotated as None, with a value that turns each on.
UNSUPPORTED = {
    "variant_owns_mask": True,
    **dict.fromkeys(["use_token_head_sf", "v_sf_swizzled", "use_profiler", "skip_softmax"], True),
    **dict.fromkeys(["cp_world", "cp_rank", "sparse_top_k", "window_right"], 4),
    "token_pos_in_items_len": 4,
    **dict.fromkeys(["enable_block_sparse_attention", "uses_spcompress"], True),
    "uses_shared_paged_kv_idx": False,
    "output_scale": "per-tensor",
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_unsupported_options_raise(name):
    function, call = entry_point(name)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is None or parameter.name in UNSUPPORTED:
            call(**{parameter.name: parameter.default})
            with pytest.raises(ValueError, match=f"^{parameter.name} is .* not supported"):
                call(**{parameter.name: UNSUPPORTED.get(parameter.name, torch.ones(2))})


@pytest.mark.parametrize(
    "name, options, words",
    [
        ("decode init", {"kv_layout": "NDH"}, "kv_layout"),
        ("decode init", {"use_cuda_graph": True}, "buffer for kv_indptr is None"),
        ("mla init", {"use_cuda_graph": True, "kv_indptr": torch.ones(3)}, "float32"),
        ("decode plan", {"q_data_type": "half precision"}, "q_data_type"),
        ("decode plan", {"q_len_per_req": 0}, "q_len_per_req"),
        ("decode plan", {"seq_lens": [5, 20]}, "seq_lens is list"),
        ("decode plan", {"seq_lens": torch.ones(2)}, "seq_lens is torch.float32"),
        ("decode run", {"q_len_per_req": 2}, r"q is .* \[4, 8, 128\]"),
        ("paged plan", {"custom_mask": torch.ones(25)}, "custom_mask"),
        ("decode run", {"q_len_per_req": 0}, "q_len_per_req"),
        ("decode run", {"scale_k": "2", "k_scale": 2.0}, "scale_k is '2'"),
        ("decode plan", {"page_size": 0}, "page_size is 0"),
        ("paged run", {"lse_base": "e"}, "lse_base"),
        ("paged run", {"lse_layout": "HN", "lse": torch.ones(2, 8)}, "lse is"),
        ("ragged run", {"lse_layout": "N"}, "lse_layout"),
        ("ragged run", {"o_scale": 0}, "o_scale"),
        ("mla plan", {"sm_scale": None}, "sm_scale"),
        ("mla plan", {"kv_data_type": E4M3}, "kv_data_type"),
        ("mla plan", {"output_dtype": BF16}, "output_dtype"),
        ("mla plan", {"lse_mode": "ln"}, "lse_mode"),
        ("mla plan", {"block_tables": torch.ones(2, 1)}, "both"),
        ("mla run", {"query": torch.ones(2, 16, 576)}, "query"),
        ("trtllm decode", {"q_len_per_req": 3}, "q_len_per_req"),
        ("trtllm decode", {"kv_cache": None}, "kv_cache"),
        ("trtllm decode", {"mask": torch.ones(2, 2)}, "mask"),
        ("trtllm context", {"batch_size": 3}, "batch_size"),
        ("deepseek", {"seq_len": 129}, "seq_len"),
        ("deepseek", {"scale_softmax": 0.07}, "scale_softmax"),
        ("deepseek", {"return_lse": True}, "lse is None"),
        ("deepseek", {"lse": torch.ones(2, 130, 4)}, "lse is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(name, options, words):
    with pytest.raises((ValueError, TypeError), match=f"(?=.*; expected ).*{words}"):
        entry_point(name)[1](**options)


@every_wrapper
def test_tensors_must_match_the_plan(kind):
    problem = problem_for(kind, "cpu", DECODES)
    wrapped = Wrapped(kind, problem)
    with pytest.raises(RuntimeError, match="no plan"):
        wrapped.run(problem)
    wrapped.plan(problem)
    forms = [{"heads": 8}, {"dtype": BF16}]
    if kind != "mla":
        forms = [{"heads": (4, 2)}, {"heads": (8, 4)}, {"layout": "HND"}]
        forms += [
            {"variant": v} for v in (Variant(BF16, BF16), Variant(F16, E4M3), Variant(dim=64))
        ]
    forms += [] if kind == "ragged" else [{"page_size": 8}]
    forms += [{"requests": DECODES * 2}] if kind == "decode" else []
    for form in forms:
        other = problem_for(kind, "cpu", **{"requests": DECODES} | form)
        out = poisoned((*other.q.shape[:-1], other.value_dim), other.q.dtype, "cpu")
        with pytest.raises(ValueError, match="expected .* as planned"):
            wrapped.run(other, out=out)
        assert (bits(out) == POISON).all()


@every_wrapper
def test_a_plan_that_does_not_fit_the_buffers_leaves_the_last_one(device, kind):
    first, second, _ = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph=True).plan(first)
    for name in wrapped.names:
        x = second.metadata[name]
        too_long = second.metadata | {name: torch.cat([x, x[-1:].repeat(10)])}
        with pytest.raises(ValueError, match=f"{name} has shape .* buffer"):
            wrapped.plan(second, too_long)
    wrapped.check(first)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "buffers"])
@pytest.mark.parametrize(
    "kind, name, value",
    [
        *((kind, "last_page_len", n) for kind in ("decode", "paged") for n in (0, -1, 17)),
        *((kind, "kv_indptr", 10**4) for kind in ("decode", "paged", "mla")),
        *((kind, "kv_indptr", 0) for kind in WRAPPERS),
        *((kind, "q_indptr", -1) for kind in ("paged", "ragged", "mla")),
        *((kind, "kv_lens", n) for kind in WRAPPERS for n in (-1, 10**4)),
    ],
)
def test_host_metadata_that_contradicts_itself(device, graph, kind, name, value):
    first, second, _ = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph).plan(first)
    host = {"kv_lens": lengths_of(second, "cpu")} | on_host(second)
    host[name][1] = value
    lengths = {"seq_lens": host["kv_lens"]} if name == "kv_lens" and kind != "mla" else {}
    with pytest.raises(ValueError, match=rf"^{name}\[1\] is {value}; expected"):
        wrapped.plan(second, host, **lengths)
    wrapped.check(first)


@pytest.mark.parametrize("kind", ["decode", "paged", "mla"])
def test_fewer_indices_than_the_offsets_name(device, kind):
    """The rest would be an earlier plan's pages, which are still in the buffer."""
    first, second, _ = steps_for(kind, device)
    wrapped, host = Wrapped(kind, first, graph=True).plan(first), on_host(second)
    for indices in host["page_indices"], second.metadata["page_indices"]:
        too_few = host | {"page_indices": indices[: host["kv_indptr"][-1] - 1]}
        with pytest.raises(ValueError, match=r"^kv_indptr\[6\] .* the length of page_indices"):
            wrapped.plan(second, too_few)
    wrapped.check(first)


@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_host_metadata_that_is_never_read_may_hold_anything(device, kind):
    p = problem_for(kind, device)
    wrapped, host = Wrapped(kind, p, graph=True), on_host(p)
    for padding in 0, 1:
        host["last_page_len"][lengths_of(p, "cpu") == 0] = padding
        wrapped.plan(p, host).check(p)
    host["last_page_len"].zero_()
    wrapped.plan(p, host, seq_lens=lengths_of(p, "cpu")).check(p)
    host["page_indices"], host["kv_indptr"] = host["page_indices"][:0], host["kv_indptr"] * 0
    wrapped.plan(p, host, seq_lens=lengths_of(p, "cpu"), block_tables=table_of(p)).check(p)


@prefill_wrappers
def test_masks_that_do_not_fit_in_graph_mode(kind):
    problem = problem_for(kind, "cpu", [(150, 400)]).masked("flat")
    wrapped = Wrapped(kind, problem, graph=True)
    with pytest.raises(ValueError, match="mask has shape .7500.; expected at most .7000."):
        wrapped.plan(problem, **mask_of(problem))
    with pytest.raises(RuntimeError, match="shorter than its requests need"):
        wrapped.plan(problem, custom_mask=mask_of(problem)["custom_mask"][:100])
