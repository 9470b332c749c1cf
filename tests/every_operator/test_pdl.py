"""Programmatic dependent launch: no result may depend on what was read before the PDL wait."""

import pytest
import torch

import flashinfer_lite
from tests.attention.batches import CLUSTER_GRID, UNEVEN, Batch, Mla
from tests.attention.masks import mask_like
from tests.attention.problems import DECODE, DEFAULT_PLANS, Attention, Variant
from tests.support.calls import CALLS
from tests.support.checking import assert_same_bits, bits
from tests.support.running import planned

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.gpu
needs_pdl = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs PDL"
)

DELAY_NS = 2_000_000  # Ample time for the host to launch the next kernel.


@triton.jit(do_not_specialize=["size"])
def copy_late(source, destination, size, delay_ns: tl.constexpr):
    """Lets the next kernel start at once, and writes only after a delay."""
    tl.extra.cuda.gdc_launch_dependents()
    now = tl.extra.cuda.globaltimer()
    deadline = now + delay_ns
    while now < deadline:
        now = tl.extra.cuda.globaltimer()
    for start in range(0, size, 4096):
        offsets = start + tl.arange(0, 4096)
        tl.store(destination + offsets, tl.load(source + offsets, offsets < size), offsets < size)


@needs_pdl
@pytest.mark.parametrize("name", CALLS)
def test_each_argument_may_be_written_late(name):
    original = CALLS[name]("cuda").copy()
    expected = original.copy()()
    for argument, source in original.tensors.items():
        call = original.copy()
        destination = call.tensors[argument]
        bits(destination).zero_()
        as_bytes = [x.view(-1).view(torch.uint8) for x in (source, destination)]
        copy_late[(1,)](*as_bytes, source.nbytes, DELAY_NS)
        assert_same_bits(f"{name} with {argument} written late", call(), expected)


@needs_pdl
@pytest.mark.parametrize("q", ["uniform", "ragged"])
@pytest.mark.parametrize("argument", ["kv_lens", "block_tables"])
@pytest.mark.parametrize("kind, form", [(Batch, {"variant": Variant(dim=64)}), (Mla, {})])
def test_stale_metadata_may_point_anywhere(kind, form, argument, q):
    """Longer lengths reach the garbage in the table, and other pages hold other keys."""
    problem = kind("cuda", [(1, 10), (1, 140)] * 15 + [(1, 1000)], q=q, max_q_len=1, **form)
    expected, stale = problem.run(), problem.metadata[argument]
    source = stale.clone()
    stale.copy_(source.flip(0) if argument == "block_tables" else torch.full_like(source, 1000))
    as_bytes = [x.view(-1).view(torch.uint8) for x in (source, stale)]
    copy_late[(1,)](*as_bytes, source.nbytes, DELAY_NS)
    assert_same_bits(argument, problem.run(), expected)


@needs_pdl
@pytest.mark.parametrize(
    "plan",
    [{"schedule": "grid"}, {"kernel": "hopper"}, {"kernel": "hopper", "sm_count": 4}],
    ids=str,
)
@pytest.mark.parametrize("keys", [200, 3000])
@pytest.mark.parametrize("stale", ["reversed", "one request", "shifted"])
def test_stale_offsets_of_queries_may_be_anything(plan, keys, stale):
    problem = Batch("cuda", [(40, keys), (1, 140), (0, 3), (90, 90)], causal=True, padding_tokens=5)
    offsets = problem.metadata["q_indptr"]
    source = offsets.clone()
    wrong = {"reversed": source.flip(0), "one request": 141 * (source > 5), "shifted": source - 5}
    with planned(**plan):
        expected = problem.run()
        offsets.copy_(wrong[stale])
        as_bytes = [x.view(torch.uint8) for x in (source, offsets)]
        copy_late[(1,)](*as_bytes, source.nbytes, DELAY_NS)
        assert_same_bits(stale, problem.run(), expected)


def check_stale(problem, plan, **stale_values):
    """Each argument in turn holds its stale value until the previous kernel has ended."""
    with planned(**plan):
        expected = problem.run()
        for name, stale in stale_values.items():
            argument = problem.arguments[name]
            source = argument.clone()
            argument.copy_(stale)
            as_bytes = [x.view(-1).view(torch.uint8) for x in (source, argument)]
            copy_late[(1,)](*as_bytes, source.nbytes, DELAY_NS)
            assert_same_bits(f"stale {name} of {problem}", problem.run(), expected)


