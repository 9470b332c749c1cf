"""Where a call goes when it launches no kernel at once: to a torch operator, or to the reference.

This module has a function for each declared operator, which takes the arguments of the binding's
function. It is traced in that one's place, and leaves a torch operator in the graph that calls the
binding when the graph runs. The binding's checks apply then, so only what a graph could not hold is
refused here.

Eager calls stay clear of the torch operators, whose dispatch takes longer than the call. A public
function comes here by itself only under Dynamo. Every other tracer, dispatch mode and fake tensor
is noticed by the binding, which then calls here.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import __version__, _native, _torch_private
from ._signatures import OPERATORS, Parameter
from .reference._common import CPU_PATHS, RESULT_FORMS

_NUMBERS = (float, int, torch.SymFloat, torch.SymInt, torch.SymBool)

_OUTPUTS = ("Output", "InPlaceOutput")
_WRITTEN = (*_OUTPUTS, "InOut")
_NUMBER_OR_TENSOR = ("Scale", "IntOrTensor")

# A kind of parameter -> its type in a schema, the Python types it takes, and its name in errors.
# A schema has no unions, so a scale also has a tensor parameter, after all the others. Unlike its
# float, its Scalar may be symbolic.
_KINDS: dict[str, tuple[str, Any, str]] = {
    **dict.fromkeys(["Input", "Weight"], ("Tensor", Tensor, "a torch.Tensor")),
    **dict.fromkeys(_WRITTEN, ("Tensor({name}!)", Tensor, "a torch.Tensor")),
    **dict.fromkeys(["Int", "OptionalInt"], ("SymInt", (int, torch.SymInt), "an int")),
    "Scale": ("Scalar", (Tensor, *_NUMBERS), "a float or a float32 tensor"),
    "IntOrTensor": ("SymInt", (Tensor, int, torch.SymInt), "an int or an integer tensor"),
    "Generator": ("Generator", torch.Generator, "a torch.Generator"),
    "Float": ("Scalar", _NUMBERS, "a float"),
    "Bool": ("bool", _NUMBERS, "a bool"),
    "Text": ("str", str, "a str"),
    "OutputType": ("ScalarType", torch.dtype, "torch.float16 or torch.bfloat16"),
}

_library = torch.library.Library("flashinfer_lite", "DEF")

# Torch's compile caches know an operator by its name alone, not by its schema or by what it
# decomposes into. So the name of each overload holds the release and a digest of those.
_LOGIC = Path(__file__).read_bytes() + Path(_torch_private.__file__).read_bytes()
_DIGEST = hashlib.sha256(_LOGIC + repr(OPERATORS).encode()).hexdigest()[:8]
OVERLOAD = re.sub(r"\W", "_", f"v{__version__}_{_DIGEST}")

# An operator's name -> what to call with its arguments when a CUDA graph captures it.
on_capture: dict[str, Callable[[list], None]] = {}
# An operator's name -> what serves those of its calls that no one kernel does.
COMPOSITES: dict[str, Callable[..., None]] = {}


def run_composite(operator: str, arguments: dict[str, Any]) -> None:
    """The binding calls this with checked arguments and allocated results, like `run_reference`."""
    COMPOSITES[operator](**arguments)


def run_reference(operator: str, arguments: dict[str, Any]) -> None:
    """The binding calls this for CPU tensors, with autograd and autocast off."""
    flags = ("enable_pdl", "return_")
    CPU_PATHS[operator](**{name: x for name, x in arguments.items() if not name.startswith(flags)})


def _register(name: str, schema: list[str], **kernels: Callable) -> Callable:
    tags = [torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag]
    if any(entry.startswith("Generator") for entry in schema):
        tags.append(torch.Tag.nondeterministic_seeded)
    _library.define(f"{name}.{OVERLOAD}({', '.join(schema)}) -> ()", tags=tags)
    kernels[_torch_private.TRANSFORM_KEY] = _refuse_transform
    for dispatch_key, kernel in kernels.items():
        _library.impl(f"{name}.{OVERLOAD}", kernel, dispatch_key)
    return getattr(getattr(torch.ops.flashinfer_lite, name), OVERLOAD)


def _refuse_transform(*_: Any) -> NoReturn:
    """Torch's fallbacks would give a derivative of zero, even for a weight that is asked for."""
    raise RuntimeError(
        "flashinfer_lite is called under a torch.func transform, but has no rule for grad, jvp, "
        "vmap or functionalize; expected a call outside the transform"
    )


def _has_unsafe_offset(written: Tensor | None) -> bool:
    """Whether Inductor could put an operator's writes to this tensor elsewhere in its storage.

    In rebuilding a view it reads a symbolic offset as 0, and counts the offset of a graph's input
    twice (seen in torch 2.11 and 2.14). It also drops steps such as a clone, and then reads the
    offset of a view as that of its copy. Only while a graph is being functionalised can one tell an
    input that is a view from a view of an input.
    """
    if not isinstance(written, _torch_private.FunctionalTensor):
        return False
    base = _torch_private.view_base(written)
    owners = [written] if base is None else [base, *_torch_private.noop_sources(base)]
    offsets = [owner.storage_offset() for owner in owners]
    is_static = all(isinstance(offset, int) for offset in [written.storage_offset(), *offsets])
    return not is_static or any(offsets)


