"""A CUDA graph of a wrapper's run follows each later plan, unless that plan is refused."""

import copy
import gc
import inspect
import time
import weakref

import pytest
import torch

from flashinfer_lite import _native, mla
from tests.attention.batches import Capacity
from tests.support.checking import BF16, E4M3, assert_same_bits
from tests.support.running import capture, no_waits
from tests.support.wrappers import (
    WRAPPERS,
    Graph,
    Wrapped,
    check,
    every_wrapper,
    lengths_of,
    mask_of,
    on_host,
    prefill_wrappers,
    problem_for,
    steps_for,
    table_of,
)

paged_wrappers = pytest.mark.parametrize("kind", ["decode", "paged"])
AS_CAPTURED = "; expected .* a CUDA graph has captured"

# For each parameter of plan(), a value that the first plan does not have. A graph keeps these.
KEPT = {
    **dict.fromkeys(["num_qo_heads", "num_kv_heads", "num_heads"], 4),
    **dict.fromkeys(["head_dim", "head_dim_qk", "head_dim_vo"], 64),
    **dict.fromkeys(["q_data_type", "o_data_type"], BF16),
    **dict.fromkeys(["logits_soft_cap", "sm_scale", "rope_scale", "rope_theta"], 2.0),
    **{"kv_data_type": E4M3, "page_size": 128, "pos_encoding_mode": "ALIBI", "window_left": 30},
    **{"causal": None, "is_causal": True, "q_len_per_req": 2},
    **{"batch_invariant": True, "disable_split_kv": True, "fixed_split_size": 128},
}
# These change no result, or no result of a run that was captured.
FREE = {
    **dict.fromkeys(["max_token_per_sequence", "max_sequence_kv", "uniform_q_len", "max_q_len"], 1),
    **dict.fromkeys(["use_fp16_qk_reduction", "use_sinks", "has_sinks"], True),
    **dict.fromkeys(["query_layout", "kv_cache_layout"], "split"),
    **dict.fromkeys(["qo_indptr_cpu", "kv_indptr_cpu"], torch.arange(7)),
    **{"non_blocking": False, "enable_pdl": False, "lse_mode": "base2", "scale_mode": "bmm-scalar"},
    **{"data_type": BF16, "output_dtype": torch.float16},  # The other types override the first.
}
# These have tests of their own below.
METADATA = {
    *("indptr", "indices", "last_page_len", "qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"),
    *("paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len", "seq_lens", "block_tables"),
    *("custom_mask", "packed_custom_mask", "metadata", "cum_seq_lens_q"),
}
# These have one value that any plan accepts, as have those that are annotated as None.
CONSTANT = {
    *("window_right", "use_token_head_sf", "v_sf_swizzled", "use_profiler"),
    *("token_pos_in_items_len", "head_dim_ckv", "head_dim_kpe", "output_scale", "skip_softmax"),
}


def assert_refused(wrapped, problem, words=AS_CAPTURED, metadata=None, **options):
    __tracebackhide__ = True
    buffers, plan = wrapped.wrapper._buffers.values(), wrapped.wrapper._planned
    before = [x.clone() for x in buffers]
    with pytest.raises(ValueError, match=words):
        wrapped.plan(problem, metadata, **options)
    assert_same_bits(options, buffers, before)
    assert wrapped.wrapper._planned is plan


@every_wrapper
def test_a_later_plan_that_differs_in_any_option(device, kind):
    first, *later = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph=True).plan(first)
    graph, expected = Graph(wrapped, first), [p.expectation() for p in later]
    signature = inspect.signature(wrapped.wrapper.plan).parameters
    names = {name for name, x in signature.items() if x.annotation is not None}
    assert names <= {*KEPT, *FREE, *METADATA, *CONSTANT}

    for name in sorted(names & KEPT.keys()):
        change = {name: kind != "mla" if name == "causal" else KEPT[name]}
        if kind == "mla" and name.endswith("data_type"):
            change = {"q_data_type": BF16, "kv_data_type": BF16}
        assert_refused(wrapped, later[0], **change)
    check(first, graph.replay())

    for step, name in enumerate(sorted(names & FREE.keys())):
        problem = later[step % 2]
        wrapped.plan(problem, **{name: FREE[name]})
        for results in graph.replay(problem), wrapped.run(problem):
            assert not any(problem.faults(results, *expected[step % 2])), name


@every_wrapper
@pytest.mark.parametrize("host", [False, True], ids=["device metadata", "host metadata"])
def test_a_graph_follows_later_requests(device, kind, host):
    first, *later = steps_for(kind, device)
    wrapped = Wrapped(kind, first, graph=True).plan(first, sm_scale=3.0).plan(first)
    graph = Graph(wrapped, first)
    for problem in later:
        wrapped.plan(problem, on_host(problem) if host else None)
        check(problem, graph.replay(problem))
        assert_same_bits("eager", wrapped.run(problem), graph.replay())


