"""Passes that have state on the host, or whose saved arena has a size that no formula gives.

The graph carries tickets for them: small tensors on the host, each of which owns what one operator leaves for a later
one. Those of the graph's own tensors that backward reads are not behind a ticket, since the compiler would not know
that they are in use, and would recycle their memory.

A pass is started by an operator that has side effects and returns only a ticket, and its outputs are taken by one that
has none. The compiler may then recompute the second, and sees in both what it must keep out of a CUDA graph.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge._specs.outline import Outline
from narrowgauge.torch import _call, _repeats
from narrowgauge.torch._plans import Plan, Slots
from narrowgauge.torch._tracing import layouts, running

Tensors = Sequence[torch.Tensor]
_Finish = Callable[[Plan, _call.Backward, Slots, Tensors], Tensors]

# Tickets are large floats, so that tools which compare the outputs of two runs find them close.
_numbers = itertools.count(1 << 52)
_by_number: weakref.WeakValueDictionary[float, Any] = weakref.WeakValueDictionary()
with torch.inference_mode(False):
    _NEEDS_GRADIENT = torch.empty(0, device="cpu", requires_grad=True)
    _BLANK = torch.empty(1, dtype=torch.float64, device="cpu")


def blank() -> torch.Tensor:
    return torch.empty(1, dtype=torch.float64, device="cpu")


def _issue(owned: object) -> torch.Tensor:
    number = float(next(_numbers))
    ticket = _BLANK.new_full((1,), number)
    _by_number[number] = ticket.untyped_storage().owned = owned  # type: ignore[attr-defined]
    return ticket


def _redeem(op: str, ticket: torch.Tensor) -> Any:
    if (owned := _by_number.get(ticket.item())) is None:
        raise RuntimeError(
            f"{op}: what its compiled forward pass saved is gone, because a saved-tensor hook replaced a tensor that "
            "was already on the CPU. Have the hook return CPU tensors as they are; for save_on_cpu, pass "
            "pin_memory=False."
        )
    return owned


class _InGraph(NamedTuple):
    """Stands for one of an operator's tensors."""

    position: int
    strides: tuple[int, ...]

    def among(self, tensors: Tensors) -> torch.Tensor:
        return layouts.aligned(tensors[self.position], self.strides)


class _Hold(torch.autograd.Function):
    """Saves tensors as any autograd node does, so that hooks see them and a change in place is noticed."""

    @staticmethod
    def forward(ctx: Any, tensors: Slots, _: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return _BLANK.new_empty(0)


_hold: Any = super(torch.autograd.Function, _Hold).apply


class _Saved:
    def __init__(self, plan: Plan, backward: _call.Backward, slots: Slots, visible: Slots, kept: Sequence[int]) -> None:
        """`visible` are the tensors that the graph knows, of which it keeps those at the positions `kept`."""
        self._plan, self._backward = plan, backward
        positions = {id(tensor): position for position, tensor in enumerate(visible) if tensor is not None}
        self._in_graph: list[_InGraph | None] = []
        hidden = []
        for tensor in plan.kept(slots):
            position = positions.get(id(tensor))
            if position is not None and position in kept:
                self._in_graph.append(_InGraph(kept.index(position), tensor.stride()))
            else:  # A plan for other sizes than the traced ones may keep more.
                self._in_graph.append(None)
                hidden.append(tensor if position is None else layouts.copied(tensor, tensor.stride()))
        with torch.enable_grad():
            self._held = _hold(hidden, _NEEDS_GRADIENT)

    def backward(self, kept: Tensors, upstream: Tensors) -> list[torch.Tensor | None]:
        hidden = iter(self._held.grad_fn.saved_tensors)
        whole = tuple([place.among(kept) if place else next(hidden) for place in self._in_graph])
        return self._backward(self._plan, whole, tuple(upstream))


class _Done:
    """The outputs of a pass that has run."""

    def __init__(self, outputs: Tensors) -> None:
        self.outputs = outputs

    def take(self, tensors: Tensors) -> Tensors:
        return self.outputs


class _Repeatable(_Done):
    """A pass in a checkpointed region. It is taken once as it ran, and after that is run again from the same state."""

    def __init__(self, outputs: Tensors, request: Any, tensors: Tensors, finish: _Finish) -> None:
        super().__init__(outputs)
        (_, self._plan, self._backward), slots = request
        self._finish = finish
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        self._given = [
            _InGraph(positions[id(tensor)], tensor.stride()) if id(tensor) in positions else tensor
            for tensor in slots[: -len(self._plan.allocations)]
        ]
        # Scales move on, and what a pass records must count once.
        blocks = getattr(self._backward.func, "__self__", None)
        for slot, rule in blocks.repeats.items() if blocks else ():
            if rule in (_repeats.copied, _repeats.discarded):
                self._given[slot] = _copy_in_kind(slots[slot])

    def take(self, tensors: Tensors) -> Tensors:
        if first := self.outputs:
            self.outputs = ()
            return first
        visible: list[Any] = [None] * len(tensors)
        for source in self._given:
            if isinstance(source, _InGraph):
                visible[source.position] = source.among(tensors).detach()
        slots = self._plan.try_run([visible[t.position] if isinstance(t, _InGraph) else t for t in self._given])
        assert slots is not None, "a plan fits the tensors that it has run on"
        return self._finish(self._plan, self._backward, slots, visible)


def _copy_in_kind(tensor: torch.Tensor) -> torch.Tensor:
    """With the same alignment, which its plan is for."""
    offset = tensor.data_ptr() % layouts.ALIGNMENT // tensor.itemsize
    return tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape).copy_(tensor.detach())


