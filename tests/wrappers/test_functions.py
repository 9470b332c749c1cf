"""FlashInfer's batch functions that take no plan."""

import functools

import pytest
import torch
import torch.nn.functional as F

from flashinfer_lite import decode
from tests.attention.batches import DECODES, MIXED, Batch
from tests.support.checking import (
    BF16,
    E4M3,
    F32,
    assert_same_bits,
    poisoned,
)
from tests.support.running import capture
from tests.support.wrappers import (
    LN2,
    PAGE_LIST,
    Wrapped,
    check,
    deepseek,
    deepseek_lse,
    deepseek_problem,
    problem_for,
    steps_for,
    trtllm_context,
    trtllm_decode,
    trtllm_ragged,
    xqa_decode,
)


@pytest.mark.parametrize("stacked", [False, True])
def test_trtllm_decode_defaults_to_hnd_and_no_scale(device, stacked):
    problem = Batch(device, DECODES, q="uniform", layout="HND", stacked=stacked, sm_scale=1.0)
    problem.q.mul_(0.1)
    problem.metadata["kv_lens"] = problem.metadata["kv_lens"].view(torch.uint32)
    check(problem, trtllm_decode(problem))


def test_trtllm_decode_options(device):
    p = Batch(device, [(4, n) for n in (300, 2, 47)], q="uniform", causal=True, window_left=99)
    p.using(sm_scale=0.05, v_scale=1.5, sinks=p.tensor(range(8)), o_dtype=BF16)
    options = {"kv_layout": "NHD", "q_len_per_req": 4, "window_left": 99, "out_dtype": BF16}
    options |= {"sinks": p.options["sinks"], "o_scale": 3.0}
    check(p, trtllm_decode(p, bmm1_scale=0.05, bmm2_scale=0.5, **options))
    check(p, trtllm_decode(p, bmm1_scale=p.tensor(0.05), bmm2_scale=p.tensor(0.5), **options))
    options["bmm1_scale_log2"] = p.tensor([0.05 / LN2])
    check(p, trtllm_decode(p, bmm1_scale=7.0, bmm2_scale=0.5, **options))


def test_trtllm_decode_of_ragged_queries_over_keys_that_are_values(device):
    p = Batch(device, MIXED, layout="HND", causal=True, sm_scale=0.1)
    p.dense_v = p.dense_k
    ragged = {"cum_seq_lens_q": p.metadata["q_indptr"], "max_q_len": 150}
    check(p, trtllm_decode(p, kv_cache=p.k[:, None], bmm1_scale=0.1, **ragged))


@pytest.mark.parametrize("queries", [5, 35])
def test_trtllm_decode_with_a_tree_mask(device, queries):
    p = Batch(device, [(queries, 300), (queries, 47)], q="4-D", layout="HND", sm_scale=0.1)
    tree = p.masked("packed tree").metadata["tree_mask"]
    mask = F.pad(tree, (0, -tree.shape[-1] % 4)).view(torch.uint16)
    p.q = p.q.flatten(0, 1)
    check(p, trtllm_decode(p, bmm1_scale=0.1, q_len_per_req=queries, mask=mask))


@pytest.mark.parametrize("form", ["uniform", "inferred", "ragged"])
def test_trtllm_decode_of_one_token_ignores_the_mask(device, form):
    p = Batch(device, DECODES, layout="HND", sm_scale=0.1)
    options = {} if form == "uniform" else {"q_len_per_req": None}
    if form == "ragged":
        options |= {"cum_seq_lens_q": p.metadata["q_indptr"], "max_q_len": 1}
    mask = torch.zeros(len(DECODES), 1, 4, dtype=torch.uint8, device=device).view(torch.uint16)
    check(p, trtllm_decode(p, bmm1_scale=0.1, mask=mask, **options))


@pytest.mark.parametrize("longer", ["block_tables", "kv_lens", "block_tables kv_lens"])
def test_tables_and_lengths_may_be_longer_than_the_batch(device, longer):
    def padded(x):
        return torch.cat([x, torch.full_like(x, -1)])

    p = Batch(device, [(3, 300), (3, 47)], layout="HND", causal=True, sm_scale=0.1)
    p.metadata |= {name: padded(p.metadata[name]) for name in longer.split()}
    starts = p.metadata["q_indptr"]
    check(p, trtllm_decode(p, bmm1_scale=0.1, q_len_per_req=3))
    check(p, trtllm_decode(p, bmm1_scale=0.1, q_len_per_req=None, cum_seq_lens_q=starts))
    for offsets in starts, padded(starts):
        check(p, trtllm_context(p, bmm1_scale=0.1, cum_seq_lens_q=offsets))
    tree = p.masked("packed tree").metadata["tree_mask"]
    mask = F.pad(tree, (0, 3, 0, 6)).view(torch.uint16).view(4, 3, 2)
    check(p, trtllm_decode(p, bmm1_scale=0.1, q_len_per_req=3, mask=mask))


