"""Each argument of each function, given wrongly: a clear error, nothing written, and no harm.

The arguments come from the signatures, so a new one fails here until a case covers it.
"""

import contextlib
import inspect
from unittest import mock

import pytest
import torch

import flashinfer_lite
from flashinfer_lite import decode, prefill
from tests.support.bad_arguments import assert_refused
from tests.support.calls import (
    ALL_CALLS,
    CALLS,
    WITHOUT_EFFECT,
    Wrong,
    with_outputs,
)
from tests.support.checking import F16, POISON, assert_same_bits, bits, poisoned
from tests.support.running import Call
from tests.support.wrappers import WRAPPERS, Wrapped, entry_point, problem_for

every_call = pytest.mark.parametrize("name", ALL_CALLS)


def test_the_calls_pass_every_tensor_of_every_function():
    public = [getattr(flashinfer_lite, name) for name in flashinfer_lite.__all__]
    missing = {
        (function.__name__, parameter.name)
        for function in filter(inspect.isfunction, public)
        for parameter in inspect.signature(function).parameters.values()
        if "Tensor" in str(parameter.annotation)
    }
    for make in ALL_CALLS.values():
        call = make("cpu")
        names = [*call.tensors, "out", "lse"]  # `with_outputs` adds these.
        missing -= {(call.function.__name__, name) for name in names}
    assert not missing


@every_call
def test_a_wrong_kind_type_or_shape(device, name):
    call = with_outputs(ALL_CALLS[name](device))
    expected = call.copy()()

    def refused(argument, value, *words):
        assert_refused(Call(call.function, dict(call.arguments)), {argument: value}, *words)

    # The checks come before the devices part ways, so the GPU needs only the tensors.
    parameters = inspect.signature(call.function).parameters.keys() if device == "cpu" else set()
    for argument in parameters - WITHOUT_EFFECT:
        refused(argument, Wrong(), argument, "Wrong")
    for argument, x in call.tensors.items():
        refused(argument, x.new_zeros(x.shape, dtype=torch.int16), argument, "int16")
        # Rows may have any shape, so the error is about an argument that does not fit them.
        has_any_shape = argument in ("input", "logits", "probs")
        refused(argument, x.new_zeros(3, 1, 2, 1, 1, 5), *[] if has_any_shape else [argument])
    assert_same_bits("after the errors", call(), expected)


def like(x, memory):
    return memory[: x.nbytes].view(x.dtype).view(x.shape)


@every_call
def test_an_output_that_overlaps_another_argument(name):
    call = with_outputs(ALL_CALLS[name]("cpu"))
    given, after = call.tensors, call.copy()
    after()
    written = [n for n, x in after.tensors.items() if not torch.equal(bits(x), bits(given[n]))]
    for output in written:
        for other in given.keys() - {output}:
            memory = torch.zeros(given[output].nbytes + given[other].nbytes, dtype=torch.uint8)
            views = {output: like(given[output], memory), other: like(given[other], memory[8:])}
            assert_refused(Call(call.function, dict(call.arguments)), views, output, other)


@contextlib.contextmanager
def recording(owner, *names):
    """Gives a dict that afterwards has the arguments of the last call of each of `names`."""
    recorded, functions = {}, {name: getattr(owner, name) for name in names}
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(owner, n, autospec=True)) for n in names]
        yield recorded
    for (name, function), spy in zip(functions.items(), spies, strict=True):
        arguments = inspect.signature(function).bind(*spy.call_args.args, **spy.call_args.kwargs)
        recorded[name] = {n: x for n, x in arguments.arguments.items() if n != "self"}


def check_each_argument(function, call, out):
    """`call(**changes)` writes `out`. It must refuse a `Wrong` in each parameter of `function`."""
    unclear = {}
    for argument in inspect.signature(function).parameters.keys() - WITHOUT_EFFECT - {"self"}:
        bits(out).fill_(POISON)
        try:
            call(**{argument: Wrong()})
            unclear[argument] = "accepted"
        except (ValueError, TypeError) as error:
            text = str(error)
            if "; expected" not in text or not (argument in text or "Wrong" in text):
                unclear[argument] = text
        if (bits(out) != POISON).any():
            unclear[argument] = "out was written"
    assert not unclear
    call()
    assert out.isfinite().all()


def check_wrapper_method(make, method, use, out):
    """`check_each_argument` of one method. `use()` makes, plans and runs a wrapper into `out`."""
    with recording(make, "__init__", "plan", "run") as recorded:
        make.__init__.return_value = None
        use()

    def call(**changes):
        given = recorded | {method: recorded[method] | changes}
        wrapper = make(**given["__init__"])
        wrapper.plan(**given["plan"])
        wrapper.run(**given["run"])

    check_each_argument(getattr(make, method), call, out)


@pytest.mark.parametrize(
    "module, name, entry",
    [
        (decode, "trtllm_batch_decode_with_kv_cache", "trtllm decode"),
        (prefill, "trtllm_batch_context_with_kv_cache", "trtllm context"),
        (prefill, "fmha_v2_prefill_deepseek", "deepseek"),
        (decode, "xqa_batch_decode_with_kv_cache", "xqa"),
        (prefill, "trtllm_ragged_attention_deepseek", "trtllm ragged"),
    ],
    ids=["trtllm decode", "trtllm context", "deepseek", "xqa", "trtllm ragged"],
)
def test_each_argument_of_an_adapter(module, name, entry):
    function, call = entry_point(entry)
    with recording(module, name) as recorded:
        call()
    given = recorded[name]
    out = given.setdefault("out", poisoned(given["query"].shape, F16, "cpu"))
    check_each_argument(function, lambda **changes: function(**given | changes), out)


@pytest.mark.parametrize("method", ["__init__", "plan", "run"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_argument_of_a_wrapper(kind, method):
    """A plan only records its options, so it is the run that refuses some of them."""
    p, make = problem_for(kind, "cpu", [(1, 5), (1, 20)]), WRAPPERS[kind][0]
    out = poisoned((*p.q.shape[:-1], p.value_dim), F16, "cpu")
    check_wrapper_method(make, method, lambda: Wrapped(kind, p, True).plan(p).run(p, out=out), out)


@contextlib.contextmanager
def no_gpu_memory():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        # The allocator keeps blocks by stream, and no other test uses one of this priority.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, for_scratch",
    [
        *((name, True) for name in ("decode two kernels", "batch mixed", "mla decode")),
        *((name, False) for name in ("decode", "prefill hopper", "layernorm", "merge_states")),
    ],
)
def test_running_out_of_memory(name, for_scratch):
    call = with_outputs(CALLS[name]("cuda")) if for_scratch else CALLS[name]("cuda")
    before, expected = call.copy(), call.copy()()
    with no_gpu_memory(), pytest.raises(torch.OutOfMemoryError):
        call()
    assert_same_bits("after the error", call.tensors.values(), before.tensors.values())
    assert_same_bits("the next call", call(), expected)
