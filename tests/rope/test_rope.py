"""RoPE's forms, on inputs that other libraries have got wrong, and against transformers."""

import pytest
import torch

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.rope.cases import CALLS, ROPES, Rope
from tests.support.bad_arguments import assert_refused
from tests.support.checking import BF16, F32, assert_same_bits, bits, placed, randn
from tests.support.running import planned

pairings = pytest.mark.parametrize("interleave", [False, True])
three_forms = pytest.mark.parametrize(
    "name", ["apply_rope", "apply_rope_pos_ids_inplace", "apply_rope_with_cos_sin_cache"]
)


@pairings
@pytest.mark.parametrize("name", ROPES)
def test_each_form(device, name, interleave):
    Rope(name, device, interleave=interleave).check()


@pytest.mark.parametrize("name", ["apply_rope_pos_ids", "apply_llama31_rope_pos_ids"])
def test_the_error_does_not_grow_with_the_position(device, name):
    positions = torch.tensor([0, 1, -5, 8191, 131071, 131072, 2**20 + 1, 2**24 + 1], device=device)
    Rope(name, device, [8], types=(F32, F32), pos_ids=positions).check()


@pytest.mark.parametrize("name", [name for name in ROPES if name.endswith("inplace")])
def test_q_and_k_have_strides_of_their_own(device, name):
    problem = Rope(name, device, [8], (64, 1), 64)
    given = problem.arguments
    q, k = ("query", "key") if "query" in given else "qk"
    given[q] = placed(given[q].view(8, 64, 64), (16384, 256, 1))
    given[k] = placed(given[k].view(8, 1, 64), (2624, 64, 1))
    problem.check()


def test_q_and_k_may_be_slices_of_one_tensor(device):
    call = CALLS["apply_rope_with_cos_sin_cache_inplace"](device)
    given = call.arguments
    qkv = torch.cat([given["query"], given["key"], v := given["key"].clone()], 1)
    call.function(**given | {"query": qkv[:, :512], "key": qkv[:, 512:768]})
    call()
    assert_same_bits("qkv", [qkv], [torch.cat([given["query"], given["key"], v], 1)])


@pairings
@three_forms
@pytest.mark.parametrize("dim, rotary_dim", [(128, 64), (96, 96), (96, 24), (80, 32)])
def test_the_other_dims_keep_their_bits(device, name, dim, rotary_dim, interleave):
    problem = Rope(name, device, dim=dim, rotary_dim=rotary_dim, interleave=interleave)
    q = problem.arguments["query" if "cos_sin" in name else "q"].view(13, 4, dim)
    bits(q)[..., rotary_dim:].random_(-(2**15), 2**15)  # NaNs of many kinds are among them.
    problem.check()


@pairings
def test_a_16_bit_table(device, interleave):
    Rope("apply_rope_with_cos_sin_cache", device, types=(BF16, BF16), interleave=interleave).check()


@pytest.mark.parametrize("name", ["apply_rope", "apply_llama31_rope_inplace"])
def test_tokens_outside_every_request_are_not_rotated(device, name):
    problem = Rope(name, device)
    problem.arguments["indptr"].clamp_(2, 10)
    problem.check()


@three_forms
@pytest.mark.parametrize("form", [{"lengths": []}, {"heads": (0, 2)}, {"heads": (3, 0)}], ids=str)
def test_empty_tensors(device, name, form):
    Rope(name, device, **form).check()


@pytest.mark.gpu
@three_forms
@pairings
def test_the_same_bits_on_both_sides_of_the_threshold(device, name, interleave):
    problem = Rope(name, device, heads=(15, 3), rotary_dim=64, interleave=interleave, lengths=[40])
    call = CALLS[name](device)
    call.arguments = problem.arguments
    few = call.copy()()
    with planned(sm_count=1):
        assert_same_bits(name, problem.check(), few[:2])


@pytest.mark.parametrize("position", [-1, 50])
def test_the_cpu_refuses_a_position_outside_the_table(position):
    call = CALLS["apply_rope_with_cos_sin_cache_inplace"]("cpu")
    call.arguments["positions"][3] = position
    assert_refused(call, {}, f"positions[3] is {position}", "49")


def assert_like_transformers(got, expected):
    """Its angles are float32, and err by a few roundings of the largest, which is 500."""
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, atol=5e-4, rtol=0)


LLAMA31 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA31 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "model, parameters, function, options",
    [
        ("llama", {}, fl.apply_rope_pos_ids, {}),
        ("llama", {"rope_type": "linear", "factor": 4.0}, fl.apply_rope_pos_ids, {"rope_scale": 4}),
        ("llama", LLAMA31, fl.apply_llama31_rope_pos_ids, {}),
        ("gpt_neox", {"partial_rotary_factor": 0.25}, fl.apply_rope_pos_ids, {"rotary_dim": 32}),
    ],
    ids=["llama", "linear", "llama 3.1", "partial"],
)
def test_halves_pair_as_in_transformers(model, parameters, function, options):
    code = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    prefix = {"llama": "Llama", "gpt_neox": "GPTNeoX"}[model]
    config = getattr(code, f"{prefix}Config")(
        hidden_size=512,
        num_attention_heads=4,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4} | parameters,
    )
    q, k, positions = *randn((2, 40, 4, 128), F32, "cpu"), torch.randint(500, [40])
    cos, sin = getattr(code, f"{prefix}RotaryEmbedding")(config)(q, torch.arange(500)[None])
    expected = code.apply_rotary_pos_emb(q, k, cos[0, positions], sin[0, positions])
    assert_like_transformers(function(q, k, positions, **options), expected)
    table = torch.cat([x[0].chunk(2, -1)[0] for x in (cos, sin)], -1)
    assert_like_transformers(
        fl.apply_rope_with_cos_sin_cache(positions, q, k, 128, table), expected
    )


def test_neighbours_pair_as_in_gpt_j():
    code = pytest.importorskip("transformers.models.gptj.modeling_gptj")
    q, positions = randn((40, 4, 256), F32, "cpu"), torch.randint(500, [40])
    sin, cos = code.create_sinusoidal_positions(500, 64)[None, positions].chunk(2, -1)
    rotated = code.apply_rotary_pos_emb(q[None, ..., :64], sin, cos)[0]
    expected = [torch.cat([rotated, q[..., 64:]], -1)] * 2
    assert_like_transformers(fl.apply_rope_pos_ids(q, q, positions, 64, True), expected)
    table = reference.cos_sin_table(torch.arange(500), 64).float()
    by_table = fl.apply_rope_with_cos_sin_cache(positions, q, q, 256, table, is_neox=False)
    assert_like_transformers(by_table, expected)