@pytest.mark.parametrize(
    "options, causal",
    [({}, True), ({"causal": False}, False), ({"causal": False, "window_right": 0}, True)],
    ids=str,
)
def test_trtllm_context(device, options, causal):
    p = Batch(device, MIXED, layout="HND", stacked=causal, causal=causal, window_left=200)
    p.using(sm_scale=0.1, v_scale=0.5, sinks=p.tensor(range(8)))
    scales = {"bmm1_scale": 0.1, "bmm2_scale": p.tensor(0.5)}
    check(p, trtllm_context(p, window_left=200, sinks=p.options["sinks"], **scales, **options))


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_deepseek_prefill(device, dtype):
    p = deepseek_problem(device, dtype).using(sm_scale=0.0625, v_scale=0.5)
    pairs = poisoned((2, 130, 4, 2), F32, device)
    out, lse = deepseek(p, scale_bmm1=0.0625, scale_bmm2=0.5, return_lse=True, lse=pairs)
    assert lse is pairs
    check(p, (out, deepseek_lse(lse, dtype)))
    on_device = {"scale_bmm1_d": p.tensor([0.0625]), "scale_bmm2_d": p.tensor([0.5])}
    check(p, (deepseek(p, scale_bmm1=3.0, scale_bmm2=3.0, **on_device), lse[..., 0] / LN2))
    assert_same_bits("default scales", [deepseek(p)], [deepseek(p, scale_bmm1=1, scale_bmm2=1)])


@pytest.mark.gpu
def test_the_functions_neither_wait_nor_copy():
    """Capture fails on either, with scales of both kinds."""
    paged, padded = Batch("cuda", DECODES, layout="HND"), deepseek_problem("cuda")
    scale, pairs = paged.tensor([0.5]), poisoned((2, 130, 4, 2), F32, "cuda")

    def calls():
        return [
            *trtllm_decode(paged, bmm1_scale=0.1, bmm2_scale=scale),
            *trtllm_context(paged, bmm1_scale=scale, bmm2_scale=0.1),
            *deepseek(padded, scale_bmm1=0.1, scale_bmm2_d=scale, return_lse=True, lse=pairs),
        ]

    calls()
    graph, results = capture(calls)
    scale.fill_(0.25)
    expected = [x.clone() for x in calls()]
    pairs.zero_()
    graph.replay()
    assert_same_bits("replay", results, expected)


def test_xqa_decode_defaults_to_nhd_and_groups_the_rows_of_a_request(device):
    p = Batch(device, [(4, n) for n in (300, 5, 47)], q="uniform", causal=True, window_left=99)
    p.using(sm_scale=0.05, v_scale=1.5, sinks=p.tensor(range(8)))
    options = {"kv_layout": "NHD", "q_len_per_req": 4, "window_left": 99, "o_scale": 3.0}
    options |= {"bmm1_scale": 0.05, "bmm2_scale": p.tensor(0.5), "sinks": p.options["sinks"]}
    expected, lse = trtllm_decode(p, **options)
    check(p, (expected, lse))
    del options["kv_layout"]
    grouped = expected.unflatten(0, (3, 4))
    assert_same_bits("new", [xqa_decode(p, **options)], [grouped])
    for like in expected, grouped:
        out = poisoned(like.shape, like.dtype, device)
        assert xqa_decode(p, out=out, **options) is out
        assert_same_bits("out", [out], [like])


def test_xqa_decode_of_ragged_drafts_with_a_mask(device):
    p = Batch(device, [(5, 300), (1, 9), (3, 47)], layout="HND", sm_scale=0.1)
    tree, starts = p.masked("packed tree").metadata["tree_mask"], p.metadata["q_indptr"]
    options = {"bmm1_scale": 0.1, "mask": F.pad(tree, (0, -tree.shape[-1] % 4)).view(torch.uint16)}
    _, lse = trtllm_decode(p, cum_seq_lens_q=starts, **options)
    check(
        p, (xqa_decode(p, kv_layout="HND", q_len_per_req=5, q_cu_seq_lens=starts, **options), lse)
    )


@pytest.mark.parametrize("causal", [False, True])
def test_trtllm_ragged_attention(device, causal):
    p = Batch(device, MIXED, kv="ragged", causal=causal, window_left=200)
    p.using(sm_scale=0.1, v_scale=0.5, sinks=p.tensor(range(8)))
    options = {"bmm1_scale": 0.1, "bmm2_scale": p.tensor(0.5), "window_left": 200}
    options |= {"is_causal": causal, "attention_sinks": p.options["sinks"]}
    check(p, trtllm_ragged(p, **options))
    longer = {"cum_seq_lens_kv": F.pad(p.metadata["kv_indptr"], (0, 2), value=-1)}
    check(p, trtllm_ragged(p, **options, **longer))
    with pytest.raises(ValueError, match="sage_attn_sfs is"):
        trtllm_ragged(p, sage_attn_sfs=(None, p.tensor([1.0]), None, None))


@pytest.mark.parametrize("graph", [False, True])
def test_fast_decode_plan_in_place_of_a_wrappers_plan(device, graph):
    first, *later = (p.using(o_dtype=BF16) for p in steps_for("decode", device))
    wrapped = Wrapped("decode", first, graph)
    wrapper = wrapped.wrapper
    wrapper.plan(*map(first.metadata.get, PAGE_LIST), 8, 2, 128, 16, o_data_type=BF16)
    wrapper.plan = functools.partial(decode.fast_decode_plan, wrapper)
    for p in later:
        offsets, sizes = p.metadata["kv_indptr"].cpu(), (p.heads, p.kv_heads, p.q.shape[-1], 16)
        wrapper.plan(*map(p.metadata.get, PAGE_LIST), *sizes, global_override_indptr_cpu=offsets)
        wrapped.check(p)


def test_engines_may_share_a_workspace_and_name_a_back_end(device):
    p = problem_for("decode", device)
    wrapped, other = Wrapped("decode", p), Wrapped("paged", problem_for("paged", device)).wrapper
    wrapped.wrapper._int_workspace_buffer = other._int_workspace_buffer
    assert other._int_workspace_buffer.device.type == device and other._backend == "auto"
    wrapped.wrapper._backend = "fa2"
    wrapped.plan(p).check(p)
