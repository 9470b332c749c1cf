"""torch.compile and torch.export give the bits of eager calls, with no copy, and the same errors.

Inductor takes seconds for a graph of any size, so each graph here holds every operator.
"""

import functools
import re
from operator import attrgetter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import flashinfer_lite as fl
from flashinfer_lite import _native
from flashinfer_lite._signatures import OPERATORS
from flashinfer_lite.jit import cache
from tests.attention.batches import Capacity
from tests.support.calls import CALLS
from tests.support.checking import E4M3, F16, assert_same_bits, bits, randn
from tests.support.running import lend_binding, run_python
from tests.support.wrappers import WRAPPERS, Wrapped, on_host, problem_for


@pytest.fixture(autouse=True)
def compiler_state():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Layer(torch.nn.Module):
    """Every operator, on the views and intermediate tensors that a model gives them."""

    def __init__(self, device):
        super().__init__()
        for name, shape in {"hidden": [256], "head": [128], "qkv": [256, 12 * 128]}.items():
            self.register_parameter(name, torch.nn.Parameter(randn(shape, F16, device) / 4))
        self.register_buffer("pages", randn((6, 2, 16, 2, 128), F16, device))
        self.register_buffer("latents", randn((6, 16, 576), F16, device))
        self.register_buffer("absorb", randn((256, 2 * 576), F16, device) / 16)
        self.register_buffer("square", randn((256, 256), F16, device) / 16)
        self.register_buffer("angles", torch.randn(65, 64).to(device))
        self.register_buffer("new_pages", randn((63, 2, 16, 2, 128), F16, device))
        self.register_buffer("new_latents", randn((63, 16, 256), F16, device))
        self.register_buffer("steps", torch.arange(2000, device=device))
        self.register_buffer("ones", torch.ones(2000, dtype=torch.int32, device=device))

    def between_products(self, x, q, k, v, positions):
        """Each token is a request of its own, with one page."""
        tokens = x.shape[0]
        steps, offsets = self.steps[:tokens], self.steps[: tokens + 1]
        fl.apply_rope_inplace(q, k, offsets, positions)
        fl.apply_llama31_rope_pos_ids_inplace(q, k, positions, 64)
        fl.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 128, self.angles)
        rotated = fl.apply_llama31_rope(q, k, offsets, positions, interleave=True)
        rotated = fl.apply_rope_pos_ids(*rotated, positions)
        rotated = fl.apply_rope_with_cos_sin_cache(positions, *rotated, 128, self.angles)
        caches = self.new_pages.unbind(1)
        fl.rope_append(None, k, v, *caches, steps)
        table = {"positions": positions, "cos_sin_cache": self.angles}
        fl.rope_append(q, k, v, *caches, steps, **table, q_weight=self.head, k_weight=self.head)
        lengths = fl.get_seq_lens(offsets, self.ones[:tokens], 16)
        places = fl.get_batch_indices_positions(offsets, lengths, tokens)
        fl.append_paged_kv_cache(k, v, *places, self.new_pages, steps, offsets, lengths)
        halves = *x.split([192, 64], -1), *places, *self.new_latents.split([192, 64], -1)
        fl.append_paged_mla_kv_cache(*halves, steps, offsets, lengths)
        masks = fl.packbits(x.view(-1)), *fl.segment_packbits(x.view(-1), offsets)
        return *rotated, fl.silu_and_mul(x), lengths, *masks

    def next_tokens(self, x, lengths, scale):
        tokens = x.shape[0]
        probs = fl.softmax(fl.top_k_mask_logits(x, lengths), scale)
        kept = fl.top_p_renorm_probs(probs, 0.9)
        drafts = fl.top_k_sampling_from_probs(kept, 5, seed=lengths, offset=tokens)
        drawn = fl.top_k_top_p_sampling_from_logits(
            probs, lengths, scale, seed=2**63 + 1, temperature=0.01, return_kept_logprob=True
        )
        target = kept[:, None].expand(-1, 2, -1)
        chain = fl.chain_speculative_sampling(probs[:, None], drafts[:, None], target, seed=3)
        return *drawn, *chain

    def forward(self, x, residual, cache, table, lengths, scale):
        tokens, weight = x.shape[0], self.hidden
        fl.fused_add_rmsnorm(x, residual, weight, 1e-5)
        q, k, v = (x @ self.qkv).view(tokens, 12, 128).split([8, 2, 2], 1)
        fl.rmsnorm(q, self.head, out=q)
        fl.gemma_rmsnorm(k, self.head, out=k)
        v = fl.rmsnorm(v, self.head)
        between = self.between_products(x, q, k, v, lengths)
        new = fl.single_prefill_with_kv_cache_return_lse(q, k, v, causal=True, k_scale=scale)
        old = fl.single_prefill_with_kv_cache(
            q, *cache.unbind(1), window_left=2 * tokens, v_scale=1 / tokens, return_lse=True
        )
        merged = fl.merge_state(*new, *old)
        fl.merge_state_in_place(*merged, *new)
        heads_as_parts = fl.merge_states(old[0].unflatten(1, (4, 2)), old[1].unflatten(1, (4, 2)))
        token = fl.single_decode_with_kv_cache(q[-1], cache[:, 0], cache[:, 1], q_scale=scale)

        paging = {"block_tables": table, "kv_lens": lengths, "max_q_len": 1, "sm_scale": scale}
        paged = fl.batch_attention(q, self.pages, **paging)
        absorbed = (x @ self.absorb).view(tokens, 2, 576).split([512, 64], -1)
        latent = fl.mla_attention(*absorbed, *self.latents.split([512, 64], -1), **paging)

        y = fl.layernorm(x, weight, weight)
        gated = fl.linear(y, self.square, bias=weight, norm_weight=weight, activation="silu")
        fl.linear(gated, self.square[:, :128], residual=y, out=y)
        fl.gemma_fused_add_rmsnorm(y, residual, weight)
        quantised = [torch.empty_like(y, dtype=E4M3) for _ in range(3)]
        fl.rmsnorm_quant(quantised[0], y, weight, scale)
        fl.fused_add_rmsnorm_quant(quantised[1], y, residual, weight, 0.03)
        fl.layernorm_quant(quantised[2], y, weight, weight, scale)
        drawn = self.next_tokens(y, lengths, scale)
        return *merged, *heads_as_parts, token, paged, latent, *quantised, *between, *drawn


