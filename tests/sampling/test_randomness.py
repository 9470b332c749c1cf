"""What a draw depends on: generators, graphs, compiled functions and each request's own seed."""

import pytest
import torch

import flashinfer_lite as fl
from tests.sampling.cases import DRAWN, as_kind, sample
from tests.support.checking import F32, assert_same_bits, describe, placed, randn
from tests.support.running import capture, planned


@pytest.fixture
def flat(device):
    """Two independent calls agree on all of these rows with a chance of 10^-24."""
    return torch.ones(8, 1000, device=device)


def all_differ(results):
    return len({tuple(tokens.tolist()) for tokens in results}) == len(results)


def test_manual_seed_repeats_a_sequence(flat):
    def sequence(seed):
        torch.manual_seed(seed)
        return [fl.sampling_from_probs(flat) for _ in range(3)]

    assert_same_bits("seed 1", sequence(1), sequence(1))
    assert all_differ(sequence(1) + sequence(2))
    assert len(sequence(1)[0].unique()) > 1


def test_a_generator_or_a_seed_leaves_the_default_generator_alone(device, flat):
    expected = fl.sampling_from_probs(flat)
    torch.manual_seed(0)
    generator = torch.Generator(device).manual_seed(7)
    state = generator.get_state()
    first, second = (fl.sampling_from_probs(flat, generator=generator) for _ in range(2))
    seeded = [
        fl.sampling_from_probs(flat, seed=s, offset=o) for s in (1, 2**32 + 1) for o in (0, 1)
    ]
    assert all_differ([expected, first, second, *seeded])
    assert torch.equal(fl.sampling_from_probs(flat), expected)
    assert torch.equal(fl.sampling_from_probs(flat, generator=generator.set_state(state)), first)


def test_a_seed_is_64_bits_in_any_form(device, flat):
    tensor = torch.tensor([-5], device=device)
    seeds = -5, 2**64 - 5, tensor, tensor[0], tensor.int(), tensor.view(torch.uint64)
    results = [fl.sampling_from_probs(flat, seed=seed, offset=seed) for seed in seeds]
    assert_same_bits("seeds", results, results[:1] * len(seeds))


@pytest.mark.gpu
def test_a_generator_of_another_device_is_refused(flat):
    with pytest.raises(ValueError, match="generator is .*; expected"):
        fl.sampling_from_probs(flat, generator=torch.Generator())


@pytest.mark.gpu
def test_each_replay_draws_anew_and_follows_manual_seed(flat):
    def two_draws():
        return [fl.sampling_from_probs(flat) for _ in range(2)]

    def replayed():
        graph.replay()
        return [tokens.clone() for tokens in results]

    two_draws()
    graph, results = capture(two_draws)
    torch.manual_seed(3)
    replays = replayed() + replayed()
    assert all_differ(replays)
    torch.manual_seed(3)
    assert_same_bits("eager", two_draws() + two_draws(), replays)


@pytest.mark.gpu
def test_a_replay_advances_a_registered_generator(device, flat):
    generator, graph = torch.Generator(device).manual_seed(7), torch.cuda.CUDAGraph()
    expected = [fl.sampling_from_probs(flat, generator=generator) for _ in range(2)]
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        tokens = fl.sampling_from_probs(flat, generator=generator)
    torch.cuda.synchronize()
    generator.manual_seed(7)
    for eager in expected:
        graph.replay()
        assert torch.equal(tokens, eager)


@pytest.mark.slow
def test_equal_calls_in_a_compiled_function_draw_differently(device, flat):
    def two_draws(probs):
        return [fl.sampling_from_probs(probs) for _ in range(2)]

    torch.compiler.reset()
    compiled = torch.compile(two_draws, fullgraph=True, mode="reduce-overhead")
    warm_up, _, *replays = ([tokens.clone() for tokens in compiled(flat)] for _ in range(5))
    # In the call that records the graph, torch's reset of the offset races with its first replay.
    assert all_differ(sum(replays, warm_up))


FILTERS = [
    (-1, 1.0),
    (50, 0.9),
    (50, 1.0),
    (400, 1.0),
    (3000, 0.9),
    (-1, 0.5),
    (-1, 0.01),
    (0, 1.0),
]


@pytest.mark.on_cpu(vocabulary=[504], dtype=[F32])
@pytest.mark.parametrize("kind, dtype", DRAWN, ids=describe)
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@pytest.mark.parametrize("vocabulary", [504, 151936])
def test_a_request_with_a_seed_draws_the_same_anywhere(device, vocabulary, order, kind, dtype):
    logits = 2 * randn((16, vocabulary), F32, device)
    logits[8:] = logits[8:].sort().values  # These overflow the shortlist.
    top_k, top_p = (torch.tensor(x * 2, device=device) for x in zip(*FILTERS, strict=True))
    seeds, offsets = torch.randint(2**62, (2, 16), device=device)
    rows, everyone = as_kind(logits, kind, dtype), torch.arange(16, device=device)
    logprobs = {"return_logprob": True, "return_kept_logprob": True} if kind == "logits" else {}

    def run(chosen, lay_out=lambda x: x, extras=logprobs):
        given = lay_out(rows[chosen]), top_k[chosen], top_p[chosen]
        keys = {"seed": seeds[chosen], "offset": offsets[chosen]}
        results = sample(kind, *given, filter_apply_order=order, **keys, **extras)
        return results if extras else [results]

    expected = run(everyone)
    assert_same_bits("without log-probabilities", run(everyone, extras={}), expected[:1])
    assert_same_bits("unaligned", run(everyone, lambda x: placed(x, offset=1)), expected)
    for sm_count in 8, 16, 32, 64:  # Clusters of 1 to 8 blocks.
        with planned(sm_count=sm_count):
            assert_same_bits(f"{sm_count} SMs", run(everyone), expected)
    for chosen in *everyone[:, None], torch.randint(16, [70], device=device):
        assert_same_bits(f"rows {chosen}", run(chosen), [x[chosen] for x in expected])


# With seed 1 and these offsets, the 32 bits that choose within a warp are all zeros or all ones.
EXTREME_OFFSETS = {"chunk": (907235370, 1014443480), "shortlist": (7828501810, 1585173994)}


@pytest.mark.gpu
@pytest.mark.parametrize("kind, dtype", DRAWN, ids=describe)
@pytest.mark.parametrize(
    "path, top_k, ends", [("chunk", -1, [9, 109]), ("shortlist", 5, [109, 69])]
)
def test_the_extreme_uniforms_draw_the_ends_of_what_is_kept(device, path, top_k, ends, kind, dtype):
    logits = torch.full((1, 128), -torch.inf, device=device)
    logits[0, 9:110:10] = torch.arange(11, device=device) / 8
    row = as_kind(logits, kind, dtype) * 0.999
    drawn = [sample(kind, row, top_k, seed=1, offset=offset) for offset in EXTREME_OFFSETS[path]]
    assert torch.cat(drawn).tolist() == ends