@paged_wrappers
@pytest.mark.parametrize("captured_with_lengths", [False, True])
def test_one_key_and_then_25_with_and_without_seq_lens(device, kind, captured_with_lengths):
    first, second = (
        problem_for(kind, device, [(1, n)], capacity=Capacity(1, 0, 64)) for n in (1, 25)
    )
    lengths = {p: {"seq_lens": lengths_of(p)} for p in (first, second)}
    lengths[second if captured_with_lengths else first] = {}
    wrapped = Wrapped(kind, first, graph=True).plan(first, **lengths[first])
    graph = Graph(wrapped, first)
    wrapped.plan(second, **lengths[second])
    check(second, graph.replay(second))


def with_spare_room(kind, device):
    """Requests that only `seq_lens` describes, as they have more pages or slots than they fill."""
    problem = steps_for(kind, device)[2]
    if kind == "ragged":
        return steps_for(kind, device, kv="ragged lens")[2]
    requests, capacity = problem.requests, Capacity(len(problem.q), 0, 6400)
    form = {"q": "uniform" if kind == "decode" else "ragged", "kv": "list lens"}
    problem = type(problem)(device, requests, capacity=capacity, **form)
    problem.describe_with(last_page_len=[1] * len(requests))
    return problem


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged"])
@pytest.mark.parametrize("captured_with_lengths", [False, True])
@pytest.mark.parametrize("host", [False, True], ids=["device metadata", "host metadata"])
def test_seq_lens_come_and_go(device, kind, captured_with_lengths, host):
    first, plain, _ = steps_for(kind, device)
    spare, wrapped = with_spare_room(kind, device), Wrapped(kind, first, graph=True)
    wrapped.plan(first, seq_lens=lengths_of(first) if captured_with_lengths else None)
    graph = Graph(wrapped, first)
    for problem in spare, plain, spare:
        metadata = on_host(problem) if host else problem.metadata
        if problem is spare and kind == "ragged" and not captured_with_lengths:
            assert_refused(wrapped, problem, "^seq_lens is", metadata, seq_lens=metadata["kv_lens"])
            continue
        wrapped.plan(problem, metadata, seq_lens=metadata.get("kv_lens"))
        check(problem, graph.replay(problem))
        wrapped.check(problem)


@paged_wrappers
def test_a_page_list_that_its_caller_keeps_in_the_buffers_is_not_rewritten(device, kind):
    problem = steps_for(kind, device)[0]
    wrapped = Wrapped(kind, problem, graph=True).plan(problem)
    graph = Graph(wrapped, problem)
    assert_refused(wrapped, problem, "^seq_lens is", wrapped.buffers, seq_lens=lengths_of(problem))
    check(problem, graph.replay())


@paged_wrappers
def test_a_block_table_stays_or_stays_away(device, kind):
    first, second, _ = steps_for(kind, device)
    listed, table = Wrapped(kind, first, graph=True).plan(first), table_of(first)
    graph = Graph(listed, first)
    assert_refused(listed, second, "^block_tables is", block_tables=table)
    check(first, graph.replay())

    tabled = Wrapped(kind, first, graph=True).plan(first, block_tables=table)
    graph = Graph(tabled, first)
    assert_refused(tabled, second, "^block_tables is None")
    assert_refused(tabled, second, "^block_tables is", block_tables=table_of(second))
    table.copy_(table_of(second))
    for lengths in None, lengths_of(second):
        tabled.plan(second, block_tables=table[:], seq_lens=lengths)
        check(second, graph.replay(second))


def test_mla_keeps_its_form_of_pages(device):
    first, second, _ = steps_for("mla", device)
    wrapped = Wrapped("mla", first, graph=True).plan(first)
    graph, given = Graph(wrapped, first), second.metadata
    absent = dict.fromkeys(wrapped.names)
    dense = {"cum_seq_lens_q": given["q_indptr"], "block_tables": table_of(second)}
    assert_refused(wrapped, second, "^block_tables is", absent, seq_lens=given["kv_lens"], **dense)
    wrapped.plan(second, absent, metadata=mla.MLAPlanMetadata.csr(*map(given.get, wrapped.names)))
    check(second, graph.replay(second))


@prefill_wrappers
def test_a_mask_stays_or_stays_away(device, kind):
    first, *later = steps_for(kind, device)
    unmasked = Wrapped(kind, first, graph=True).plan(first)
    graph = Graph(unmasked, first)
    assert_refused(unmasked, later[0], **mask_of(later[0].masked("flat")))
    check(first, graph.replay())

    masked = Wrapped(kind, first, graph=True).plan(first, **mask_of(first.masked("flat")))
    graph = Graph(masked, first)
    assert_refused(masked, later[0], "^packed_custom_mask is None")
    for problem, packed in zip(later, (False, True), strict=True):
        masked.plan(problem, **mask_of(problem.masked("flat"), packed))
        check(problem, graph.replay(problem))