def _torch_operator(operator: str, parameters: tuple[Parameter, ...]) -> Callable:
    """Registers the torch operator, which writes to its arguments and returns nothing."""
    count = len(parameters)
    scales, written, updated = (
        [place for place, parameter in enumerate(parameters) if parameter.kind in kinds]
        for kinds in (_NUMBER_OR_TENSOR, _WRITTEN, ["InOut"])
    )
    schema = [
        f"{_KINDS[kind][0].format(name=name)}{'?' * (is_optional or place in scales)} {name}"
        for place, (kind, name, is_optional) in enumerate(parameters)
    ]
    schema += [f"Tensor? {parameters[place].name}_tensor" for place in scales]

    def run(*arguments: Any) -> None:
        values, extras = list(arguments[:count]), iter(arguments[count:])
        for place in scales:
            if (tensor := next(extras)) is not None:
                values[place] = tensor
        for place in updated:
            if (old := next(extras)) is not None and old.data_ptr() != values[place].data_ptr():
                values[place].copy_(old)
        getattr(_native, operator)(*values)
        if operator in on_capture and _native.is_capturing(values[0]):
            on_capture[operator](values)

    def write_safely(*arguments: Any) -> None:
        """Steers around what Inductor gets wrong about views that an operator writes.

        Where it copies a view first, it may copy from the wrong offset. So what is updated is also
        passed to be read, and `run` fills in the old values unless the two are the same memory.
        """
        values = list(arguments)
        moved = [place for place in written if _has_unsafe_offset(values[place])]
        for place in moved:
            values[place] = torch.empty_like(arguments[place])
        launch(*values, *(arguments[place] for place in updated))
        for place in moved:
            arguments[place].copy_(values[place])

    old_values = [f"Tensor? old_{parameters[place].name}" for place in updated]
    launch = _register(f"launch_{operator}", schema + old_values, CPU=run, CUDA=run)
    return _register(operator, schema, CompositeImplicitAutograd=write_safely)


def _traced(operator: str, parameters: tuple[Parameter, ...]) -> Callable:
    """The function that is traced in place of the binding's. It allocates results in the graph."""
    torch_operator, forms_of = _torch_operator(operator, parameters), RESULT_FORMS.get(operator)
    names = tuple(parameter.name for parameter in parameters)
    scales = tuple(name for kind, name, _ in parameters if kind in _NUMBER_OR_TENSOR)
    results = tuple(name for kind, name, optional in parameters if optional and kind in _OUTPUTS)
    flags = tuple((name, f"return_{name.removesuffix('_out')}") for name in results)

    def trace(*values: Any, **keywords: Any) -> Any:
        given = dict(zip(names, values, strict=False)) | keywords
        arguments = {p.name: _checked(p, given.get(p.name)) for p in parameters}
        returned = [name for name, flag in flags if arguments.get(flag, True)]
        for name in returned:
            if arguments[name] is None and forms_of:
                shape, dtype = forms_of(**arguments)[name]
                arguments[name] = arguments[names[0]].new_empty(shape, dtype=dtype)
        tensors = {name: arguments[name] for name in scales if isinstance(arguments[name], Tensor)}
        torch_operator(
            *(None if name in tensors else x for name, x in arguments.items()),
            *(tensors.get(name) for name in scales),
        )
        outputs = tuple(arguments[name] for name in returned)
        return outputs if len(outputs) > 1 else outputs[0] if outputs else None

    return trace


def _checked(parameter: Parameter, value: Any) -> Any:
    kind, name, is_optional = parameter
    if value is None and is_optional:
        return None
    _, types, expected = _KINDS[kind]
    if type(value).__module__ == "numpy" and value.ndim == 0:  # Such as 1 / np.sqrt(128).
        value = value.item()
    if not isinstance(value, types):
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} is {shown} ({type(value).__name__}); expected {expected}")
    # A compiled graph runs with grad mode off, where the binding would accept this.
    is_activation = kind == "Input" or kind in _WRITTEN
    if is_activation and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but these kernels are for inference; expected a call under "
            "torch.no_grad() or torch.inference_mode()"
        )
    if isinstance(value, Tensor) and unpack_dual(value).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, but these kernels are for inference; expected a "
            "tensor without one"
        )
    if kind == "IntOrTensor" and isinstance(value, int) and 2**63 <= value < 2**64:
        return value - 2**64  # A schema's integers are signed.
    return bool(value) if kind == "Bool" else value


globals().update({name: _traced(name, parameters) for name, parameters in OPERATORS.items()})