def layer_inputs(device, tokens, keys):
    return (
        *(randn(shape, F16, device) for shape in [(tokens, 256)] * 2 + [(keys, 2, 2, 128)]),
        torch.randint(6, (tokens, 4)).to(device),
        torch.randint(65, (tokens,)).to(device),
        torch.rand(()).add(0.05).to(device),
    )


def assert_like_eager(traced, layer, inputs):
    __tracebackhide__ = True
    copies = [x.clone() for x in inputs]
    assert_same_bits("traced", [*traced(*inputs), *inputs], [*layer(*copies), *copies])


def assert_only_calls(code):
    """Generated code that copies has a kernel of its own, or calls clone or copy_."""
    statements = [line for line in code.splitlines() if not line.lstrip().startswith("#")]
    assert [
        line for line in statements if re.search(r"(?<!launch)_fused|clone|copy_\(", line)
    ] == []


def test_inductor_compiles_once_for_any_lengths_and_copies_nothing(device):
    layer = Layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    _, [code] = run_and_get_code(assert_like_eager, compiled, layer, layer_inputs(device, 5, 40))
    assert (
        set(re.findall(r"torch\.ops\.flashinfer_lite\.(?:launch_)?(\w+)\.v\w+\(", code))
        == OPERATORS.keys()
    ), "Layer must call every operator"
    assert_only_calls(code)
    # An operator would itself copy what it updates, if its old values were in another buffer.
    updates = re.findall(r"launch_fused_add_rmsnorm\.\w+\((\w+, \w+),.* (\w+, \w+)\)", code)
    assert len(updates) == 2 and all(new == old for new, old in updates)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens, keys in (3, 7), (37, 300):
            assert_like_eager(compiled, layer, layer_inputs(device, tokens, keys))


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_scales_and_lengths(monkeypatch):
    layer, inputs = Layer("cuda"), layer_inputs("cuda", 5, 40)
    for x in inputs[:2]:  # Inductor captures a write to an input only if that never moves.
        torch._dynamo.mark_static_address(x)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_like_eager(compiled, layer, (*inputs[:2], *layer_inputs("cuda", 5, 40)[2:]))
    monkeypatch.setattr(_native, "rmsnorm", lambda *_: pytest.fail("the graph was not replayed"))
    compiled(*inputs)


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_export_with_dynamic_lengths(device, strict):
    layer, (tokens, keys) = Layer(device), torch.export.dims("tokens", "keys", min=2, max=999)
    shapes = {0: tokens}, {0: tokens}, {0: keys}, {0: tokens}, {0: tokens}, None
    example = layer_inputs(device, 5, 40)
    program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=strict)
    assert_like_eager(program.module(), layer, layer_inputs(device, 37, 300))
    if not strict and device == "cpu":  # This is slow, and nothing in it depends on the device.
        assert_like_eager(program.run_decompositions().module(), layer, layer_inputs(device, 3, 7))


