"""Runs ordinary Python while a graph is traced, and guards what that read.

Describing a pass changes its module and calls native code, neither of which Dynamo can follow. This is the one file
that reaches into Dynamo.
"""

import dataclasses
import weakref
from collections.abc import Callable
from enum import Enum
from numbers import Number
from typing import Any, TypeVar

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.exc import raise_observed_exception
from torch._dynamo.guards import _get_closure_vars, get_verbose_code_parts, install_guard
from torch._dynamo.source import ConstantSource, LocalSource, is_constant_source
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._library.fake_class_registry import FakeScriptObject

from narrowgauge import _native
from narrowgauge.torch import _inspection
from narrowgauge.torch._tracing.planning import untraced

_Result = TypeVar("_Result")

# Calls a function whose side effects are undone in the same checkpointed region, which would otherwise refuse them.
with_side_effects: Any = _disable_side_effect_safety_checks_for_current_subtracer

# What a module says of its last pass, and the labels in which the layers of one model differ.
_NO_SETTINGS = "fp8", "fp8_calibration", "fp8_meta", "_looped", "layer_number", "name", "_serial"
_Plain = Number | str | torch.dtype
_settings_cache: weakref.WeakKeyDictionary[torch.nn.Module, tuple[int, str]] = weakref.WeakKeyDictionary()


