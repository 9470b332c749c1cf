"""Where batched kernels break: page and tile edges, empty and skewed batches, and replays."""

import pytest
import torch

from tests.attention.batches import DECODES, MIXED, PROMPTS, Batch, Capacity, Mla, check_replays
from tests.attention.problems import ALIBI, ROPE, Variant
from tests.support.checking import (
    E4M3,
    F16,
    assert_no_faults,
    assert_same_bits,
    placed,
    poisoned_scratch,
)
from tests.support.running import planned

kinds = pytest.mark.parametrize("kind", [Batch, Mla])
# With the default heads of either kind, these numbers of queries select different Q tiles.
row_classes = pytest.mark.parametrize("queries", [1, 3, 7, 40])


@kinds
@pytest.mark.parametrize(
    "requests", [[], [(0, 0)], [(0, 50)] * 3, [(1, 0)] * 3, [(70, 0)]], ids=str
)
def test_nothing_to_attend_to(target, kind, requests):
    for padding_tokens in 0, 2:
        out, lse = kind(target, requests, padding_tokens=padding_tokens).check()
        assert (out == 0).all() and lse.isneginf().all()


@pytest.mark.parametrize("kv", ["table", "list", "ragged", "padded"])
@pytest.mark.parametrize("requests", [[], [(1, 0)] * 2, [(40, 0)]], ids=str)
def test_a_cache_or_a_batch_of_size_zero(target, kv, requests):
    problem = Batch(target, requests, q="4-D", kv=kv)
    problem.check()
    if kv in ("table", "list"):
        problem.k, problem.v = problem.k[:0], problem.v[:0]
    if kv == "table":
        problem.metadata["block_tables"] = problem.metadata["block_tables"][:, :0]
    problem.check()


@pytest.mark.on_cpu(queries=[3])
@kinds
@row_classes
def test_nan_in_the_rest_of_a_page(target, kind, queries):
    kind(target, [(queries, 13)], page_size=4).check()
    kind(target, [(queries, 13), (queries, 257)], page_size=256).check()


@pytest.mark.gpu
@row_classes
def test_a_window_longer_than_a_paged_fp8_cache(target, queries):
    Batch(target, [(queries, 257)], variant=Variant(F16, E4M3), window_left=511).check()


@pytest.mark.gpu
@row_classes
def test_very_negative_logits_are_not_masked_ones(target, queries):
    problem = Batch(target, [(queries, 2), (queries, 700)])
    problem.q.fill_(64), problem.dense_k.fill_(-64), problem.dense_v.fill_(1)
    problem.store()
    out, _ = problem.check()
    assert (out == 1).all()


@kinds
def test_causal_with_more_queries_than_keys(target, kind):
    out, lse = kind(target, [(34, 1), (2, 1), (3, 2), (200, 70)], causal=True).check()
    assert (out[:33] == 0).all() and lse[:33].isneginf().all()


@pytest.mark.gpu
@kinds
@row_classes
@pytest.mark.parametrize("page_size", [1, 16, 24, 128])
def test_no_key_is_lost_at_a_page_or_tile_edge(target, kind, queries, page_size):
    edges = [1, 8, 16, 24, 32, 48, 64, 96, 128, 176, 192, 256, 384]
    requests = [(queries, edge + step) for edge in edges for step in (-1, 0, 1)]
    q = "uniform" if page_size == 16 else "ragged"
    kind(target, requests, q=q, page_size=page_size, causal=True).check_visible_keys()


