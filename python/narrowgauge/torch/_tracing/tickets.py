"""What a forward operator leaves for a backward one.

Only a plan knows how much a pass saves, and no formula gives that from symbolic sizes. So the graph carries a ticket,
a small tensor on the host that owns the saved arena and the rest. Those of the graph's own tensors that backward reads
are not behind it: the compiler would not know that they are in use, and would recycle their memory.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge._specs.outline import Differentiation, Gradient, Outline
from narrowgauge.torch import _call, _repeats
from narrowgauge.torch._plans import Plan, Slots
from narrowgauge.torch._tracing import layouts, running

Tensors = Sequence[torch.Tensor]

# Tickets are large floats, so that tools which compare the outputs of two runs find them close.
_numbers = itertools.count(1 << 52)
_by_number: weakref.WeakValueDictionary[float, Any] = weakref.WeakValueDictionary()
with torch.inference_mode(False):
    _NEEDS_GRADIENT = torch.empty(0, device="cpu", requires_grad=True)


def blank() -> torch.Tensor:
    return torch.empty(1, dtype=torch.float64, device="cpu")


def _issue(owned: object) -> torch.Tensor:
    number = float(next(_numbers))
    ticket = blank().fill_(number)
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
        return blank()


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
            if position in kept:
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


class _Repeatable:
    """A pass in a checkpointed region. It is taken once as it ran, and after that is run again from the same state."""

    def __init__(self, plan: Plan, backward: Any, given: Slots, tensors: Tensors, first: Slots) -> None:
        self._plan, self._backward = plan, backward
        self._first: Slots | None = first
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        self._given = [
            _InGraph(positions[id(tensor)], tensor.stride()) if id(tensor) in positions else tensor for tensor in given
        ]
        # Scales move on, and what a pass records must count once.
        for slot, rule in getattr(getattr(backward.func, "__self__", None), "repeats", {}).items():
            if rule in (_repeats.copied, _repeats.discarded):
                self._given[slot] = _copy_in_kind(given[slot])

    def take(self, outline: Outline, kept: Sequence[int], tensors: Tensors, sizes: list[int]) -> list[torch.Tensor]:
        if (first := self._first) is not None:
            self._first = None
            return [*first]
        plan, given = self._plan, []
        visible: list[Any] = [None] * len(tensors)
        for source in self._given:
            if isinstance(source, _InGraph):
                visible[source.position] = source.among(tensors).detach()
            given.append(visible[source.position] if isinstance(source, _InGraph) else source)
        slots = plan.try_run(given)
        assert slots is not None, "a plan fits the tensors that it has run on"
        outputs = running.as_declared(
            outline, plan.results(slots) + (plan.reports(slots) if plan.reports else ()), sizes
        )
        return [*outputs, _issue(_Saved(plan, self._backward, slots, (*visible, *outputs), kept))]


def _copy_in_kind(tensor: torch.Tensor) -> torch.Tensor:
    """With the same alignment, which its plan is for."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    return tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape).copy_(tensor.detach())


def forward(
    outline_text: str,
    handle: torch.Tensor | None,
    tensors: list[torch.Tensor],
    numbers: list[int],
    sizes: list[int],
    repeatable: bool,
) -> list[torch.Tensor]:
    """The outputs, and a ticket if there is a backward pass. A `repeatable` pass gives only a ticket for `take`."""
    outline = running.read(outline_text)
    if outline.differentiation is None:
        return running.as_declared(outline, running.run_pass(outline_text, handle, tensors, numbers), sizes)
    requests = []

    def note(request: Any, *leaves: torch.Tensor) -> Slots:
        requests.append(request)
        (_, plan, _), slots = request
        return plan.results(slots)  # type: ignore[no-any-return]

    # Passes that a quantizer runs within this one have no gradients, and so make no node.
    _call.nodes.make = note
    try:
        outputs = running.as_declared(outline, running.run_pass(outline_text, handle, tensors, numbers), sizes)
    finally:
        del _call.nodes.make
    (((_, plan, backward), slots),) = requests
    ticket = _issue(_Saved(plan, backward, slots, (*tensors, *outputs), outline.differentiation.kept))
    if not repeatable:
        return [*outputs, ticket]
    given = slots[: len(slots) - len(plan._allocations)]
    return [_issue(_Repeatable(plan, backward, given, tensors, (*outputs, ticket)))]


def take(outline_text: str, ticket: torch.Tensor, tensors: Tensors, sizes: list[int]) -> list[torch.Tensor]:
    outline = running.read(outline_text)
    assert outline.differentiation is not None, "only a pass that has a backward one is repeated"
    repeatable: _Repeatable = _redeem(outline.op, ticket)
    return repeatable.take(outline, outline.differentiation.kept, tensors, sizes)


def backward(
    outline_text: str, ticket: torch.Tensor, kept: Tensors, upstream: Tensors, sizes: list[int]
) -> list[torch.Tensor]:
    outline = running.read(outline_text)
    declared = outline.differentiation
    assert declared is not None, "a ticket comes from a pass that has a backward one"
    if declared.outlives_backward:
        kept, upstream = ([layouts.copied(tensor, tensor.stride()) for tensor in group] for group in (kept, upstream))
    found = _redeem(outline.op, ticket).backward(kept, upstream)
    return declared_gradients(outline.op, declared, dict(zip(declared.wanted, found, strict=True)), sizes)


def declared_gradients(
    op: str, declared: Differentiation, found: dict[int, torch.Tensor | None], sizes: list[int]
) -> list[torch.Tensor]:
    shapes = layouts.shapes_of([gradient.layout for gradient in declared.gradients], sizes)
    gradients = [_whole(gradient, shape, found) for gradient, shape in zip(declared.gradients, shapes, strict=True)]
    if any(gradient is not None for gradient in found.values()):
        raise RuntimeError(
            f"{op}: a weight has been given grad_added_to_main_grad since its graph was compiled. Set that before "
            "the first call, or call torch.compiler.reset()."
        )
    return gradients


def _whole(gradient: Gradient, shape: layouts.Shape, found: dict[int, torch.Tensor | None]) -> torch.Tensor:
    """Takes its parts out of `found`. An operator's outputs may not share memory, so the graph does the cutting."""
    pieces = [found.pop(part.tensor) for part in gradient.parts]
    first = pieces[0]
    if gradient.shape is None and first is not None:
        return layouts.conformed(first, gradient.layout)
    if first is not None and first.is_contiguous() and gradient.layout.order is None:
        whole = first.new_empty(0).set_(first.untyped_storage())
        if whole.numel() == shape[0] * first.stride(0) and all(
            piece is not None
            and piece.data_ptr() == whole.data_ptr() + part.first_row * first.stride(0) * first.itemsize
            for part, piece in zip(gradient.parts, pieces, strict=True)
        ):
            return whole.view(shape)
    whole = layouts.empty(gradient.layout, shape, gradient.device).zero_()
    for part, piece in zip(gradient.parts, pieces, strict=True):
        if piece is not None:
            whole.narrow(0, part.first_row, part.rows).copy_(piece)
    return whole