@needs_pdl
@pytest.mark.parametrize("q", ["uniform", "ragged"])
def test_stale_metadata_may_give_a_block_of_a_cluster_other_peers(q):
    problem = Batch("cuda", UNEVEN, q=q, padding_tokens=int(q == "ragged"), max_q_len=2)
    lengths, table = problem.metadata["kv_lens"], problem.metadata["block_tables"]
    check_stale(problem, CLUSTER_GRID, kv_lens=lengths.flip(0), block_tables=table.flip(0))
    check_stale(problem, CLUSTER_GRID, kv_lens=torch.full_like(lengths, 2100))
    check_stale(problem, CLUSTER_GRID, kv_lens=-lengths)
    if (
        q == "ragged"
    ):  # Every other request has all tokens, which is more than the grid has room for.
        alternating = torch.arange(len(UNEVEN) + 1) % 2 * len(problem.q)
        check_stale(problem, CLUSTER_GRID, q_indptr=alternating)


@needs_pdl
@pytest.mark.parametrize("plan", [{}, {"kernel": "warp"}], ids=str)
def test_a_stale_shared_prefix_may_be_anything(plan):
    """The requests' own keys are attended to with no PDL wait of their own."""
    problem = Batch("cuda", [(1, 700), (1, 321), (2, 500), (1, 20)], causal=True).sharing(320)
    stale = {name: x.flip(0) for name, x in problem.metadata.items()}
    check_stale(problem, plan, shared_prefix_len=torch.tensor(480), **stale)


@needs_pdl
def test_a_stale_mask_may_have_other_tiles():
    requests = [(150, 700), (1, 140), (40, 400)]
    masks = [mask_like("documents", *request) for request in requests]
    problem = Batch("cuda", requests).masked("flat", masks=masks)
    stale = {name: x.flip(0) for name, x in problem.metadata.items()}
    check_stale(problem, {"kernel": "hopper"}, **stale)


@needs_pdl
@pytest.mark.parametrize(
    "name",
    [
        *("apply_rope", "apply_rope_pos_ids", "apply_rope_with_cos_sin_cache", "rope_append"),
        *("append_paged_kv_cache", "get_batch_indices_positions", "segment_packbits"),
        "top_k_sampling_from_probs",
    ],
)
def test_stale_indices_may_be_anything(name):
    """Each is stale by itself, and then all at once, as views of one buffer."""
    original = CALLS[name]("cuda").copy()
    expected = original.copy()()
    indices = {n: x for n, x in original.tensors.items() if x.dtype in (torch.int32, torch.int64)}
    indices.pop("out", None)  # Drawn tokens are integers too.
    for names in [*([n] for n in indices), [*indices]]:
        source = torch.cat([indices[n].long() for n in names])
        for stale in source.flip(0), source.roll(1), source + 2**30, -1 - source, source << 33:
            call, views = original.copy(), stale.split([len(indices[n]) for n in names])
            for n, view in zip(names, views, strict=True):
                call.arguments[n] = view.view(indices[n].dtype)[:: 8 // indices[n].itemsize]
            copy_late[(1,)](
                *(x.view(torch.uint8) for x in (source, stale)), source.nbytes, DELAY_NS
            )
            assert_same_bits(f"{name} with stale {names}", call(), expected)


@pytest.mark.parametrize("queries", [DECODE, 150])
@pytest.mark.parametrize("plan", DEFAULT_PLANS, ids=str)
def test_a_chain_of_our_own_kernels(target, queries, plan):
    """Each reads what the last one wrote, and the allocator hands the same scratch to each step."""
    problem = Attention(target, queries, 3000)
    weight = problem.k[0, 0]

    def chain(enable_pdl):
        x, residual = problem.q, problem.q.clone()
        for _ in range(8):
            x = problem.function(x, problem.k, problem.v, enable_pdl=enable_pdl)
            x = problem.function(x, problem.k, problem.v, sm_scale=2.0, enable_pdl=enable_pdl)
            flashinfer_lite.fused_add_rmsnorm(x, residual, weight, enable_pdl=enable_pdl)
            x = flashinfer_lite.rmsnorm(x, weight, enable_pdl=enable_pdl)
        return x, residual

    with planned(kernel=target, **plan):
        expected = chain(False)
        torch.cuda._sleep(10**7)  # So that the launches queue up and run back to back.
        assert_same_bits(f"{problem} {plan}", chain(True), expected)
