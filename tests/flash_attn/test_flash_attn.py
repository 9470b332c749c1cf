"""flash-attn's functions against `semantics.py`, on the kernels that the attention tests build."""

import inspect
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from flashinfer_lite.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.attention import draws
from tests.attention.batches import DECODES, MIXED, Batch
from tests.flash_attn import semantics
from tests.flash_attn.cases import cached, dense, varlen
from tests.support.bad_arguments import assert_refused
from tests.support.calls import Wrong
from tests.support.checking import (
    F16,
    F64,
    assert_no_faults,
    assert_same_bits,
    attention_bounds,
    mismatch,
    randn,
    roundoff,
)
from tests.support.running import Call, capture, no_waits
from tests.support.sweeping import sweep


def expected(p, dtype, alibi_slopes=None, **options):
    """The output and log-sum-exp of a `Batch`, each with its tokens before its heads."""
    q = p.q.flatten(0, -3)
    out = torch.zeros_like(q, dtype=dtype)
    lse = torch.full(q.shape[:2], -math.inf, dtype=F64, device=q.device)
    for b, (m, k, v) in enumerate(p.sequences()):
        rows = slice(p.first_rows[b], p.first_rows[b] + m)
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(p.keys), -1)[b]
        out[rows], by_head = semantics.attend(q[rows], k, v, dtype, slopes=slopes, **options)
        lse[rows] = by_head.T
    return out.view(p.q.shape), lse.view(p.q.shape[:-1])


def check(p, call, plans=({},), **options):
    """`call` gives the results for the requests of `p`, under each plan."""
    __tracebackhide__ = True
    truth = expected(p, F64, **options)
    bounds = attention_bounds(
        truth, expected(p, F16, **options), F16, "rotary_cos" in call.arguments
    )
    for plan in plans:
        plan = plan if p.target == "cpu" else {"kernel": p.target} | plan
        out, lse, *_ = Call(call.function, call.arguments | options, plan)()
        assert lse.is_contiguous() and lse.dtype == torch.float32
        faults = map(mismatch, ("out", "lse"), (out, lse.mT), truth, bounds)
        assert_no_faults(f"{p} {options} {plan}", *faults)


def any_options(draw, p):
    def side():
        return draw.one_of(-1, 0, draw.randint(1, 9), draw.length(), 2**31 - 1)

    rows = draw.one_of([], [len(p.keys)])
    return draw.some_of(
        softmax_scale=0.05,
        causal=True,
        window_size=(side(), side()),
        softcap=draw.one_of(0.0, 2.0),
        alibi_slopes=draw.strided(p.tensor(torch.rand(*rows, p.heads) ** 4 / 2)),
    )


def any_plans(draw):
    overrides = draw.some_of(schedule=draw.one_of("grid", "stream_k"), pairs=True)
    return [{}, {"sm_count": draw.randint(1, 300)} | overrides]


def any_batch(draw, target, q, kv, same_keys=False, fewest_keys=0):
    requests = draws.requests(draw, draw.flip(), q == "4-D")
    requests = [(queries, max(keys, fewest_keys)) for queries, keys in requests]
    if same_keys:
        requests = requests[:1] * len(requests)
    form = {"q": q, "kv": kv, "page_size": draws.page_size(draw)}
    return Batch(target, requests, draws.heads(draw), index=draw.choice(draws.INDEX_TYPES), **form)


@pytest.mark.parametrize(
    "function, required, optional",
    [
        (
            flash_attn_func,
            "q k v",
            "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
            "alibi_slopes=None deterministic=False return_attn_probs=False",
        ),
        (
            flash_attn_varlen_func,
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
            "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
            "alibi_slopes=None deterministic=False return_attn_probs=False block_table=None",
        ),
        (
            flash_attn_with_kvcache,
            "q k_cache v_cache",
            "k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None "
            "cache_leftpad=None block_table=None softmax_scale=None causal=False "
            "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None "
            "num_splits=0 return_softmax_lse=False",
        ),
    ],
    ids=["func", "varlen", "kvcache"],
)
def test_the_signatures_are_those_of_flash_attn_2_8(function, required, optional):
    parameters = inspect.signature(function).parameters.values()
    shown = [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters]
    assert shown == f"{required} {optional} batch_invariant=False".split()