@every_wrapper
def test_a_tensor_scale_may_change_only_its_value(device, kind):
    first, second, _ = steps_for(kind, device)
    scale = first.tensor([0.05])
    wrapped = Wrapped(kind, first, graph=True).plan(first, sm_scale=scale)
    graph = Graph(wrapped, first)
    for other in scale.clone(), scale.cpu().clone(), 0.05:
        assert_refused(wrapped, second, "^sm_scale is .* the same tensor", sm_scale=other)
    wrapped.plan(second.using(sm_scale=scale.fill_(0.02)[:]))
    check(second, graph.replay(second))


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged"])
def test_a_window_cannot_be_dropped(device, kind):
    problem = steps_for(kind, device, window_left=30)[0]
    wrapped = Wrapped(kind, problem, graph=True).plan(problem)
    graph = Graph(wrapped, problem)
    assert_refused(wrapped, problem, "^window_left is -1; expected 30", window_left=-1)
    check(problem, graph.replay())


@every_wrapper
def test_buffers_that_were_made_in_inference_mode(device, kind):
    first, second, _ = steps_for(kind, device)
    with torch.inference_mode():
        wrapped = Wrapped(kind, first, graph=True).plan(first)
    lengths = {} if kind == "mla" else {"seq_lens": lengths_of(second)}
    wrapped.plan(second, **lengths).check(second)
    assert_same_bits(kind, [wrapped.buffers["kv_indptr"]], [second.metadata["kv_indptr"]])


@every_wrapper
def test_without_buffers_a_graph_keeps_its_own_plan(device, kind):
    first, second, _ = steps_for(kind, device)
    wrapped = Wrapped(kind, first).plan(first, on_host(first))
    graph = Graph(wrapped, first)
    for _ in range(3):  # These uploads would take the memory of the first, had it been freed.
        wrapped.plan(second.using(sm_scale=0.01), on_host(second))
    wrapped.check(second)
    check(first, graph.replay())


@every_wrapper
def test_a_copy_of_a_wrapper_keeps_its_own_plan(kind):
    first, second, _ = steps_for(kind, "cpu")
    wrapped = Wrapped(kind, first, graph=True).plan(first)
    copied = copy.deepcopy(wrapped)
    wrapped.plan(second)
    copied.check(first)


@pytest.mark.parametrize("kind", ["decode", "mla"])
@pytest.mark.parametrize("is_copy", [False, True], ids=["original", "copy"])
def test_a_capture_of_a_compiled_run(device, kind, is_copy, monkeypatch):
    first, second, _ = steps_for(kind, device)
    wrapped, other = (Wrapped(kind, first, graph=True).plan(first) for _ in range(2))
    if is_copy:
        wrapped = copy.deepcopy(wrapped)
    torch.compiler.reset()
    compiled = torch.compile(wrapped.run, backend="aot_eager", fullgraph=True)
    compiled(first)
    wrapped.plan(first, sm_scale=3.0).plan(first)
    if device == "cuda":
        graph, results = capture(lambda: compiled(first))
    else:
        with monkeypatch.context() as patch:
            patch.setattr(_native, "is_capturing", lambda q: True)
            compiled(first)
    assert_refused(wrapped, second, sm_scale=3.0)
    other.plan(second, sm_scale=3.0)
    if device == "cuda":
        wrapped.plan(second)
        first.q.copy_(second.q), first.k.copy_(second.k), first.v.copy_(second.v)
        graph.replay()
        check(second, results)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "mla"])
@pytest.mark.parametrize("buffers", [False, True], ids=["eager", "buffers"])
def test_a_plan_lives_as_long_as_its_graph(kind, buffers):
    problem = steps_for(kind, "cuda")[0]
    wrapped = Wrapped(kind, problem, buffers).plan(problem, on_host(problem))
    graph = Graph(wrapped, problem)
    held = weakref.ref(wrapped.wrapper._planned[0]["kv_indptr"])
    del wrapped
    gc.collect()
    other = Wrapped(kind, problem).plan(problem)
    Graph(other, problem)
    assert held() is not None
    check(problem, graph.replay())

    del graph
    deadline = time.monotonic() + 10  # CUDA reports the end of a graph from another thread.
    while held() is not None and time.monotonic() < deadline:
        Graph(other, problem)
    assert held() is None


@pytest.mark.gpu
@pytest.mark.parametrize("kind", WRAPPERS)
def test_plans_after_a_capture_do_not_wait(kind):
    first, second, _ = steps_for(kind, "cuda")
    lengths = {"seq_lens": lengths_of(second)} if kind in ("decode", "paged") else {}
    wrapped = Wrapped(kind, first, graph=True).plan(first)
    graph = Graph(wrapped, first)
    with no_waits():
        wrapped.plan(second, **lengths)
    check(second, graph.replay(second))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "mla"])
def test_a_run_on_another_stream_is_no_capture(kind):
    problem = steps_for(kind, "cuda")[0]
    wrapped = Wrapped(kind, problem, graph=True).plan(problem)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        wrapped.check(problem)
        wrapped.plan(problem.using(sm_scale=0.01)).check(problem)