def evaluate(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `function` once, now, with real modules and objects, and with fake tensors and symbolic sizes.

    The graph is used again only for equal objects, and for modules with equal settings.
    """
    result: Any = None
    if torch.compiler.is_dynamo_compiling():
        comptime(_evaluate)
    else:
        with untraced():
            result = function(*arguments)
    return result  # type: ignore[no-any-return]


def _evaluate(context: ComptimeContext) -> None:
    tracer: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    bridge, names = _Bridge(tracer), tracer.symbolic_locals
    arguments, function = bridge.value_of(names["arguments"]), names["function"].realize()
    # One that has a substitute for tracing arrives wrapped.
    function = function.wrapper_obj if hasattr(function, "wrapper_obj") else function.get_function()
    try:
        with untraced():
            result = function(*arguments)
    except (NotImplementedError, TypeError, ValueError) as error:
        # As if the traced code had raised it. Without `fullgraph`, the eager call then raises it too.
        raise_observed_exception(type(error), tracer, args=[str(error)])
    names["result"] = bridge.variable_of(result)


def watch(function: Callable[[Any], _Result], owner: Any) -> _Result:
    """`evaluate`, for a graph that is used again only while `function(owner)` returns this same object."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_watch)
    return evaluate(function, owner)


def _watch(context: ComptimeContext) -> None:
    tracer: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, owner = tracer.symbolic_locals["function"].get_function(), tracer.symbolic_locals["owner"].realize()
    first = function(owner.value)
    _guard(tracer, owner, f"has the same {function.__name__}", lambda other: function(other) is first)


def is_exporting() -> bool:
    """PyTorch's function of that name is true under `torch.compile` too, unless it is really called."""
    return evaluate(_is_exporting)


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def method_arguments() -> dict[str, Any]:
    """Those of the innermost method that is being traced, by name."""
    names: Any = ()
    values: Any = ()
    comptime(_read_arguments)
    return dict(zip(names, values, strict=True))


def _read_arguments(context: ComptimeContext) -> None:
    own: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    method = own
    while method.f_code.co_varnames[:1] != ("self",):
        method = method.parent
    names = method.f_code.co_varnames[: method.f_code.co_argcount]
    own.symbolic_locals["names"] = variables.TupleVariable([*map(variables.ConstantVariable.create, names)])
    own.symbolic_locals["values"] = variables.TupleVariable([_argument(method, name) for name in names])


def _argument(method: Any, name: str) -> Any:
    """In the frame where a graph begins, Dynamo may leave out those that no instruction reads."""
    if name in method.symbolic_locals:
        return method.symbolic_locals[name]
    return variables.VariableTracker.build(method, method.f_locals[name], LocalSource(name, is_input=True))


class _Bridge:
    """Translates between Dynamo's variables and what they stand for."""

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._symbolic: dict[int, Any] = {}

    def value_of(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable):
            return variable.as_proxy().node.meta["example_value"]
        if isinstance(variable, variables.tensor.SymNodeVariable):
            if not isinstance(variable.sym_num, torch.SymInt):
                return variable.evaluate_expr()
            self._symbolic[id(variable.sym_num)] = variable
            return variable.sym_num
        if isinstance(variable, variables.lists.BaseListVariable):
            items = [self.value_of(item) for item in variable.items]
            return tuple.__new__(getattr(variable, "tuple_cls", tuple), items)
        if isinstance(variable, variables.UserDefinedTupleVariable):  # Later releases make it one of the above.
            items = [self.value_of(item) for item in variable.unpack_var_sequence(self._tracer)]
            return tuple.__new__(variable.python_type(), items)
        if not isinstance(variable, variables.UserDefinedObjectVariable):
            return variable.as_python_constant()
        value: Any = variable.value
        if type(value) is FakeScriptObject:  # As later releases hold a process group.
            value = value.real_obj
        if isinstance(value, Enum):  # Dynamo guards it.
            return value
        if isinstance(value, torch.nn.Module):
            settings = _settings(value)
            _guard(self._tracer, variable, "has the same settings", lambda module: _settings(module) == settings)
        elif isinstance(variable.mutation_type, variables.base.AttributeMutationNew):
            return self._rebuilt(variable)
        else:
            _guard(self._tracer, variable, f"== {value!r}", lambda other: other is value or other == value)
        return value

    def _rebuilt(self, variable: Any) -> Any:
        """A recipe, or a part of one, that the traced code has made."""
        value = object.__new__(variable.python_type())
        read = variables.VariableTracker.build(self._tracer, getattr)
        for field in dataclasses.fields(value):
            member = read.call_function(self._tracer, [variable, variables.ConstantVariable.create(field.name)], {})
            object.__setattr__(value, field.name, self.value_of(member))
        return value

    def variable_of(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self._symbolic[id(value)]
        if isinstance(value, tuple | list):
            return variables.TupleVariable([self.variable_of(item) for item in value])
        if variables.ConstantVariable.is_literal(value):
            return variables.ConstantVariable.create(value)
        source = ConstantSource(self._tracer.output.install_global_by_id("narrowgauge", value))
        return variables.VariableTracker.build(self._tracer, value, source)


def _guard(tracer: Any, variable: Any, claim: str, holds: Callable[[Any], bool]) -> None:
    """It goes at the root of the guards. Dynamo skips those on a module while its dictionaries are unchanged."""

    def narrowgauge_guard(builder: Any, guard: Any) -> None:
        said = get_verbose_code_parts(f"{guard.name} {claim}", guard)
        code, names = [f"holds({builder.arg_ref(guard)})"], {**_get_closure_vars(), "holds": holds}
        builder.add_python_lambda_leaf_guard_to_root(code, said, closure_vars=names)

    source, installed = variable.source, vars(tracer.output).setdefault("_narrowgauge_guards", set())
    if source is not None and not is_constant_source(source) and (source, claim) not in installed:
        installed.add((source, claim))
        install_guard(source.make_guard(narrowgauge_guard))


def _settings(module: torch.nn.Module) -> str:
    """The attributes of a module and of all within it, whether it may be debugged, and with what changes.

    Whatever changes those of our own modules starts a new generation.
    """
    generation, settings = _settings_cache.get(module, (None, ""))
    if generation != _native.generation:
        settings = repr([bool(_inspection.debuggers), *map(_own_settings, module.modules())])
        _settings_cache[module] = _native.generation, settings
    return settings


def _own_settings(module: torch.nn.Module) -> Any:
    """Of its private attributes, the plain values are settings, and the containers and objects are state."""
    attributes = {
        name: _shown(value)
        for name, value in sorted(vars(module).items())
        if name not in _NO_SETTINGS and (not name.startswith("_") or isinstance(value, _Plain | tuple))
    }
    parameters = {name: type(parameter) for name, parameter in module._parameters.items()}
    return type(module), attributes, parameters, _inspection.changes(module)


def _shown(value: Any) -> Any:
    if isinstance(value, dict | tuple | list):
        return [*map(_shown, value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, _Plain) else type(value)
