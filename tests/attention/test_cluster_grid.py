"""The cluster grid, whose blocks work out from the true lengths how often each request is split."""

import pytest

from tests.attention.batches import CLUSTER_GRID, UNEVEN, Batch, Capacity, check_replays
from tests.attention.problems import Variant
from tests.support.checking import E4M3, F16

pytestmark = pytest.mark.gpu

# With no kernel forced, it also takes requests of many rows. Fewer SMs make smaller clusters.
PLANS = [CLUSTER_GRID | {"kernel": None, "sm_count": count} for count in (0, 60)]
LENGTHS = [2100, 0, 65, 300, 1, 128, 700, 64, 129, 17, 1025, 257, 33, 513, 90, 200]


def check(requests, **form):
    problem = Batch("warp", requests, **form)
    problem.using(sinks=problem.tensor(range(problem.heads)), v_scale=0.5).check(PLANS)
    Batch("warp", requests, **form).check_visible_keys(PLANS[:1])


@pytest.mark.parametrize("count", [1, 2, 3, 7, 16])
def test_decodes(count):
    check([(1, keys) for keys in LENGTHS[:count]], q="uniform")


@pytest.mark.parametrize("count", [3, 16])
def test_padding_tokens_and_empty_requests(count):
    requests = [([1, 1, 0, 3][b % 4], keys) for b, keys in enumerate(LENGTHS[:count])]
    check(requests, padding_tokens=5, causal=True, max_q_len=2)


@pytest.mark.parametrize("q", ["4-D", "ragged"])
def test_two_tiles_of_rows(q):
    check([(5, keys) for keys in (60, 450, 100, 200)], heads=(4, 1), q=q, causal=True)


@pytest.mark.parametrize("window", [70, 500])
def test_only_keys_within_the_window_are_split(window):
    problem = Batch("warp", UNEVEN, q="uniform", window_left=window)
    problem.with_nan_before_the_window().with_garbage_pages_before_the_window().check(PLANS)


def test_fp8_keys_in_a_page_list():
    check(UNEVEN, q="uniform", variant=Variant(F16, E4M3), kv="list", page_size=3)


@pytest.mark.parametrize("q, count", [("ragged", 30), ("uniform", 32)])
def test_a_request_in_every_lane(q, count):
    requests = [(1, b * 37 % 300) for b in range(count - 1)] + [(1, 2100)]
    check(requests, heads=(4, 1), q=q, padding_tokens=int(q == "ragged"), max_q_len=2)


def test_one_graph_serves_any_mix_of_splits():
    """Equal lengths just over a block's share need the most blocks."""
    steps = [UNEVEN, UNEVEN[::-1], *([(1, keys)] * 7 for keys in (0, 65, 257, 1100))]
    problems = [
        Batch("cuda", step, q="uniform", capacity=Capacity(7, 4096, 8192)) for step in steps
    ]
    check_replays(problems, **CLUSTER_GRID)