@sweep
def test_func(draw, target):
    p = any_batch(draw, target, "4-D", "padded", same_keys=True)
    check(p, dense(p), any_plans(draw), **any_options(draw, p))


@pytest.mark.parametrize("kv", ["ragged", "table"])
@sweep
def test_varlen(draw, target, kv):
    p = any_batch(draw, target, "ragged", kv)
    check(p, varlen(p), any_plans(draw), **any_options(draw, p))


def any_cache(draw, target, kv, fewest_keys=0):
    """A batch and the call that attends to its cache, with its lengths in any of their forms."""
    is_int = kv != "padded ends" and draw.flip()
    p = any_batch(draw, target, "4-D", kv, is_int, fewest_keys)
    call = cached(p, cache_seqlens=p.keys[0]) if is_int else cached(p)
    if kv != "table":  # The cache may have more rows than the batch.
        rows = torch.arange(len(p.keys) + 2)
        if kv == "padded lens" and draw.flip():
            rows = torch.randperm(len(rows))
            call.arguments["cache_batch_idx"] = p.tensor(rows.argsort()[:-2], p.index)
        for name in "k_cache", "v_cache":
            call.arguments[name] = call.arguments[name][rows % len(p.keys)]
    return p, call


each_cache = pytest.mark.parametrize("kv", ["table", "padded lens", "padded ends"])


@each_cache
@sweep
def test_kvcache(draw, target, kv):
    p, call = any_cache(draw, target, kv)
    check(p, call, any_plans(draw), **any_options(draw, p))


@pytest.mark.parametrize("requests", [DECODES, MIXED], ids=["decodes", "mixed"])
def test_every_schedule_writes_the_log_sum_exp_and_reads_the_slopes(target, requests):
    plans = [{}] if target == "cpu" else Batch.default_plans
    p = Batch(target, requests, padding_tokens=2)
    slopes = p.tensor(torch.rand(len(requests), p.heads) / 50)
    check(p, varlen(p), plans, window_size=(-1, 3))
    check(p, varlen(p), plans, alibi_slopes=slopes)
    p = Batch(target, [(requests[1][0], keys) for _, keys in requests], q="4-D")
    check(p, cached(p), plans, window_size=(600, 2), alibi_slopes=slopes)


def test_an_int_length_with_a_block_table(target):
    p = Batch(target, [(2, 70)] * 3, q="4-D")
    check(p, cached(p, cache_seqlens=70), causal=True)


def test_no_length_means_a_full_cache(target):
    p = Batch(target, [(2, 64)] * 3, q="4-D")
    check(p, cached(p, cache_seqlens=None, block_table=p.metadata["block_tables"][:, :4]))
    p = Batch(target, [(2, 64)] * 3, q="4-D", kv="padded")
    check(p, cached(p))


@pytest.mark.parametrize("kv", ["ragged", "table"])
def test_one_query_at_most_with_empty_requests(target, kv):
    p = Batch(target, [(1, 40), (0, 9), (0, 0), (1, 0), (1, 300)], kv=kv)
    call = varlen(p, max_seqlen_q=1)
    check(p, call, causal=True)
    _, lse, probabilities, *_ = call()
    assert lse.shape == (p.heads, 3) and probabilities.shape == (0,)


@pytest.mark.parametrize("right", [0, 9, 2**31 - 1])
@pytest.mark.parametrize("left", [-1, 2])
def test_both_windows_with_more_queries_than_keys(target, left, right):
    p = Batch(target, [(40, 7)] * 2, q="4-D", kv="padded")
    check(p, dense(p), window_size=(left, right))


def test_the_calls_of_nano_vllm(device):
    """A prompt, a prompt with a cached prefix, and a decode step that is padded for a graph."""
    target = "cpu" if device == "cpu" else "warp"
    options = {"softmax_scale": 128**-0.5, "causal": True}
    for p in (
        Batch(target, [(30, 30), (5, 5)], kv="ragged"),
        Batch(target, [(30, 286), (5, 5)], page_size=256),
    ):
        call = varlen(p, **options)
        out = flash_attn_varlen_func(**call.arguments | {"return_attn_probs": False})
        torch.testing.assert_close(out, expected(p, F64, **options)[0].half(), atol=4e-3, rtol=0)
    p = Batch(target, [(1, 287), (1, 6), (1, 0), (1, 0)], q="uniform", page_size=256)
    qkv = torch.cat([p.q, p.q], 1)
    out = flash_attn_with_kvcache(
        qkv[:, : p.heads].unsqueeze(1), p.k, p.v, cache_seqlens=p.metadata["kv_lens"],
        block_table=p.metadata["block_tables"], **options,
    )  # fmt: skip
    truth = expected(p, F64, **options)[0].half().unsqueeze(1)
    torch.testing.assert_close(out, truth, atol=4e-3, rtol=0)