@pytest.mark.gpu
@row_classes
@pytest.mark.parametrize("kv", ["table", "ragged", "padded ends"])
def test_no_key_is_lost_at_a_window_edge(target, queries, kv):
    requests = [(queries, keys) for keys in (5, 127, 128, 129, 512, 523, 1040)]
    for window in 14, 15, 16, 63, 64, 127, 128, 333:
        problem = Batch(target, requests, kv=kv, window_left=window, causal=window % 2 == 0)
        problem.check_visible_keys([{}, {"sm_count": 3}])


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("dim, page_size", [(256, 80), (256, 400), (64, 48), (64, 96)])
@pytest.mark.parametrize("window", [-1, 100])
@pytest.mark.full_cross(target=["warp"], dim=[64])
def test_pages_that_share_an_odd_factor_with_the_tile(target, dim, page_size, window):
    form = {"variant": Variant(dim=dim), "page_size": page_size, "window_left": window}
    Batch(target, [(64, 4000)], (4, 1), causal=True, **form).check_visible_keys()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(2, 2), (6, 2), (28, 4)], ids=str)
def test_no_row_is_lost_at_a_tile_edge(target, heads):
    counts = [rows * heads[1] // heads[0] for rows in (8, 16, 32, 64, 128, 192, 256)]
    requests = [(m + step, m + 5) for m in counts for step in (-1, 0, 1)]
    problem = Batch(target, requests, heads, causal=True)
    problem.check()
    problem.check_visible_keys()


@pytest.mark.gpu
@kinds
@pytest.mark.parametrize("batch", [31, 32, 33, 65])
def test_requests_around_a_multiple_of_32(target, kind, batch):
    kind(target, [(1, b * 37 % 200) for b in range(batch)], q="uniform").check()
    mixed = [([1, 0, 2, 20, 1][b % 5], b * 37 % 200) for b in range(batch)]
    kind(target, mixed, kv="list lens", causal=True).check()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [29, 30, 127, 128, 129])
def test_the_most_requests_that_a_block_schedules_itself(target, batch):
    """Without a scheduling kernel, a warp searches 30 requests and a Hopper block lists 128."""
    requests = [([9, 0, 2, 20, 1][b % 5], b * 37 % 200) for b in range(batch - 1)] + [(3, 1500)]
    Batch(target, requests, causal=True, padding_tokens=3).check()


@pytest.mark.gpu
@pytest.mark.parametrize("kv, page_size", [("table", 1), ("list", 3)])
def test_long_prompts_over_short_pages(target, kv, page_size):
    """The prepass may gather those of a page list."""
    for requests in [(300, 411)], [(700, 900), (1, 2000), (0, 7), (420, 420)]:
        Batch(target, requests, (32, 2), kv=kv, page_size=page_size, causal=True).check()


@pytest.mark.gpu
@pytest.mark.parametrize("kv", ["list", "ragged", "padded ends"])
def test_the_prepass_rotates_or_widens_the_keys_of_prompts(kv):
    for form in ROPE, {"variant": Variant(F16, E4M3)}:
        for window in -1, 20:
            problem = Batch("hopper", PROMPTS, (16, 2), kv=kv, window_left=window, **form)
            problem.with_nan_before_the_window().on_its_target_alone().check([{}, {"sm_count": 2}])


@pytest.mark.gpu
@kinds
@pytest.mark.parametrize("queries", [[1], [1, 0, 2, 20, 1]], ids=["decode", "mixed"])
def test_1025_requests(target, kind, queries):
    requests = [(queries[b % len(queries)], b * 37 % 200) for b in range(41)]
    kind(target, requests, causal=True).check_repeated(25)


@pytest.mark.gpu
@pytest.mark.parametrize("q", ["uniform", "ragged"])
def test_more_than_65535_requests(target, q):
    requests = [(1 if q == "uniform" or b else 17, b * 7 % 40) for b in range(17)]
    Batch(target, requests, (2, 1), q=q).check_repeated(3857, [{}])


@pytest.mark.gpu
@kinds
@row_classes
def test_a_skewed_batch(target, kind, queries):
    """The long requests are split many times, and some blocks run short ones as well."""
    requests = [(queries, n) for n in (3, 100, 20011, 0, 64, 1, 4096, 17)]
    problem = kind(target, requests, causal=True)
    problem.using(sinks=problem.tensor(range(problem.heads)), v_scale=0.5).check()
    kind(target, requests, causal=True, page_size=1, max_q_len=queries).check_visible_keys()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, ROPE, ALIBI, {"window_left": 5000}], ids=str)
