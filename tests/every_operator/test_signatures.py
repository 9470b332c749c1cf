"""Each operator's one declaration means the same to the binding, to Python and to its callers."""

import inspect

import pytest

import flashinfer_lite
from flashinfer_lite import _native
from flashinfer_lite._signatures import OPERATORS
from flashinfer_lite.reference._common import CPU_PATHS, RESULT_FORMS
from tests.support.calls import CALLS, WITHOUT_EFFECT, Wrong
from tests.support.checking import assert_same_bits

FUNCTIONS = [
    function
    for function in (getattr(flashinfer_lite, name) for name in flashinfer_lite.__all__)
    if inspect.isfunction(function) and function is not flashinfer_lite.warm_up
]


@pytest.fixture
def received(monkeypatch):
    """Replaces the binding's operators. Each appends its name and its arguments by name."""
    calls = []
    for operator, parameters in OPERATORS.items():

        def record(*values, _operator=operator, _parameters=parameters, **keywords):
            names = [parameter.name for parameter in _parameters][: len(values)]
            calls.append((_operator, dict(zip(names, values, strict=True), **keywords)))
            return None, None, None  # chain_speculative_sampling takes its results apart.

        monkeypatch.setattr(_native, operator, record)
    return calls


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_parameter_reaches_the_one_of_its_name(received, function):
    parameters = inspect.signature(function).parameters.values()
    given = {p.name: object() for p in parameters if p.annotation is not None}
    if function is flashinfer_lite.softmax:
        del given["out_dtype"]  # Python turns it into a flag.
    function(**given)
    [(_, arguments)] = received
    for name in given.keys() - WITHOUT_EFFECT:
        assert arguments[name] is given[name], name


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_binding_and_python_read_the_same_declaration(received, monkeypatch, operator):
    for make in CALLS.values():
        call = make("cpu")
        call.function(**call.arguments)
        if received[-1][0] == operator:
            break
    else:
        pytest.fail(f"tests/support/calls.py has no call of {operator}")
    monkeypatch.undo()
    function, (_, given) = getattr(_native, operator), received[-1]
    values = [given.get(parameter.name) for parameter in OPERATORS[operator]]
    for place, (_, name, is_optional) in enumerate(OPERATORS[operator]):
        for wrong in [Wrong()] if is_optional else [Wrong(), None]:
            with pytest.raises(TypeError, match=f"^{name} is "):
                function(*values[:place], wrong, *values[place + 1 :])
    with pytest.raises(TypeError, match=f"takes {len(values)} arguments"):
        function(*values, None)
    with pytest.raises(TypeError, match="has no parameter colour"):
        function(*values, colour=1)


def test_a_keyword_that_is_not_interned():
    call = CALLS["rmsnorm"]("cpu")
    x, weight = call.arguments["input"], call.arguments["weight"]
    result = _native.rmsnorm(x, weight, **{"EPS".lower(): 0.5})
    assert_same_bits("eps", [result], [flashinfer_lite.rmsnorm(x, weight, 0.5)])


def test_each_operator_has_a_reference_and_the_forms_of_its_results():
    assert CPU_PATHS.keys() == OPERATORS.keys()
    assert RESULT_FORMS.keys() == {
        operator
        for operator, parameters in OPERATORS.items()
        if any(p.is_optional and p.kind.endswith("Output") for p in parameters)
    }
