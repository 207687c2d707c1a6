"""Asks the native planner what a pass returns and keeps. The tensors may be fake, since only their shapes are read."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from narrowgauge import _native, _specs
from narrowgauge._plans import next_power_of_two
from narrowgauge._specs import text
from narrowgauge._specs.outline import Arena, Differentiation, Fixed, Gradient, Layout, Number, Part, PowerOfTwo
from narrowgauge.torch._tracing import layouts, shapes
from narrowgauge.torch._tracing.shapes import Formula, Valuation
from narrowgauge.torch.tensor.formats import dtype_name


class Meta(NamedTuple):
    """All that planning reads of a tensor."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    device: torch.device

    def placeholder(self, value: Valuation = shapes.as_traced, device: torch.device | None = None) -> torch.Tensor:
        shape, strides = [*map(value, self.shape)], [*map(value, self.strides)]
        return layouts.placeholder(self.dtype, shape, strides, device or self.device)


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Tensors that are made within it are real, and no graph hears of them."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def with_integers(spec: Any, numbers: Sequence[int] = (), value: Valuation = int) -> Any:
    """The description with an integer for each stand-in and each symbol."""

    def resolved(part: Any) -> Any:
        if isinstance(part, PowerOfTwo):
            return part.least and next_power_of_two(part.least)
        if isinstance(part, Number):
            part = numbers[part.position]
        return value(part) if isinstance(part, torch.SymInt) else part

    return text.mapped(spec, resolved)


def without_symbols(spec: Any) -> tuple[Any, list[Any]]:
    """The description with a `Number` for each symbolic integer, and those integers."""
    numbers: list[Any] = []

    def numbered(part: Any) -> Any:
        if not isinstance(part, torch.SymInt):
            return part
        numbers.append(part)
        return Number(len(numbers) - 1)

    return text.mapped(spec, numbered), numbers


class Survey:
    """The plan of a pass at the traced sizes, and what follows from it. Use it `untraced`."""

    def __init__(
        self,
        op: str,
        names: Sequence[str],
        spec: Any,
        metas: Sequence[Meta],
        wanted: Collection[int] = (),
        numbers: Sequence[Any] = (),
    ) -> None:
        self.op, self._names, self._spec, self._metas = op, [*names], spec, metas
        self.wanted, self._numbers = wanted, numbers
        self._fields = fields = self._plan(shapes.as_traced, [slot in wanted for slot in range(len(metas))])
        self._outputs = [*fields["results"], *fields["reports"]]
        self.results = len(fields["results"])
        self.outputs = tuple(_layout(fields, output) for output in self._outputs)

    def _plan(self, value: Valuation, wanted: list[bool], device: torch.device | None = None) -> Any:
        spec = _specs.as_fields(with_integers(self._spec, self._numbers, value))
        tensors = [meta.placeholder(value, device) for meta in self._metas]
        return _native.plan_pass(self.op, spec, self._names, wanted, *tensors)

    def formulas(self, slots: Sequence[int], numbers: Sequence[Any]) -> list[Formula]:
        """For all the outputs' sizes, from the shapes of these slots and then the numbers."""
        rows = [*(self._metas[slot].shape for slot in slots), numbers]
        device: torch.device | None = torch.device("cpu")  # Its plans need no compilation.

        def sizes(value: Valuation) -> list[int] | None:
            try:
                return _sizes(self._plan(value, [], device))
            except (ValueError, NotImplementedError):
                return None

        is_static = not any(shapes.is_symbolic(size) for row in rows for size in row)
        if not is_static and sizes(shapes.as_traced) is None:
            device = None
        return shapes.formulas(rows, _sizes(self._fields), sizes)

    def differentiation(
        self, slots: Sequence[int], backward: Any, further: Sequence[Meta] = (), elsewhere: Sequence[int] = ()
    ) -> Differentiation:
        """For an operator whose tensors are these `slots`.

        `backward` describes that pass, which takes the incoming gradients and `further` tensors. It leaves the
        gradients of the slots `elsewhere` in other places.
        """
        fields, device = self._fields, self._metas[0].device
        # A pass's outputs follow its given slots, as an operator's follow its tensors.
        visible = [*slots, *(len(self._metas) + output for output in self._outputs)]
        kept = tuple(visible.index(slot) for slot in fields["kept_slots"] if slot in visible)
        wanted = tuple(position for position, slot in enumerate(slots) if slot in self.wanted)
        if fields["plan_follower"] is None:
            return Differentiation(wanted, kept, ())

        upstream = [meta_of(_allocation(fields, output))._replace(device=device) for output in fields["results"]]
        tensors = [meta.placeholder() for meta in (*upstream, *further)]
        follower = fields["plan_follower"](_specs.as_fields(backward), ["a gradient"] * len(tensors), *tensors)
        parts: dict[int, list[Part]] = {}
        for slot, output, first_row, rows in follower["gradients"]:
            if slot not in elsewhere:
                parts.setdefault(output, []).append(Part(slots.index(slot), first_row, rows))
        gradients = []
        for output, own in parts.items():
            stacked = tuple(follower["allocations"][output][1]) if own[0].rows >= 0 else None
            gradients.append(Gradient(_layout(follower, output), tuple(own), stacked))
        return Differentiation(wanted, kept, tuple(gradients))

    def with_arena(self, differentiation: Differentiation) -> Differentiation:
        """For a whole pass. It changes nothing if any size is symbolic, since no formula gives an arena's."""
        sizes = (size for meta in self._metas for size in (*meta.shape, *meta.strides))
        if any(shapes.is_symbolic(size) for size in (*sizes, *without_symbols(self._spec)[1])):
            return differentiation
        given = len(self._metas)
        visible = [*range(given), *(given + output for output in self._outputs)]
        kept = self._fields["kept_slots"]
        others = [slot for slot in kept if slot not in visible]
        arena = Arena((*map(_fixed, self._metas),), (*[fixed_of(self._fields, slot - given) for slot in others],))
        return differentiation._replace(kept=(*map([*visible, *others].index, kept),), arena=arena)


def _layout(fields: Any, output: int) -> Layout:
    dtype, shape, strides = fields["allocations"][output]
    return layouts.layout_of(str(dtype), shape, strides)


def _sizes(fields: Any) -> list[int]:
    return [size for output in (*fields["results"], *fields["reports"]) for size in fields["allocations"][output][1]]


def _fixed(meta: Meta) -> Fixed:
    return Fixed(dtype_name(meta.dtype), (*map(shapes.as_traced, meta.shape),), (*map(shapes.as_traced, meta.strides),))


def fixed_of(fields: Any, allocation: int) -> Fixed:
    return _fixed(meta_of(_allocation(fields, allocation)))


def _allocation(fields: Any, output: int) -> torch.Tensor:
    return layouts.empty(_layout(fields, output), tuple(fields["allocations"][output][1]), "meta")