def test_long_contexts(target, options):
    Batch(target, [(1, 131101), (40, 66000), (1, 9)], (4, 1), causal=True, **options).check()


@pytest.mark.gpu
@pytest.mark.parametrize("kv", ["table", "ragged"])
def test_more_tiles_than_sms(target, kv):
    requests = [(1100, 1200), (1, 3000), (700, 130), (33, 2000), (2, 77), (513, 513)]
    Batch(target, requests, (28, 4), kv=kv, causal=True).check()


@pytest.mark.gpu
@kinds
def test_plans_for_less_shared_memory(target, kind):
    kind(target, MIXED, causal=True).check([{"shared_memory": 99 << 10, "sm_count": 28}])


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.parametrize(
    "kind, kv", [(Batch, "table"), (Batch, "ragged"), (Batch, "padded ends"), (Mla, "table")]
)
def test_keys_beyond_2_to_the_31_elements(target, kind, kv):
    problem = kind(target, [(1, 100), (40, 300), (1, 200)], kv=kv)
    for name in "kv" if kind is Batch else "k":
        x = getattr(problem, name)
        step = 3 * 2**30 // (len(x) - 1) // 16 * 16
        setattr(problem, name, placed(x, (step, *x.stride()[1:])))
    problem.check()


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.parametrize("kind, name", [("flat", "custom_mask"), ("packed", "packed_custom_mask")])
def test_masks_beyond_2_to_the_31_elements(target, kind, name):
    problem = Batch(target, MIXED, index=torch.int64).masked(kind)
    mask = problem.metadata[name]
    problem.metadata[name] = mask.new_zeros(2**31 + len(mask))
    problem.metadata[name][2**31 :] = mask
    problem.metadata["mask_indptr"] += 2**31
    problem.check()


@pytest.mark.gpu
@kinds
def test_nan_in_scratch_has_no_effect(target, kind):
    problem = kind(target, [*MIXED, (1, 5000), (40, 5000)])
    for plan in {}, {"sm_count": 4}, {"schedule": "stream_k"}:
        with planned(kernel=target, **plan):
            expected = problem.run()
            with poisoned_scratch(mebibytes=256):
                assert_same_bits(problem, problem.run(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [{}, {"pairs": True}], ids=str)
def test_the_work_counter_is_right_in_reused_scratch(plan):
    """Calls with many work items advance the counter, and alternate with calls that do not."""
    capacity = Capacity(600, 320, 1600)
    steps = [[(200, 300)] * 3, [(1, 5), (0, 0), (0, 0)], [(500, 9), (90, 200), (3, 3)]] * 2
    problems = [Batch("hopper", step, capacity=capacity) for step in steps]
    with planned(kernel="hopper", sm_count=4, **plan):
        problems[0].run()
        torch.cuda._sleep(10**7)  # So that the launches queue up and run back to back.
        results = [problem.run() for problem in problems]
    for problem, result in zip(problems, results, strict=True):
        assert_no_faults(problem, *problem.faults(result, *problem.expectation()))


@pytest.mark.gpu
@pytest.mark.parametrize("q", ["uniform", "ragged"])
@pytest.mark.parametrize(
    "kind, kv",
    [*((Batch, kv) for kv in ("table", "list", "ragged", "padded ends")), (Mla, "table")],
)
def test_one_graph_serves_any_lengths(target, kind, kv, q):
    capacity = Capacity(6 if q == "uniform" else 300, 2**17 if kv == "table" else 9000, 12800)
    steps = [[(1, 1)] * 6, DECODES, [(1, 0)] * 6, [(1, 9000)] + [(1, 2)] * 5]
    if q == "ragged":
        steps += [MIXED[:6], [(0, 0)] * 5 + [(300, 4000)], [(50, 60)] * 6, [(0, 0)] * 6]
    problems = [kind(target, step, q=q, kv=kv, capacity=capacity, causal=True) for step in steps]
    check_replays(problems, kernel="warp" if target == "warp" else None)
