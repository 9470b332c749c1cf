"""The fused norm, rotation and store, and what a bad index does on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.rope.cases import CALLS, Fused
from tests.support.bad_arguments import assert_refused
from tests.support.checking import E4M3, F16, F32, assert_no_faults, assert_same_bits, mismatch
from tests.support.running import Call, planned, run_in_new_process

TO_FP8, ONLY_TO_FP8 = (F16, F32, F16, E4M3), (F16, None, None, E4M3)


@pytest.mark.parametrize(
    "absent",
    [
        (),
        ("q_weight",),
        ("k_weight",),
        ("q", "q_weight"),
        ("q_weight", "k_weight"),
        ("positions", "cos_sin_cache"),
        ("positions", "cos_sin_cache", "k_weight"),
        ("positions", "cos_sin_cache", "q_weight", "k_weight"),
    ],
    ids=str,
)
def test_each_step_is_optional(device, absent):
    Fused(device, rotary_dim=64, **dict.fromkeys(absent)).check()


@pytest.mark.gpu
@pytest.mark.parametrize("types", [(F16, F32, F16, F16), TO_FP8], ids=["f16", "fp8"])
@pytest.mark.parametrize("is_neox", [False, True])
def test_the_same_bits_on_both_sides_of_the_threshold(device, types, is_neox):
    problem = Fused(device, 40, (15, 3), types=types, rotary_dim=64, is_neox=is_neox)
    call = Call(fl.rope_append, problem.arguments)
    few = call.copy()()
    with planned(sm_count=1):
        problem.check()
    assert_same_bits("many heads", call.tensors.values(), few)


def test_every_value_is_divided_rounded_once_and_saturated(device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(F16).view(256, 2, 128)
    values = values.masked_fill(values.isnan(), 0)
    caches = torch.zeros(2, 256, 2, 128, device=device).to(E4M3)
    scales = {"k_scale": 0.02, "v_scale": torch.tensor([0.02, 3.0], device=device)}
    x, slots = values.to(device), torch.arange(256, device=device)
    fl.rope_append(None, x, x, *caches, slots, **scales)
    for cache, (name, scale) in zip(caches.cpu(), scales.items(), strict=True):
        quotient = values.float() / torch.as_tensor(scale).cpu().view(-1, 1)
        assert_no_faults(name, mismatch("cache", cache, reference.saturate(quotient, E4M3)))


def test_attention_reads_back_what_was_scaled(device):
    scales = {"k_scale": 0.02, "v_scale": 0.02}
    problem = Fused(device, 200, (8, 2), types=ONLY_TO_FP8, page_size=None, **scales)
    given = problem.arguments
    given["slots"].copy_(torch.arange(200))
    given["v"][:, :, 0] = 100  # This is past 448 scales.
    problem.check()
    q, caches = given["q"][0], (given["k_cache"][:200], given["v_cache"][:200])
    got = fl.single_decode_with_kv_cache(q, *caches, **scales)
    expected = fl.single_decode_with_kv_cache(q, given["k"], given["v"].clamp(max=448 * 0.02))
    # Rounding K and V to e4m3 moves these outputs by about 0.005.
    torch.testing.assert_close(got, expected, atol=0.04, rtol=0)


def test_no_tokens_and_only_padding(device):
    Fused(device, 0).check()
    Fused(device, slots=torch.full([13], -(2**40), device=device)).check()


def test_the_cpu_refuses_a_slot_past_the_cache():
    call = CALLS["rope_append"]("cpu")
    call.arguments["slots"][2] = 48
    assert_refused(call, {}, "slots[2] is 48", "47")


# A stop ruins its process, so each takes one.
STOPS = [
    ("rope_append", "slots", 2, 48, "-1 to 47"),
    ("apply_rope_with_cos_sin_cache", "positions", 3, 50, "0 to 49"),
    ("append_paged_kv_cache", "kv_indices", 3, 7, "0 to 6"),
    ("segment_packbits", "indptr", 4, 9999, "1100 to 4097"),
    ("sampling_from_probs", "indices", 4, 3, "0 to 2"),
    ("chain_speculative_sampling", "draft_token_ids", "2, 1", 1000, "-1 to 999"),
]


@pytest.mark.slow
@pytest.mark.gpu
def test_an_index_outside_its_tensor_stops_the_kernel():
    def run(stop):
        name, argument, entry, value, _ = stop
        return run_in_new_process(f"""
from tests.support.calls import CALLS
call = CALLS[{name!r}]("cuda")
call.arguments[{argument!r}][{entry}] = {value}
call()
torch.cuda.synchronize()
""")

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, STOPS))
    for (_, argument, entry, value, allowed), result in zip(STOPS, results, strict=True):
        assert result.returncode != 0, f"{argument} stopped nothing"
        text = f"{argument}[{entry}] is {value}; expected {allowed}"
        assert text in result.stderr.replace(" in request 2", ""), result.stderr[-600:]
