"""What eager code knows of `torch.compile` and `torch.export`. Nothing here imports the compiler."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling as is_dynamo_compiling

from narrowgauge import _arguments, _native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_frames: Any = torch._C._dynamo.eval_frame


def is_tracing() -> bool:
    """Whether tensors have no values, and passes go into a graph."""
    return is_dynamo_compiling() or (torch._C._len_torch_dispatch_stack() > 0 and runs_on_fakes())


def runs_on_fakes() -> bool:
    """Whether Python is run on fake tensors to make a graph, and not followed by Dynamo.

    Export does that. So does the compiler, for a composite operator and for a function that a pass put in its graph.
    """
    if torch.compiler.is_exporting():
        return True
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake and torch._guards.TracingContext.try_get() is not None


def only_inlined(function: _Function) -> _Function:
    """Lets a graph go through `function`, but not begin in it: called eagerly, it and its callees run eagerly.

    Like the decorators below, it marks the function in place, and so costs an eager call nothing.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def not_compiled(function: _Function) -> _Function:
    """Makes `function` a graph break, and runs it and its callees eagerly."""
    function.__dict__["_torchdynamo_disable"] = True
    return only_inlined(function)


@not_compiled
def run_eagerly(function: Callable[..., _Result], arguments: dict[str, Any], feature: str) -> _Result:
    """A graph break, for a call whose `feature` no graph can hold."""
    if is_tracing():
        raise NotImplementedError(f"{feature}, which cannot be exported. Leave it out.")
    return function(**arguments)


def compiled_as(substitute: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Has `torch.compile` trace `substitute` in place of a function that is no method."""

    def mark(function: _Function) -> _Function:
        function.__dict__["_torchdynamo_inline"] = substitute
        return function

    return mark


def constant_in_graph(function: _Function) -> _Function:
    """Has `torch.compile` call `function` once, untraced, and keep its result while the arguments stay the same."""

    def substitute(*arguments: Any) -> Any:
        from narrowgauge.torch._tracing import dynamo

        return dynamo.evaluate(function, *arguments)

    return compiled_as(substitute)(function)


def _own_arguments_in_graph() -> dict[str, Any]:
    from narrowgauge.torch._tracing import dynamo

    return dynamo.method_arguments()


@compiled_as(_own_arguments_in_graph)
def own_arguments() -> dict[str, Any]:
    """`locals()` for the first line of a method. The compiler cannot follow that builtin."""
    return dict(sys._getframe(1).f_locals)  # From Python 3.13 on, that is a view, which keeps the frame alive.


def _count_in_graph(op: str, name: str, value: Any, least: int = 0) -> int:
    """A size may be symbolic, or unknown until the graph runs. Comparing it with more would narrow the graph's use."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    from narrowgauge.torch._tracing import dynamo

    if isinstance(value, int) and not isinstance(value, bool) and guard_or_true(value >= least):
        return value
    return dynamo.evaluate(_arguments.count, op, name, value, least)


# These two are shared with other frameworks, and so cannot be marked where they are defined.
compiled_as(_count_in_graph)(_arguments.count)
not_compiled(_native.outdate_descriptions)  # A pass is described from its module as it really is.
