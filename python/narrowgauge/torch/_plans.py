"""Finds or makes the native plan for a pass, allocates what it asks for, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _native, _specs

# Lengths that change every step would otherwise fill memory with plans.
_MOST_KEYS = 2048

# A pass's tensors, in the order of its slots. Arenas of no bytes are None.
Slots = list[Any]


def _nothing(shape: object) -> None:
    return None


class Plan:
    """What src/bindings/plans.cpp says of a pass."""

    def __init__(self, fields: Any, first_output: int, device: torch.device) -> None:
        # `new_empty` on a tensor of the right kind is PyTorch's cheapest way to allocate.
        with torch.inference_mode(False):
            self._allocations: list[tuple[Callable[..., Any], tuple[int, ...]]] = [
                (torch.empty(0, dtype=getattr(torch, str(dtype)), device=device).new_empty, tuple(shape))
                for dtype, shape in fields["allocations"]
            ]
        for arena in (-2, -1):
            if self._allocations[arena][1] == (0,):
                self._allocations[arena] = _nothing, ()
        self._device = device
        self._run = fields["run"]
        self._plan_follower = fields["plan_follower"]
        self._followers: dict[Any, list[Plan]] = {}
        self.has_follower = self._plan_follower is not None
        self.results: list[int] = [first_output + output for output in fields["results"]]
        self.weight_caches: list[int] = [first_output + output for output in fields["weight_caches"]]
        self.kept: list[int] = list(fields["kept_slots"])
        self._gradients = [(argument, first_output + output, *rows) for argument, output, *rows in fields["gradients"]]

    def try_run(self, given: Sequence[Any]) -> Slots | None:
        """Runs the pass, unless it was planned for other dtypes, strides, alignments or devices."""
        slots: Slots = [*given]
        for allocate, shape in self._allocations:
            slots.append(allocate(shape))
        return slots if self._run(*slots) else None

    def gradients(self, slots: Slots) -> dict[int, torch.Tensor]:
        """The gradients that the pass computed, by the forward pass's slots."""
        return {
            argument: slots[slot] if rows < 0 else slots[slot].narrow(0, first, rows)
            for argument, slot, first, rows in self._gradients
        }

    def run_follower(
        self, spec: _specs.BackwardPass, kept: Sequence[Any], arguments: "Arguments"
    ) -> tuple["Plan", Slots]:
        given = [*kept, *arguments.tensors]
        plans = self._followers.setdefault(spec, [])
        if ran := _run_first_that_fits(plans, given, arguments):
            return ran
        fields = self._plan_follower(_specs.as_fields(spec), arguments.checked_names(), *arguments.tensors)
        return _run_new(plans, Plan(fields, len(given), self._device), given)


class Arguments:
    """The tensors of one pass, gathered while it is described."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.tensors: list[torch.Tensor] = []
        self._names: list[str] = []

    def add(self, name: str, tensor: torch.Tensor) -> _specs.Slot:
        self._names.append(name)
        self.tensors.append(tensor)
        return len(self._names) - 1

    def add_input(self, name: str, tensor: torch.Tensor) -> _specs.Slot:
        """For what a caller passes, which unlike a module's own tensors may be anything."""
        self._require_tensor(name, tensor)
        return self.add(name, tensor.resolve_neg() if tensor.is_neg() else tensor)  # DLPack drops a lazy sign.

    def _require_tensor(self, name: str, value: object) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self.op}: {name} is of type {type(value).__name__}. Pass a torch.Tensor.")

    def add_optional(self, name: str, tensor: torch.Tensor | None) -> _specs.Slot | None:
        return None if tensor is None else self.add(name, tensor)

    def checked_names(self) -> list[str]:
        """The tensors' names, once it is known that DLPack can carry each."""
        for name, tensor in zip(self._names, self.tensors, strict=True):
            self._require_tensor(name, tensor)
            if tensor.device.type not in ("cpu", "cuda"):
                remedy = (
                    "Call to_empty() and reset_parameters()"
                    if tensor.is_meta
                    else "Move it to the CPU or a CUDA device"
                )
                raise ValueError(f"{self.op}: {name} is on device {tensor.device}. {remedy}.")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise ValueError(f"{self.op}: {name} is sparse, nested or integer-quantized. Pass a dense tensor.")
        return self._names

    def run(self, spec: tuple[Any, ...], differentiated: tuple[_specs.Slot, ...] = ()) -> tuple[Plan, Slots]:
        """Runs a forward pass. `differentiated` lists the tensors that want gradients."""
        tensors = self.tensors
        try:
            key = (self.op, spec, differentiated, *[tensor.shape for tensor in tensors])
            plans = _native.plans.get(key)
        except (AttributeError, RuntimeError, TypeError):
            self.checked_names()  # A nested tensor has no plain shape.
            raise
        if plans is None:
            if len(_native.plans) >= _MOST_KEYS:
                _native.plans.pop(next(iter(_native.plans)), None)
            plans = _native.plans[key] = []
        if ran := _run_first_that_fits(plans, tensors, self):
            return ran
        wanted = [slot in differentiated for slot in range(len(tensors))]
        fields = _native.plan_pass(self.op, _specs.as_fields(spec), self.checked_names(), wanted, *tensors)
        return _run_new(plans, Plan(fields, len(tensors), tensors[0].device), tensors)


def _run_first_that_fits(plans: list[Plan], given: Sequence[Any], arguments: Arguments) -> tuple[Plan, Slots] | None:
    try:
        for plan in plans:
            if (slots := plan.try_run(given)) is not None:
                return plan, slots
    except (BufferError, RuntimeError):
        arguments.checked_names()  # It names the tensor, if DLPack refused one.
        raise
    return None


def _run_new(plans: list[Plan], plan: Plan, given: Sequence[Any]) -> tuple[Plan, Slots]:
    plans.insert(0, plan)
    slots = plan.try_run(given)
    assert slots is not None, "a plan fits the tensors that it was made for"
    return plan, slots
