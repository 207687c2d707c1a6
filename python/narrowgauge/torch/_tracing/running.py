"""What the operators do when a graph runs: they run the eager code."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from narrowgauge._specs import text
from narrowgauge._specs.outline import Local, Member, ModuleCall, Outline, WholePass
from narrowgauge.torch import _autocast, _call
from narrowgauge.torch._plans import Description, Inputs, Plan, Slots
from narrowgauge.torch._tracing import handles, layouts
from narrowgauge.torch._tracing.planning import with_integers

Tensors = Sequence[torch.Tensor]


@functools.lru_cache(maxsize=4096)
def read(outline_text: str) -> Outline:
    outline: Outline = text.mapped(
        text.from_text(outline_text), lambda part: handles.object_of(part) if isinstance(part, Local) else part
    )
    return outline


@functools.lru_cache(maxsize=4096)
def _prepared(outline_text: str, *numbers: int) -> tuple[Outline, Description]:
    outline = with_integers(read(outline_text), numbers)
    description = Description(outline.op, outline.names)
    description.spec = getattr(outline.work, "spec", None)
    return outline, description


def run_pass(outline_text: str, handle: torch.Tensor | None, tensors: list[torch.Tensor], numbers: list[int]) -> Slots:
    """Returns the pass's outputs. `tensors` become those that it was given."""
    outline, description = _prepared(outline_text, *numbers)
    wanted = outline.differentiation.wanted if outline.differentiation else ()
    if isinstance(outline.work, WholePass):
        return _run_whole(outline, outline.work, description, tensors, wanted)
    assert handle is not None, "a module's call comes with its handle"
    return _run_module(outline, outline.work, handles.module_of(handle), tensors, wanted)


def _as_given(tensor: torch.Tensor, wants_gradient: bool) -> torch.Tensor:
    """The graph's tensors no longer say whether they require gradients."""
    return layouts.aligned(tensor).detach().requires_grad_(wants_gradient)


def _run_whole(
    outline: Outline, work: WholePass, description: Description, tensors: list[torch.Tensor], wanted: Sequence[int]
) -> Slots:
    if wanted:
        tensors[:] = [_as_given(tensor, slot in wanted) for slot, tensor in enumerate(tensors)]
    for slot in work.scratch:
        tensors[slot] = torch.empty_like(tensors[slot])
    plan, slots = description.run(tuple(tensors), bool(wanted))
    return _call.connect(outline.op, plan, slots, functools.partial(_run_backward, outline.op, work.backward))


def _run_backward(op: str, spec: Any, earlier: Plan, kept: Slots, upstream: Slots) -> list[torch.Tensor | None]:
    description = _call.describe_backward(op, len(upstream))
    description.spec = spec
    plan, slots = description.run_after(earlier, kept, upstream)
    return plan.gradients(slots)


def _run_module(
    outline: Outline, call: ModuleCall, module: Any, tensors: list[torch.Tensor], wanted: Sequence[int]
) -> Slots:
    count = len(outline.names)
    if call.grad_enabled:
        tensors[:count] = [_as_given(tensor, slot in wanted) for slot, tensor in enumerate(tensors[:count])]
    inputs = Inputs(outline.op, outline.names[0], tensors[0])
    inputs.names, inputs.tensors = [*outline.names], tensors[:count]
    with Conditions(call, tensors[0]), contextlib.ExitStack() as swaps:
        for position, (path, name) in enumerate(call.parameters, count):
            owner = member_at(module, path)
            own, given = owner._parameters.get(name), tensors[position]
            if own is given or (own is not None and _stands_for(given, own, position in wanted, call.grad_enabled)):
                tensors[position] = None  # type: ignore[call-overload]
            else:
                tensors[position] = _as_given(given, position in wanted)
                swaps.enter_context(_swapped(owner, name, tensors[position]))
        options = call.options
        if call.has_members:
            options = text.mapped(options, lambda part: member_at(module, part.path) if type(part) is Member else part)
        outputs: Slots = module._run_blocks(inputs, call.is_first_microbatch, options, _within(module), call.part)
        return outputs


def member_at(module: Any, path: Sequence[str]) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _stands_for(given: torch.Tensor, own: torch.Tensor, wants_gradient: bool, grad_enabled: bool) -> bool:
    """The graph has a quantized weight's hollow stand-in, and may have a plain one's alias."""
    if hasattr(own, "_is_encoded"):
        return not any(given.stride())
    return own.is_set_to(given) and (own.requires_grad == wants_gradient or not grad_enabled)


@contextlib.contextmanager
def _swapped(owner: torch.nn.Module, name: str, tensor: torch.Tensor) -> Iterator[None]:
    """The graph has computed a parametrization, or `functional_call` has brought another parameter."""
    is_parameter = name in owner._parameters
    holder: Any = owner._parameters if is_parameter else vars(owner).setdefault("_computed_in_graph", {})
    own = holder.get(name)
    holder[name] = tensor
    if hasattr(own, "main_grad"):
        tensor.main_grad = own.main_grad  # type: ignore[attr-defined]
    try:
        yield
    finally:
        holder[name] = own


def _within(module: torch.nn.Module) -> Slots:
    found: list[Any] = [*module._modules.values()]
    for child in found:
        if child is not None:
            found += child._modules.values()
    return tuple(found)


class Conditions:
    """Puts this thread in the modes that a module was called in. A graph runs outside them."""

    def __init__(self, call: ModuleCall, x: torch.Tensor) -> None:
        self._wanted = call.mode, call.grad_enabled, call.grad_enabled or torch._C._is_fwd_grad_enabled()
        self._autocast = None
        if call.dtype != _call.autocast_dtype(x):
            dtype = call.dtype and getattr(torch, call.dtype)
            self._autocast = torch.autocast("cuda" if x.is_cuda else "cpu", dtype, enabled=dtype is not None)

    def __enter__(self) -> None:
        self._before = _autocast.current.mode, torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        self._set(*self._wanted)
        if self._autocast:
            self._autocast.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._autocast:
            self._autocast.__exit__(*exception)
        self._set(*self._before)

    @staticmethod
    def _set(mode: _autocast.Mode, grad_enabled: bool, forward_grad_enabled: bool) -> None:
        _autocast.current.mode = mode
        torch._C._set_grad_enabled(grad_enabled)
        torch._C._set_fwd_grad_enabled(forward_grad_enabled)


def as_declared(outline: Outline, outputs: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
    shapes = [*layouts.shapes_of(outline.outputs, sizes)]
    if [output.shape for output in outputs] != shapes:
        raise RuntimeError(
            f"{outline.op}: the graph expects outputs of shapes {[[*shape] for shape in shapes]}, but they are "
            f"{[[*output.shape] for output in outputs]}. Trace it again for these sizes, with dynamic=False."
        )
    return [*map(layouts.conformed, outputs, outline.outputs)]
