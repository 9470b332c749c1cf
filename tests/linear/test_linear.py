"""`linear`: its edges, hard values and errors, its path for many rows, and a layer made of it."""

import pytest
import torch
from torch.autograd import forward_ad

import flashinfer_lite as fl
from flashinfer_lite import reference
from tests.linear.cases import ACTIVATIONS, EVERY_STEP, check, projection, unfused
from tests.pytorch.test_rules import SETTINGS
from tests.rope.cases import table_of
from tests.support.bad_arguments import assert_refused
from tests.support.checking import (
    BF16,
    F16,
    F32,
    F64,
    assert_same_bits,
    describe,
    placed,
    randn,
)
from tests.support.running import Call, capture, no_waits, planned

MANY = 33  # The fewest rows that the kernel does not take.
both_paths = pytest.mark.parametrize("rows", [5, MANY])
both_types = pytest.mark.parametrize("dtype", [F16, BF16], ids=describe)
# Each is another way through the path for many rows.
FORMS = {
    "plain": {},
    "bias": {"tensors": ["bias", "out"]},
    "residual": {"tensors": ["residual"]},
    "bias and residual": {"tensors": ["bias", "residual", "out"]},
    "gate": {"tensors": ["norm_weight"], "activation": "gelu"},
    "every step": EVERY_STEP,
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_the_reference_is_pytorchs_chain(activation):
    tensors = ["bias", "norm_weight", "residual"]
    given = projection("cpu", (2, 3), 50, 7, F64, tensors, activation=activation, eps=0.1)
    torch.testing.assert_close(reference.linear(**given, dtype=F64), unfused(**given))


@both_types
def test_every_number_of_rows(device, dtype):
    for rows in range(41):
        with planned(sm_count=2):
            check(projection(device, rows, 520, 70, dtype, **EVERY_STEP))


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize("activation", [None, "silu"])
def test_every_size_of_tile(device, dtype, activation):
    """The last two widths take several tiles, and one step of the depth makes each a stage."""
    form = EVERY_STEP | {"activation": activation}
    for rows, depth in (8, 1544), (16, 1544), (17, 1544), (32, 512):
        for weight_rows in 8, 14, 32, 42, 64, 130, 1000:
            width = weight_rows // 2 if activation else weight_rows
            with planned(sm_count=1):
                check(projection(device, rows, depth, width, dtype, **form))


@both_paths
@every_form
def test_no_outputs(device, rows, form):
    assert fl.linear(**projection(device, rows, 64, 0, **form)).shape == (rows, 0)


@pytest.mark.parametrize("rows", [(5,), (32,), (MANY,), (2, 20)], ids=str)
@pytest.mark.parametrize("tensors", [[], ["bias"]], ids=str)
def test_out_may_be_the_residual(device, rows, tensors):
    given = projection(device, rows, 576, 300, tensors=["residual", *tensors])
    strided = placed(given["residual"], (*(1, 2)[: len(rows)], 64))
    with planned(sm_count=2):
        for residual in strided, given["residual"]:
            check(given | {"residual": residual, "out": residual})


@both_paths
def test_transposed_and_broadcast_tensors(device, rows):
    given = projection(device, rows, 128, 40, tensors=["bias", "residual"])
    given["weight"] = placed(given["weight"].T).T
    given["residual"] = given["residual"][0].expand(rows, -1)
    check(given)
    check(given | {"bias": None, "input": given["input"][0].expand(rows, -1)})


@both_types
@pytest.mark.parametrize("rows", [1, 16, MANY])
@pytest.mark.parametrize("depth", [1024, 1021])
def test_massive_activations_under_the_norm(device, dtype, rows, depth):
    """Their squares, and their products with the norm's weight, are far outside fp16's range."""
    given = projection(device, rows, depth, 200, dtype, ["norm_weight"])
    given["input"][::2, 5], given["input"][::2, 700], given["norm_weight"][5] = 6e4, -2e4, 8
    given["input"][1::2] *= 1e-3
    assert check(given).isfinite().all()


@both_types
def test_a_nan_stays_in_its_row_or_column(device, dtype):
    given = projection(device, 11, 520, 70, dtype, **EVERY_STEP)
    with planned(sm_count=1):
        expected = check(given).clone()
        given["input"][10, 519] = given["weight"][69, 0] = torch.nan
        expected[10] = expected[:, 69] = torch.nan
        torch.testing.assert_close(fl.linear(**given), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.exclusive
def test_a_weight_of_over_2_to_the_31_elements(device):
    given = projection(device, 3, 4096, 128)
    result = fl.linear(given["input"], given["weight"].repeat(4100, 1))
    assert (result.view(3, 4100, 128) == check(given)[:, None]).all()


# An argument, how to spoil it from all the arguments, and a word of the error.
BAD = [
    ("input", lambda g: g["input"].float(), "float32"),
    ("input", lambda g: g["input"][..., :0], "K"),
    ("input", lambda g: g["input"][0, 0], "K"),
    ("input", lambda g: g["input"].clone().requires_grad_(), "grad"),
    ("weight", lambda g: g["weight"].to(BF16), "bfloat16"),
    ("weight", lambda g: g["weight"].T, "shape"),
    ("weight", lambda g: g["weight"][1:], "even"),
    ("weight", lambda g: g["weight"].to("meta"), "meta"),
    ("bias", lambda g: g["bias"][:64], "shape"),
    ("norm_weight", lambda g: g["norm_weight"].to(F32), "float32"),
    ("norm_weight", lambda g: g["norm_weight"][1:], "shape"),
    ("eps", lambda _: -1.0, "-1"),
    ("activation", lambda _: "relu", "relu"),
    ("activation", lambda _: "", "silu"),
    ("residual", lambda g: g["residual"][0], "shape"),
    ("residual", lambda g: g["residual"].clone().requires_grad_(), "grad"),
    ("out", lambda g: g["out"][1:], "shape"),
    ("out", lambda g: g["out"].to(BF16), "bfloat16"),
    ("out", lambda g: g["input"], "input"),
    ("out", lambda g: g["weight"][: len(g["out"])], "weight"),
    ("out", lambda g: g["out"][0].expand_as(g["out"]), "overlap"),
    ("out", lambda g: g["residual"].as_strided(g["out"].shape, (64, 1), 4097), "residual"),
    ("enable_pdl", lambda _: "yes", "bool"),
    ("constant_weight", lambda _: "yes", "bool"),
]


@both_paths
def test_bad_arguments(device, rows):
    given = projection(device, rows, 64, 64, **EVERY_STEP)
    for name, spoil, word in BAD:
        assert_refused(Call(fl.linear, dict(given)), {name: spoil(given)}, name, word)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="weight has a forward-mode"):
        fl.linear(given["input"], forward_ad.make_dual(given["weight"], given["weight"]))


@every_form
def test_many_rows_ignore_torchs_settings_and_give_no_gradient(device, form):
    call = Call(fl.linear, projection(device, (3, 12), 64, 40, **form))
    expected = [check(call.arguments).clone()]
    # These share the tensors' memory, since cuBLAS chooses its kernel by their alignment.
    for name in call.tensors.keys() & {"weight", "bias", "norm_weight"}:
        call.arguments[name] = torch.nn.Parameter(call.arguments[name])
    for setting, context in (SETTINGS | {"autocast": lambda: torch.autocast(device, BF16)}).items():
        with context():
            result = fl.linear(**call.arguments)
        assert not result.requires_grad
        assert_same_bits(setting, [result], expected)


@pytest.mark.parametrize("tensors", [[], ["bias"], ["residual"]], ids=str)
def test_the_product_of_many_rows_writes_out_itself(tensors):
    given = projection("cpu", (3, 12), 64, 40, tensors=[*tensors, "out"])
    given["out"] = given.get("residual", given["out"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fl.linear(**given)
    steps = {event.name for event in profile.events() if event.cpu_parent is None}
    assert steps - {"aten::flatten", "aten::numpy_T"} == {"aten::addmm" if tensors else "aten::mm"}


@pytest.mark.gpu
@every_form
def test_many_rows_never_wait_and_can_be_captured(form):
    call, later = (Call(fl.linear, projection("cuda", MANY, 64, 40, **form)) for _ in range(2))
    call.copy()()
    with no_waits():
        expected = later()
    graph, results = capture(call)
    for name in call.tensors.keys() - {"out"}:
        call.tensors[name].copy_(later.tensors[name])
    graph.replay()
    assert_same_bits("replayed", results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 32])
def test_a_layer_gives_the_same_bits_with_and_without_pdl(device, rows):
    """Each launch reads what the last one wrote, and two of them update the hidden state."""
    shapes = (12 * 128, 1024), (1024, 1024), (2 * 1536, 1024), (1024, 1536)
    qkv, o, gate_up, down = (randn(shape, F16, device) / 48 for shape in shapes)
    first, gain = randn((rows, 1024), F16, device), randn((1024,), F16, device)
    old_cache, table = randn((2, rows, 48, 2, 128), F16, device), table_of(128, F32, device)
    steps = torch.arange(9, device=device)[:, None].expand(-1, rows) + 30
    slots = steps + 48 * torch.arange(rows, device=device)

    def layers(enable_pdl, constant_weight):
        x, cache, pdl = first.clone(), old_cache.clone(), {"enable_pdl": enable_pdl}
        hints = {"constant_weight": constant_weight, **pdl}
        for step in range(8):
            heads = fl.linear(x, qkv, norm_weight=gain, **hints).view(rows, 12, 128)
            q, k, v = heads.split([8, 2, 2], 1)
            rope = {"positions": steps[step], "cos_sin_cache": table}
            norms = {"q_weight": gain[:128], "k_weight": gain[:128]}
            fl.rope_append(q, k, v, *cache, slots[step], **rope, **norms, **pdl)
            mixed = fl.batch_attention(q, *cache, kv_lens=steps[step + 1], **pdl)
            fl.linear(mixed.flatten(1), o, residual=x, out=x, **hints)
            inner = fl.linear(x, gate_up, norm_weight=gain, activation="silu", **hints)
            fl.linear(inner, down, residual=x, out=x, **hints)
        return x, cache

    expected = layers(False, False)
    assert expected[0].isfinite().all()
    for constant_weight in False, True:
        graph, results = capture(lambda constant=constant_weight: layers(True, constant))
        for _ in range(10):
            graph.replay()
            assert_same_bits(f"{constant_weight=}", results, expected)
