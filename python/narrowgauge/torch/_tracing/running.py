"""What the operators do when a graph runs: they run the eager code."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from narrowgauge._specs import text
from narrowgauge._specs.outline import Differentiation, Gradient, Local, Member, ModuleCall, Outline, WholePass
from narrowgauge.torch import _autocast, _call
from narrowgauge.torch._data_parallel.layouts import is_dtensor, local
from narrowgauge.torch._plans import Description, Inputs, Plan, Slots
from narrowgauge.torch._tracing import handles, layouts
from narrowgauge.torch._tracing.planning import with_integers

Tensors = Sequence[torch.Tensor]

_NOTHING = contextlib.nullcontext()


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


def run_pass(
    outline_text: str,
    handle: torch.Tensor | None,
    tensors: list[torch.Tensor],
    numbers: list[int],
    wanted: Sequence[int] = (),
) -> Slots:
    """Returns the pass's outputs. `tensors` become those that it was given, or None where its module has its own."""
    outline, description = _prepared(outline_text, *numbers)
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
    return _call.connect(outline.op, plan, slots, functools.partial(_call.run_backward, outline.op, work.backward))


def _run_module(
    outline: Outline, call: ModuleCall, module: Any, tensors: list[torch.Tensor], wanted: Sequence[int]
) -> Slots:
    count = len(outline.names)
    if call.grad_enabled:
        tensors[:count] = [_as_given(tensor, slot in wanted) for slot, tensor in enumerate(tensors[:count])]
    inputs = Inputs(outline.op, outline.names[0], tensors[0])
    inputs.names, inputs.tensors = [*outline.names], tensors[:count]
    swaps, owner = [], module
    last_path: tuple[str, ...] = ()
    for position, (path, name) in enumerate(call.parameters, count):
        if path != last_path:
            last_path, owner = path, member_at(module, path)
        own, given = owner._parameters.get(name), tensors[position]
        if own is given or (own is not None and _stands_for(given, own, position in wanted, call.grad_enabled)):
            tensors[position] = None  # type: ignore[call-overload]
        else:
            tensors[position] = _as_given(given, position in wanted)
            swaps.append((owner, name, tensors[position]))
    options = call.options
    if call.has_members:
        options = text.mapped(options, lambda part: member_at(module, part.path) if type(part) is Member else part)
    with Conditions(call, tensors[0]), _swapped(swaps) if swaps else _NOTHING:
        outputs: Slots = module._run_blocks(inputs, call.is_first_microbatch, options, _within(module), call.part)
        return outputs


def member_at(module: Any, path: Sequence[str]) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _stands_for(given: torch.Tensor, own: torch.Tensor, wants_gradient: bool, grad_enabled: bool) -> bool:
    """The graph has a quantized weight's hollow stand-in, and may have a plain one's alias."""
    if hasattr(local(own), "_is_encoded"):
        return not any(given.stride())
    if is_dtensor(own):
        return False
    return own.is_set_to(given) and (own.requires_grad == wants_gradient or not grad_enabled)


@contextlib.contextmanager
def _swapped(swaps: Sequence[tuple[torch.nn.Module, str, Any]]) -> Iterator[None]:
    """The graph has computed a parametrization, or `functional_call` has brought other parameters."""
    with contextlib.ExitStack() as restorations:
        for owner, name, tensor in swaps:
            is_parameter = name in owner._parameters
            holder: Any = owner._parameters if is_parameter else vars(owner).setdefault("_computed_in_graph", {})
            own, holder[name] = holder.get(name), tensor
            restorations.callback(holder.__setitem__, name, own)
            if hasattr(own, "main_grad"):
                tensor.main_grad = own.main_grad
        yield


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
            dtype = getattr(torch, call.dtype) if call.dtype else None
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


def outputs_of(plan: Plan, slots: Slots) -> Slots:
    return plan.results(slots) + plan.reports(slots) if plan.reports else plan.results(slots)


def differentiation_of(outline: Outline) -> Differentiation:
    assert outline.differentiation is not None, "only a pass that has a backward one saves anything"
    return outline.differentiation


def as_declared(outline: Outline, outputs: Tensors, sizes: list[int]) -> list[torch.Tensor]:
    if [size for output in outputs for size in output.shape] != sizes:
        expected = [[*shape] for shape in layouts.shapes_of(outline.outputs, sizes)]
        raise RuntimeError(
            f"{outline.op}: the graph expects outputs of shapes {expected}, but they are "
            f"{[[*output.shape] for output in outputs]}. Trace it again for these sizes, with dynamic=False."
        )
    return [*map(layouts.conformed, outputs, outline.outputs)]


def gradients_as_declared(
    outline: Outline, of_wanted: Sequence[torch.Tensor | None], sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    declared = differentiation_of(outline)
    found = dict(zip(declared.wanted, of_wanted, strict=True))
    gradients, start = [], 0
    for gradient in declared.gradients:
        layout, parts, stacked = gradient
        end = start + layout.rank
        if stacked is None and (whole := found.pop(parts[0].tensor)) is not None:
            gradients.append(layouts.conformed(whole, layout))
        else:
            gradients.append(
                _joined(gradient, [found.pop(part.tensor, None) for part in parts], sizes[start:end], device)
            )
        start = end
    if any(gradient is not None for gradient in found.values()):
        raise RuntimeError(
            f"{outline.op}: a weight has been given grad_added_to_main_grad since its graph was compiled. Set that "
            "before the first call, or call torch.compiler.reset()."
        )
    return gradients


def _joined(gradient: Gradient, pieces: list[Any], shape: list[int], device: torch.device) -> torch.Tensor:
    """An operator's outputs may not share memory. So it returns a stacked gradient whole, and the graph cuts it."""
    if pieces[0] is not None and gradient.layout.order is None:
        memory = pieces[0].untyped_storage()
        if memory.nbytes() == math.prod(shape) * pieces[0].itemsize and all(
            piece is not None and piece.untyped_storage() is memory and piece.is_contiguous() for piece in pieces
        ):
            return pieces[0].new_empty(0).set_(memory, 0, shape)  # type: ignore[no-any-return]
    whole = layouts.empty(gradient.layout, tuple(shape), device).zero_()
    for part, piece in zip(gradient.parts, pieces, strict=True):
        if piece is not None:
            whole.narrow(0, part.first_row, part.rows).copy_(piece)
    return whole
