"""Finds or makes the native plan for a pass, allocates what it asks for, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi

from narrowgauge import _native, _specs

# The binding raises this kind, which would otherwise arrive as a RuntimeError.
tvm_ffi.register_error("NotImplementedError", NotImplementedError)

# Lengths that change every step would otherwise fill memory with plans.
_MOST_KEYS = 2048

# A pass's tensors, in the order of its slots. Arenas of no bytes are None.
Slots = list[Any]


class Plan:
    """What src/bindings/plans.cpp says of a pass."""

    def __init__(self, fields: Any, first_output: int, device: torch.device) -> None:
        *outputs, (_, (saved_bytes,)), (_, (workspace_bytes,)) = fields["allocations"]
        self._outputs = [(tuple(shape), getattr(torch, str(dtype))) for dtype, shape in outputs]
        self._arenas = saved_bytes, workspace_bytes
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
        device = self._device
        slots: Slots = [*given]
        for shape, dtype in self._outputs:
            slots.append(torch.empty(shape, dtype=dtype, device=device))
        for size in self._arenas:
            slots.append(torch.empty(size, dtype=torch.uint8, device=device) if size else None)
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

        def make() -> Plan:
            fields = self._plan_follower(_specs.as_fields(spec), arguments.checked_names(), *arguments.tensors)
            return Plan(fields, len(given), self._device)

        return _run_first_that_fits(self._followers.setdefault(spec, []), given, make, arguments)


class Arguments:
    """The tensors of one pass, gathered while it is described."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.tensors: list[torch.Tensor] = []
        self._names: list[str] = []

    def add(self, name: str, tensor: torch.Tensor) -> _specs.Slot:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{self.op}: {name} is of type {type(tensor).__name__}. Pass a torch.Tensor.")
        self._names.append(name)
        self.tensors.append(tensor.resolve_neg() if tensor.is_neg() else tensor)  # DLPack drops a lazy sign.
        return len(self._names) - 1

    def add_optional(self, name: str, tensor: torch.Tensor | None) -> _specs.Slot | None:
        return None if tensor is None else self.add(name, tensor)

    def checked_names(self) -> list[str]:
        """The tensors' names, once it is known that DLPack can carry each."""
        for name, tensor in zip(self._names, self.tensors, strict=True):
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

    def run(self, spec: tuple[Any, ...], differentiated: tuple[bool, ...] = ()) -> tuple[Plan, Slots]:
        """Runs a forward pass. `differentiated` says which tensors want gradients."""
        tensors = self.tensors

        def make() -> Plan:
            fields = _native.plan_pass(self.op, _specs.as_fields(spec), self.checked_names(), differentiated, *tensors)
            return Plan(fields, len(tensors), tensors[0].device)

        try:
            key = (self.op, spec, differentiated, *[tensor.shape for tensor in tensors])
            plans = _native.plans.get(key)
        except (RuntimeError, TypeError):
            self.checked_names()  # A nested tensor has no plain shape.
            raise
        if plans is None:
            if len(_native.plans) >= _MOST_KEYS:
                _native.plans.pop(next(iter(_native.plans)), None)
            plans = _native.plans[key] = []
        return _run_first_that_fits(plans, tensors, make, self)


def _run_first_that_fits(
    plans: list[Plan], given: Sequence[Any], make: Callable[[], Plan], arguments: Arguments
) -> tuple[Plan, Slots]:
    try:
        for plan in plans:
            if (slots := plan.try_run(given)) is not None:
                return plan, slots
    except (BufferError, RuntimeError):
        arguments.checked_names()  # It names the tensor, if DLPack refused one.
        raise
    plan = make()
    plans.insert(0, plan)
    slots = plan.try_run(given)
    assert slots is not None, "a plan fits the tensors that it was made for"
    return plan, slots