def test_a_saved_program_runs_after_the_import_alone(tmp_path):
    layer, inputs = Layer("cpu"), layer_inputs("cpu", 5, 40)
    torch.export.save(torch.export.export(layer, inputs), tmp_path / "layer.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    run_python(f"""
import os, torch, flashinfer_lite
torch.set_num_threads({torch.get_num_threads()})
os.chdir({str(tmp_path)!r})
with torch.no_grad():
    torch.save(torch.export.load("layer.pt2").module()(*torch.load("inputs.pt")), "results.pt")
""")
    assert_same_bits("loaded", torch.load(tmp_path / "results.pt"), layer(*inputs))


def test_a_compiled_first_call_builds_its_kernel(device, tmp_path):
    lend_binding(tmp_path)
    code = f"""
import torch, flashinfer_lite
norm = torch.compile(flashinfer_lite.rmsnorm, fullgraph=True, mode="reduce-overhead")
x, weight = torch.full((1, 2), 3.0, device={device!r}), torch.ones(2, device={device!r})
print([norm(x, weight, 0.0).round(decimals=4).tolist() for _ in range(3)])
"""
    assert run_python(code, **{cache.DIR_VARIABLE: str(tmp_path)}) == [str([[[1.0, 1.0]]] * 3)]
    assert len(list(tmp_path.glob("norm*"))) == (device == "cuda")


def test_every_call_traces_to_the_same_bits(device):
    calls = {name: make(device).copy() for name, make in CALLS.items()}
    copies = {name: call.copy() for name, call in calls.items()}

    def run(calls):
        return {name: call.function(**call.arguments) for name, call in calls.items()}

    results, expected = torch.compile(run, fullgraph=True, backend="eager")(calls), run(copies)
    for name in calls:
        assert type(results[name]) is type(expected[name]), name
        got, eager = (
            [x for x in torch.utils._pytree.tree_leaves([r, c.tensors]) if x is not None]
            for r, c in [(results[name], calls[name]), (expected[name], copies[name])]
        )
        assert_same_bits(name, got, eager)


def test_given_outputs_are_written_where_they_are(device):
    def step(q, k, x, weight, outs, lse):
        fl.single_prefill_with_kv_cache(q, k, k, out=outs[0], lse=lse)
        fl.batch_attention(q, k[None], k[None], out=outs[1])
        fl.rmsnorm(q, weight, out=outs[2])
        twins = [fl.single_prefill_with_kv_cache(q, k, k, sm_scale=scale) for scale in (0.1, 0.2)]
        return fl.rmsnorm(x, weight, out=x), *twins

    shapes = (5, 8, 128), (40, 2, 128), (5, 128), (128,), (3, 5, 8, 128)
    inputs = [*(randn(shape, F16, device) for shape in shapes), torch.zeros(5, 8, device=device)]
    compiled = torch.compile(step, fullgraph=True)
    with torch.inference_mode():
        _, [code] = run_and_get_code(assert_like_eager, compiled, step, inputs)
        assert compiled(*inputs)[0].data_ptr() == inputs[2].data_ptr()
    assert_only_calls(code)


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_to_views_land_in_the_right_place(dynamic):
    """Inductor gets each of these wrong for an operator that merely declares what it writes."""

    def step(whole, tail, even, odd, weight):
        fl.rmsnorm(whole[0], weight, out=whole[1])
        fl.fused_add_rmsnorm(whole[2], whole[3], weight)
        fl.rmsnorm(tail[:1], weight, out=tail[1:2])
        fl.fused_add_rmsnorm(even, odd, weight)
        x, residual = whole[4].clone(), tail[2].clone()
        fl.fused_add_rmsnorm(x, residual, weight)
        partly_written = tail[3:].clone()
        fl.rmsnorm(x, weight, out=partly_written[0])
        return x + residual, partly_written

    def run(function, whole, padded, pairs, weight):
        return [*function(whole, padded[1:], *pairs.unbind(1), weight)]

    inputs = [torch.randn(shape) for shape in [(5, 3, 8), (7, 3, 8), (4, 2, 8), (8,)]]
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    assert_like_eager(functools.partial(run, compiled), functools.partial(run, step), inputs)


def store(qkv, k_cache, v_cache, slots, table):
    q, k, v = qkv.view(-1, 4, 8).split([2, 1, 1], 1)
    fl.rope_append(q, k, v, k_cache, v_cache, slots, positions=slots, cos_sin_cache=table)


def stored_by(function, views_of):
    """The projection and the buffer of all layers' caches, after `function` on views of that."""
    torch.manual_seed(0)
    qkv, layers = torch.randn(3, 32), torch.randn(3, 2, 5, 4, 1, 8)
    function(qkv, views_of(layers), torch.tensor([3, 7, 1]), torch.randn(9, 8))
    return qkv, layers


def test_caches_are_not_copied():
    def step(qkv, views, slots, table):
        whole, stacked, k_cache, v_cache = views
        store(qkv, whole[0, 0], whole[0, 1], slots, table)
        store(qkv, *stacked.unbind(1), slots, table)
        store(qkv, k_cache, v_cache, slots, table)

    def views_of(layers):
        return [*map(torch.from_dlpack, [layers[:1], layers[1].transpose(0, 1), *layers[2]])]

    results, [code] = run_and_get_code(stored_by, torch.compile(step, fullgraph=True), views_of)
    assert_same_bits("stored", results, stored_by(step, views_of))
    assert_only_calls(code)
    assert "empty_strided" not in code.partition("def call")[2]


def test_a_cache_that_is_a_view_of_a_larger_buffer_is_written_in_the_right_place():
    def step(qkv, views, slots, table):
        store(qkv, *views, slots, table)

    compiled, views_of = torch.compile(step, fullgraph=True), lambda layers: [*layers[1]]
    assert_same_bits("stored", stored_by(compiled, views_of), stored_by(step, views_of))


class Served(torch.nn.Module):
    """A wrapper of each kind. Dynamo takes an int that it finds on a module for a constant."""

    def __init__(self, problems, graph):
        super().__init__()
        self.wrapped = {kind: Wrapped(kind, p, graph) for kind, p in problems.items()}

    def plan(self, problems):
        """Returns the arguments of `forward`."""
        for kind, p in problems.items():
            self.wrapped[kind].plan(p, on_host(p))
        return [[x.clone() for x in p.inputs.values()] for p in problems.values()]

    def forward(self, decode, paged, ragged, mla):
        run = {kind: wrapped.wrapper.run for kind, wrapped in self.wrapped.items()}
        return (
            run["decode"](decode[0], tuple(decode[1:])),
            *run["paged"](paged[0], tuple(paged[1:]), return_lse=True),
            run["ragged"](*ragged, k_scale=0.5),
            run["mla"](*mla),
        )


def test_wrappers_compile_once_for_plans_of_any_size():
    def problems(size):
        requests = [(size + i, 9 * size + i) for i in range(size)]
        return {kind: problem_for(kind, "cpu", requests) for kind in WRAPPERS}

    served = Served(problems(3), graph=False)
    compiled = torch.compile(served, fullgraph=True, backend="eager")
    for size in 3, 5, 6, 7:
        inputs = served.plan(problems(size))
        with torch.compiler.set_stance("default" if size < 6 else "fail_on_recompile"):
            assert_same_bits(size, compiled(*inputs), served(*inputs))
    inputs[0][0] = inputs[0][0].repeat(2, 1, 1)
    with pytest.raises(ValueError, match=r"expected torch.float16 \[7, 8, 128\], as planned"):
        torch.compile(served, backend="eager")(*inputs)


def test_a_write_to_part_of_a_clone_of_a_slice():
    def step(x, y, weight):
        copy = x[1:].clone()
        fl.rmsnorm(y, weight, out=copy[0])
        return [copy]

    inputs = [torch.randn(shape) for shape in [(4, 3, 8), (3, 8), (8,)]]
    assert_like_eager(torch.compile(step, fullgraph=True), step, inputs)


@pytest.mark.parametrize("how", ["reduce-overhead", "strict", "non-strict"])
def test_wrappers_with_buffers_follow_later_plans(device, how):
    def problem(kind, requests):
        capacity = Capacity(2 if kind == "decode" else 12, 0, 640)
        return problem_for(kind, device, requests, capacity=capacity)

    steps = [(3, 70), (9, 9)], [(1, 200), (0, 0)], [(5, 5), (2, 130)], [(1, 17), (1, 33)]
    steps = [{kind: problem(kind, requests) for kind in WRAPPERS} for requests in steps]
    served = Served(steps[0], graph=True)
    if how == "reduce-overhead":
        traced = torch.compile(served, fullgraph=True, mode=how)
    else:
        example = tuple(served.plan(steps[0]))
        traced = torch.export.export(served, example, strict=how == "strict").module()
    for problems in steps:
        inputs = served.plan(problems)
        assert_same_bits(how, traced(*inputs), served(*inputs))


class Recorder(TorchDispatchMode):
    """Keeps each call of one of our operators, with copies of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "flashinfer_lite":
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
            self.calls.append((operator, tuple(copies)))
        return operator(*args, **kwargs or {})


def test_opcheck(device):
    layer, inputs = Layer(device), layer_inputs(device, 5, 40)
    module = torch.export.export(layer, inputs).module()
    with Recorder() as recorder:
        module(*inputs)
    first_calls = dict(reversed(recorder.calls))
    names = {operator.overloadpacket.__name__ for operator in first_calls}
    assert {name.removeprefix("launch_") for name in names} == OPERATORS.keys(), (
        "Layer must call every operator"
    )
    for operator, arguments in first_calls.items():
        if "quant" in operator.__name__:
            continue  # opcheck cannot compare fp8 tensors.
        for x, parameter in zip(arguments, operator._schema.arguments, strict=True):
            if (
                x is not None
                and parameter.is_write
                and re.fullmatch("out|lse|.*_(rope|out)", parameter.name)
            ):
                bits(x).zero_()  # It was just allocated, and may hold NaN.
        torch.library.opcheck(operator, arguments)
        # That is what a graph is lowered to. Traced graphs hold this one.
        traced = attrgetter(operator.__name__.removeprefix("launch_"))(torch.ops.flashinfer_lite)
        torch.library.opcheck(traced, arguments[: len(traced._schema.arguments)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_float_scale_stays_a_float_and_a_tensor_a_tensor(monkeypatch, dynamic):
    def decode(q, k, scale):
        return fl.single_decode_with_kv_cache(q, k, k, v_scale=scale, sm_scale=q.shape[0] ** -0.5)

    q, k = randn((8, 128), F16, "cpu"), randn((40, 2, 128), F16, "cpu")
    monkeypatch.setattr(_native, "decode", spy := Mock(wraps=_native.decode))
    compiled = torch.compile(decode, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for scale in 0.5, 0.25, np.float64(0.3), np.float32(2), torch.tensor(3.0), torch.tensor(4.0):
        assert_same_bits(scale, [decode(q, k, scale)], [compiled(q, k, scale)])
        v_scale = spy.call_args.args[[p.name for p in OPERATORS["decode"]].index("v_scale")]
        assert v_scale is scale if torch.is_tensor(scale) else type(v_scale) is float
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(q, k, torch.tensor(5.0))


@pytest.mark.parametrize(
    "name, argument, change, when",
    [
        ("prefill", "k", lambda k: k[..., :64], "run"),
        ("prefill", "q", lambda q: q[0, 0], "run"),
        ("prefill", "kv_layout", lambda _: "NDH", "run"),
        ("prefill", "sm_scale", lambda _: torch.ones((), dtype=F16), "run"),
        ("fused_add_rmsnorm", "residual", lambda residual: residual[:8], "run"),
        ("rmsnorm_quant", "scale", lambda _: None, "trace"),
        ("merge_states", "v", lambda v: v[0], "run"),
        ("prefill", "q", lambda _: [1, 2], "trace"),
        ("prefill", "q", lambda q: q.requires_grad_(), "trace"),
        ("prefill", "window_left", lambda _: 1.5, "trace"),
        ("prefill", "logits_soft_cap", lambda _: torch.ones(()), "trace"),
        ("prefill", "sm_scale", lambda _: "0.1", "trace"),
        ("rmsnorm_quant", "out", lambda _: None, "trace"),
    ],
)
def test_bad_arguments_give_the_eager_error(name, argument, change, when):
    call = CALLS[name]("cpu").copy()
    call.arguments[argument] = change(call.arguments.get(argument))

    def error_of(function):
        with torch.enable_grad(), pytest.raises(Exception) as caught:
            function(**call.arguments)
        torch.compiler.reset()
        return caught.type, str(caught.value)

    kind, message = error_of(call.function)
    assert kind in (ValueError, TypeError) and argument in message
    assert error_of(torch.compile(call.function, backend="aot_eager"))[0] is kind
    # With fullgraph, Dynamo wraps what is raised while it traces in an error of its own.
    whole = error_of(torch.compile(call.function, fullgraph=True, backend="aot_eager"))
    assert whole == (kind, message) if when == "run" else message in whole[1]


def test_an_fp8_q_gives_bf16():
    call = CALLS["prefill fp8"]("cpu").copy()
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    results = compiled(**call.arguments | {"o_dtype": None})
    assert_same_bits("bf16", results, call.function(**call.arguments))


def test_parameters_may_require_grad_and_results_do_not():
    x, weight = torch.randn(3, 8), torch.randn(8, requires_grad=True)
    with torch.enable_grad():
        result = torch.compile(fl.rmsnorm, fullgraph=True, backend="aot_eager")(x, weight)
        assert not result.requires_grad and torch.equal(result, fl.rmsnorm(x, weight))


def test_eager_calls_stay_clear_of_the_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Layer("cpu")(*layer_inputs("cpu", 5, 40))
    namespaces = {event.name.partition("::")[0] for event in profile.events()}
    assert "aten" in namespaces and "flashinfer_lite" not in namespaces