def rotary_tables(p, positions, pairs, dtype=F16):
    angles = torch.rand(positions, pairs) * 2 * math.pi
    return {
        "rotary_cos": p.tensor(angles.cos(), dtype),
        "rotary_sin": p.tensor(angles.sin(), dtype),
    }


@each_cache
@sweep
def test_appending(draw, device, kv):
    """The batch holds the keys and queries as they should be afterwards."""
    new = draw.one_of(1, draw.randint(1, 20))
    p, call = any_cache(draw, "cpu" if device == "cpu" else "warp", kv, new)
    given, options = call.arguments, any_options(draw, p)
    given["cache_seqlens"] = given["cache_seqlens"] - new
    firsts = torch.as_tensor(given["cache_seqlens"]).expand(len(p.keys)).tolist()
    k, v = (randn((len(p.keys), new, p.kv_heads, 128), F16, p.device) for _ in "kv")
    given |= {"q": draw.scattered(p.q), "k": draw.scattered(k), "v": draw.scattered(v)}
    if draw.flip():
        tables = rotary_tables(p, 1000, draw.one_of(16, 64), draw.one_of(F16, torch.float32))
        given |= tables | {"rotary_interleaved": (interleaved := draw.flip())}
        advances = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
        for b, first in enumerate(firsts):
            for x, step in (p.q, int(advances)), (k, 1):
                positions = first + step * torch.arange(x.shape[1], device=p.device)
                x[b] = semantics.rotate(x[b], positions, *tables.values(), interleaved)

    before = call.copy()
    wanted = {name: given[name].clone() for name in ("k_cache", "v_cache")}
    for b, (_, keys, values) in enumerate(p.sequences()):
        keys[-new:], values[-new:] = k[b], v[b]
        positions = torch.arange(firsts[b], firsts[b] + new, device=p.device)
        page_size, row = given["k_cache"].shape[1], given.get("cache_batch_idx", range(b + 1))[b]
        pages = given["block_table"][b, positions // page_size] if kv == "table" else row
        for name, x in ("k_cache", k), ("v_cache", v):
            wanted[name][pages, positions % page_size] = x[b]
    check(p, call, **options)

    assert_same_bits("v_cache", [given["v_cache"]], [wanted["v_cache"]])
    # A rotation in float32 may round to the neighbour of the one in float64.
    allowed = 2 * roundoff(F16) if "rotary_cos" in given else 0
    torch.testing.assert_close(
        given["k_cache"], wanted["k_cache"], rtol=allowed, atol=allowed / 1000, equal_nan=True
    )
    assert_same_bits("inputs", [given[n] for n in "qkv"], [before.arguments[n] for n in "qkv"])


def test_an_append_past_a_request_s_room_changes_nothing():
    call = small_calls("cpu")["append"]
    assert_refused(call.copy(), {"cache_seqlens": 79}, "81", "0 to 80")
    assert_refused(call, {"cache_seqlens": torch.tensor([0, 79, 0])}, "81", "0 to 80")


def small_calls(device):
    target = "cpu" if device == "cpu" else "warp"
    ragged = Batch(target, [(3, 40), (0, 9), (5, 21)])
    paged, padded = (
        Batch(target, [(3, 40)] * 3, q="4-D", kv=kv) for kv in ("table", "padded ends")
    )
    slopes = paged.tensor(torch.rand(3, paged.heads))
    calls = {
        "func": dense(padded),
        "varlen": varlen(ragged, alibi_slopes=slopes, window_size=(9, 1)),
        "kvcache": cached(paged, causal=True),
        "int length": cached(paged, cache_seqlens=40),
        "left padding": cached(padded),
    }
    new = {name: randn((3, 2, 2, 128), F16, device) for name in "kv"}
    new["cache_seqlens"] = paged.metadata["kv_lens"] - 2
    calls["append"] = cached(paged, causal=True, **new, **rotary_tables(paged, 80, 64))
    return {name: call.copy() for name, call in calls.items()}


def test_each_call_is_traced_whole():
    for name, call in small_calls("cpu").items():
        torch.compiler.reset()
        traced = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_same_bits(name, Call(traced, call.copy().arguments)(), call())


@pytest.mark.gpu
def test_a_replay_follows_its_inputs_and_no_call_waits():
    later = small_calls("cuda")
    for name, call in small_calls("cuda").items():
        warm = call.copy()
        with no_waits():
            warm()
        graph, results = capture(call)
        for argument, x in call.tensors.items():
            x.copy_(later[name].tensors[argument])
        graph.replay()
        assert_same_bits(name, results, later[name]())


def graph_of(call):
    return make_fx(lambda tensors: call.function(**call.arguments | tensors))(call.tensors).graph


def test_a_call_that_appends_nothing_runs_one_operator_and_launches_nothing_else():
    free = {"new_empty", "slice", "unsqueeze"}
    for name, call in small_calls("cpu").items():
        if name == "append":
            continue
        nodes = graph_of(call).nodes
        operators = [n.target.__name__.split(".")[0] for n in nodes if n.op == "call_function"]
        assert [op for op in operators if op not in free] == ["launch_batch_attention"], name


@pytest.mark.parametrize("name", small_calls("cpu"))
def test_each_argument_is_checked_before_anything_is_written(name):
    call = small_calls("cpu")[name]
    ignored = {"deterministic", "max_seqlen_k", "num_splits"}
    if "rotary_cos" not in call.arguments:
        ignored.add("rotary_interleaved")
    for argument in inspect.signature(call.function).parameters.keys() - ignored:
        assert_refused(call.copy(), {argument: Wrong()})
    for argument, x in call.tensors.items():
        assert_refused(call.copy(), {argument: x.new_zeros(3, 1, 1, 1, 1, 5)})
        assert_refused(call.copy(), {argument: x.to(torch.int16)})


ZEROS = torch.zeros(3, dtype=torch.int32)


@pytest.mark.parametrize(
    "name, changes, words",
    [
        ("func", {"dropout_p": 0.1}, ["dropout_p", "not supported"]),
        ("varlen", {"dropout_p": 0.1}, ["dropout_p", "not supported"]),
        ("func", {"window_size": (-1, -2)}, ["window_right", "-2"]),
        ("func", {"alibi_slopes": torch.ones(2, 8)}, ["alibi_slopes", "[3, 8]"]),
        ("varlen", {"cu_seqlens_k": ZEROS}, ["3 rows"]),
        ("varlen", {"cu_seqlens_k": torch.tensor([0, 40, 39, 50])}, ["39"]),
        ("varlen", {"cu_seqlens_k": torch.tensor([0, 40, 121, 130])}, ["121", "40 to 120"]),
        ("kvcache", {"cache_seqlens": 81}, ["81", "0 to 80"]),
        ("kvcache", {"cache_seqlens": -1}, ["cache_seqlens", "-1"]),
        ("kvcache", {"cache_batch_idx": ZEROS}, ["block_table", "cache_batch_idx"]),
        ("kvcache", {"cache_leftpad": ZEROS}, ["block_table", "cache_leftpad"]),
        ("left padding", {"cache_batch_idx": ZEROS}, ["cache_leftpad", "cache_batch_idx"]),
        ("kvcache", {"rotary_cos": torch.ones(80, 8)}, ["rotary_cos", "new keys"]),
        ("append", {"cache_seqlens": None}, ["cache_seqlens", "None"]),
        ("append", {"v": None}, ["v", "None"]),
        ("append", {"rotary_sin": None}, ["rotary_sin", "None"]),
        ("append", {"v": torch.ones(2, 3, 2, 128, dtype=F16)}, ["v", "[3, 2, ...]"]),
    ],
)
def test_what_cannot_be_served_is_refused(name, changes, words):
    assert_refused(small_calls("cpu")[name], changes, *words)