def _finish(outline: Outline, sizes: list[int], plan: Plan, backward: Any, slots: Slots, tensors: Tensors) -> Tensors:
    """The outputs, and the ticket for the backward pass."""
    outputs = running.as_declared(outline, running.outputs_of(plan, slots), sizes)
    kept = running.differentiation_of(outline).kept
    return [*outputs, _issue(_Saved(plan, backward, slots, (*tensors, *outputs), kept))]


def start_forward(
    outline_text: str,
    handle: torch.Tensor,
    tensors: list[torch.Tensor],
    numbers: list[int],
    sizes: list[int],
    repeatable: bool,
) -> torch.Tensor:
    """Runs the pass. Its ticket is for the outputs, and then for another if there is a backward pass."""
    outline = running.read(outline_text)
    if outline.differentiation is None:
        outputs = running.run_pass(outline_text, handle, tensors, numbers)
        return _issue(_Done(running.as_declared(outline, outputs, sizes)))
    requests = []

    def note(request: Any, *leaves: torch.Tensor) -> Slots:
        requests.append(request)
        return ()

    # Passes that a quantizer runs within this one have no gradients, and so make no node.
    _call.nodes.make = note
    try:
        running.run_pass(outline_text, handle, tensors, numbers, outline.differentiation.wanted)
    finally:
        del _call.nodes.make
    (request,) = requests
    (_, plan, backward), slots = request
    finish = functools.partial(_finish, outline, sizes)
    first = finish(plan, backward, slots, tensors)
    return _issue(_Repeatable(first, request, tensors, finish) if repeatable else _Done(first))


def start_backward(
    outline_text: str, ticket: torch.Tensor, kept: Tensors, upstream: Tensors, sizes: list[int]
) -> torch.Tensor:
    """Runs the pass. Its ticket is for the gradients."""
    outline = running.read(outline_text)
    if running.differentiation_of(outline).outlives_backward:
        kept, upstream = ([layouts.copied(tensor, tensor.stride()) for tensor in group] for group in (kept, upstream))
    found = _redeem(outline.op, ticket).backward(kept, upstream)
    return _issue(_Done(running.gradients_as_declared(outline, found, sizes, upstream[0].device)))


def take(outline_text: str, ticket: torch.Tensor, tensors: Tensors, *_: object) -> Tensors:
    """`tensors` are those of the forward pass, if it may have to run again."""
    done: _Done = _redeem(running.read(outline_text).op, ticket)
    return done.take(tensors)
