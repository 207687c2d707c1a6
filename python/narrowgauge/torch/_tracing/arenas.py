"""Passes that have no state and no symbolic size. The graph holds all that they save, and can be captured."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgauge import _native, _specs
from narrowgauge._specs.outline import Fixed
from narrowgauge.torch import _call
from narrowgauge.torch._plans import Plan
from narrowgauge.torch._tracing import layouts, planning, running

Tensors = Sequence[torch.Tensor]


class _Planned(Plan):
    """The one plan of an outline."""

    def __init__(self, outline_text: str, numbers: Sequence[int], device: torch.device) -> None:
        outline: Any = planning.with_integers(running.read(outline_text), numbers)
        declared = outline.differentiation
        self.outline, self.given = outline, declared.arena.given
        tensors = [layouts.placeholder(getattr(torch, t.dtype), t.shape, t.strides, device) for t in self.given]
        wanted = [slot in declared.wanted for slot in range(len(tensors))]
        fields = _native.plan_pass(outline.op, _specs.as_fields(outline.work.spec), outline.names, wanted, *tensors)
        super().__init__(fields, len(tensors), device, declared.wanted)

        # The slots of the tensors that follow the outputs, and the strides of all that are kept.
        first_saved = len(tensors) + len(outline.outputs)
        kept = [*fields["kept_slots"]]
        self.saved = [slot for slot, position in zip(kept, declared.kept, strict=False) if position >= first_saved]
        layouts_by_slot = [
            *self.given,
            *[planning.fixed_of(fields, index) for index in range(len(fields["allocations"]))],
        ]
        self.strides = [layouts_by_slot[slot].strides for slot in kept]
        if (
            len(kept) != len(declared.kept)
            or (*[layouts_by_slot[slot] for slot in self.saved],) != declared.arena.saved
        ):
            raise RuntimeError(
                f"{outline.op}: its pass saves other tensors than when the graph was compiled, as it may after "
                "limit_device(). Call torch.compiler.reset()."
            )


def _planned(outline_text: str, numbers: Sequence[int], device: torch.device) -> _Planned:
    key = outline_text, device, *numbers
    if not (plans := _native.plans.get(key)):
        plans = _native.plans[key] = [_Planned(outline_text, numbers, device)]
    planned: _Planned = plans[0]
    return planned


def empty(fixed: Fixed, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(fixed.shape, fixed.strides, dtype=getattr(torch, fixed.dtype), device=device)


def run_forward(outline_text: str, tensors: Tensors, numbers: list[int], _: list[int]) -> list[torch.Tensor]:
    """The outputs, and then what else is saved."""
    device = tensors[0].device
    planned = _planned(outline_text, numbers, device)
    given = [layouts.aligned(tensor, fixed.strides) for tensor, fixed in zip(tensors, planned.given, strict=True)]
    if (slots := planned.try_run(given)) is None:
        raise ValueError(
            f"{planned.outline.op}: its tensors are not those that the graph was traced with. Trace again."
        )
    for observe in _call.observers:
        observe(planned)
    saved = [torch.empty(0, dtype=torch.uint8, device=device) if slots[s] is None else slots[s] for s in planned.saved]
    return [*running.outputs_of(planned, slots), *saved]


def run_backward(
    outline_text: str, kept: Tensors, upstream: Tensors, numbers: list[int], sizes: list[int]
) -> list[torch.Tensor]:
    device = upstream[0].device
    planned = _planned(outline_text, numbers, device)
    outline, kept = planned.outline, tuple(map(layouts.aligned, kept, planned.strides))
    found = _call.run_backward(outline.op, outline.work.backward, planned, kept, tuple(upstream))
    return running.gradients_as_declared(outline, found, sizes, device)
