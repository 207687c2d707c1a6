"""Finds or makes the native plan for a pass, allocates what it asks for, and runs it.

A front end derives its own `Plan`, `Inputs` and `Description`, and says in them how its tensors are made and checked.

A small layer's speed is set by this path, so what can be worked out once is: picking tensors out of a pass's
slots, for one, is left to `itemgetter`.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from operator import call, getitem, itemgetter
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar

from narrowgauge import _native, _specs
from narrowgauge._threads import unless_synchronizing

# Lengths that change every step would otherwise fill memory with plans.
_MOST_KEYS = 2048
_MOST_LAYOUTS = 16  # Of one set of shapes: a view of a growing buffer has new strides every step.
_TIME_TO_RECORD = 2

# A pass's tensors, in the order of its slots. Arenas of no bytes are None.
Slots = tuple[Any, ...]

# Returns a new tensor whose values are not set.
Allocator = Callable[[], Any]

Tensor = TypeVar("Tensor")

_raised = threading.local()  # Has the `error` of a `Callback`, until its pass has returned.


class Callback:
    """A function that a pass calls. Only a message can cross the native code, so an error waits for the caller."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> None:
        try:
            self.function(*arguments)
        except BaseException as error:
            _raised.error = error
            raise RuntimeError("A quantizer or a collective failed.") from error


class Allocation(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it is contiguous.


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def next_power_of_two(size: int) -> int:
    """The least that is not below `size`. Nearby sizes then share a plan or a buffer."""
    return 1 << max(size - 1, 0).bit_length()


def _picker(slots: Sequence[int]) -> Callable[[Slots], Slots]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1 or None) if slots else slice(0))


def _cuts(parts: list[tuple[int, int, int]], rows: int) -> tuple[list[int], list[tuple[int, int]]]:
    """Sizes that cut `rows` into each part (first row, rows, index) and the gaps, and each index with its piece."""
    sizes: list[int] = []
    takers = []
    for first, count, index in sorted(parts):
        if gap := first - sum(sizes):
            sizes.append(gap)
        takers.append((index, len(sizes)))
        sizes.append(count)
    return [*sizes, rows - sum(sizes)], takers


class Plan(Generic[Tensor]):
    """What src/bindings/plans.cpp says of a pass. `differentiated` are the forward slots that want gradients."""

    # Cuts a tensor's first axis into pieces of these sizes.
    _split: Callable[[Tensor, list[int]], Sequence[Tensor]]

    def __init__(self, fields: Any, given: int, device: Any, differentiated: tuple[int, ...]) -> None:
        self.device = device
        self.allocations = [
            Allocation(str(dtype), tuple(shape), None if strides is None else tuple(strides))
            for dtype, shape, strides in fields["allocations"]
        ]
        self._usual_allocators = self._make_allocators(self._allocator)
        self._run, self._record = fields["run"], fields["record"]
        self._record.release_gil = False
        self.differentiated = differentiated
        self.steps: int = fields["steps"]  # Its kernels and library calls.
        self.plan_follower = fields["plan_follower"]
        self.attention_backends = fields["attention_backends"]
        self.followers: dict[Any, list[Any]] = {}

        self.results = _picker([given + output for output in fields["results"]])
        self.weight_caches = _picker([given + output for output in fields["weight_caches"]])
        self.reports = _picker([given + output for output in fields["reports"]]) if fields["reports"] else None
        self.kept = _picker(list(fields["kept_slots"]))
        self.leaves = _picker(differentiated)
        places = {argument: (given + output, first, rows) for argument, output, first, rows in fields["gradients"]}
        self._gradients = _picker([places[slot][0] if slot in places else -1 for slot in differentiated])
        parts: dict[int, list[tuple[int, int, int]]] = {}
        for index, slot in enumerate(differentiated):
            if slot in places and places[slot][2] >= 0:
                parts.setdefault(places[slot][0], []).append((*places[slot][1:], index))
        self._parts = [
            (output, *_cuts(rows, self.allocations[output - given].shape[0])) for output, rows in parts.items()
        ]

    def _allocator(self, allocation: Allocation) -> Allocator:
        """For tensors on the plan's device."""
        raise NotImplementedError

    def _make_allocators(self, make: Callable[[Allocation], Allocator]) -> list[Allocator]:
        *outputs, saved, workspace = self.allocations
        return [*map(make, outputs), *[make(arena) if arena.shape[0] else NoneType for arena in (saved, workspace)]]

    def _allocators(self) -> list[Allocator]:
        """Those for the run that is about to begin."""
        return self._usual_allocators

    def try_run(self, given: Sequence[Any]) -> Slots | None:
        """Runs the pass, unless it was planned for other shapes, dtypes, strides, alignments or devices."""
        slots = (*given, *map(call, self._allocators()))
        try:
            outcome = self._run(*slots)
        except RuntimeError as error:
            raise vars(_raised).pop("error", error) from None
        if outcome == _TIME_TO_RECORD:
            self.record(slots)
        return slots if outcome else None

    def record(self, slots: Slots) -> bool:
        """Captures the CUDA graph that later runs on these addresses will launch."""
        return bool(unless_synchronizing(self._record, slots))

    def gradients(self, slots: Slots) -> list[Tensor | None]:
        """One for each of `differentiated`."""
        gradients = [*self._gradients((*slots, None))]
        for output, sizes, takers in self._parts:
            pieces = self._split(slots[output], sizes)
            for index, piece in takers:
                gradients[index] = pieces[piece]
        return gradients


class Inputs(Generic[Tensor]):
    """The tensors that a module is called with, and their names. They are the first slots of its pass."""

    __slots__ = "names", "op", "tensors"

    # Takes the op, the name and a caller's tensor. Returns one whose values are in memory, or raises TypeError.
    _plain: Callable[[str, str, Tensor], Tensor]

    def __init__(self, op: str, name: str, first: Tensor) -> None:
        self.op, self.names, self.tensors = op, [name], [self._plain(op, name, first)]

    def add(self, name: str, tensor: Tensor) -> _specs.Slot:
        self.tensors.append(self._plain(self.op, name, tensor))
        self.names.append(name)
        return len(self.names) - 1

    def add_optional(self, name: str, tensor: Tensor | None) -> _specs.Slot | None:
        return None if tensor is None else self.add(name, tensor)


AnyPlan = TypeVar("AnyPlan", bound=Plan[Any])


class Description(Generic[Tensor, AnyPlan]):
    """A pass, apart from its tensors, so that it can be run again and again.

    Its first slots are `inputs`, which each run is given. For the others it knows where to look.
    """

    _plan: Callable[[Any, int, Any, tuple[int, ...]], AnyPlan]  # The front end's class.
    _plain: Callable[[str, str, Tensor], Tensor]  # As that of `Inputs`.
    _device_of: Callable[[Tensor], Any]
    _shape_of: Callable[[Tensor], Any]  # It must be hashable.

    def __init__(self, op: str, inputs: Sequence[str] = ()) -> None:
        self.op = op
        self.spec: Any = None
        self._names = list(inputs)
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._last: tuple[Any, Any] = None, None  # The plan that ran last, after what it was chosen by.

    def add_held(self, name: str, holder: Any, key: Any) -> _specs.Slot:
        """Adds the tensor that is `holder[key]` whenever the pass runs."""
        self._names.append(name)
        self._holders.append(holder)
        self._keys.append(key)
        return len(self._names) - 1

    def add(self, name: str, tensor: Tensor) -> _specs.Slot:
        return self.add_held(name, (self._plain(self.op, name, tensor),), 0)

    def add_optional(self, name: str, tensor: Tensor | None) -> _specs.Slot | None:
        return None if tensor is None else self.add(name, tensor)

    def gather(self, inputs: Sequence[Any] = ()) -> Slots:
        return (*inputs, *map(getitem, self._holders, self._keys))

    def run(self, tensors: Slots, differentiable: bool = False) -> tuple[AnyPlan, Slots]:
        """Runs a forward pass."""
        try:
            wanted = [tensor.requires_grad for tensor in tensors] if differentiable else []
            choice = tensors[0].shape, wanted, _native.generation
            chosen_by, plan = self._last
            if choice == chosen_by and (slots := plan.try_run(tensors)):
                return plan, slots
            differentiated = tuple([slot for slot, wants in enumerate(wanted) if wants])
            plans = _plans_for((self._plan, self.op, self.spec, differentiated, *map(self._shape_of, tensors)))
            ran = _run_first_that_fits(plans, tensors)
        except (AttributeError, BufferError, RuntimeError, TypeError):
            self._check(tensors)
            raise
        if ran is None:
            self._check(tensors)
            fields = _native.plan_pass(self.op, _specs.as_fields(self.spec), self._names, wanted, *tensors)
            plan = self._plan(fields, len(tensors), self._device_of(tensors[0]), differentiated)
            ran = _run_new(plans, plan, tensors)
        self._last = choice, ran[0]
        return ran

    def run_after(self, earlier: AnyPlan, kept: Slots, tensors: Slots) -> tuple[AnyPlan, Slots]:
        """Runs the pass that follows `earlier`."""
        given = kept + tensors
        try:
            chosen_by, plan = self._last
            if chosen_by is earlier and (slots := plan.try_run(given)):
                return plan, slots
            plans = earlier.followers.setdefault(self.spec, [])
            ran = _run_first_that_fits(plans, given)
        except (BufferError, RuntimeError):
            self._check(tensors)
            raise
        if ran is None:
            self._check(tensors)
            fields = earlier.plan_follower(_specs.as_fields(self.spec), self._names, *tensors)
            ran = _run_new(plans, self._plan(fields, len(given), earlier.device, earlier.differentiated), given)
        self._last = earlier, ran[0]
        return ran

    def _check(self, tensors: Slots) -> None:
        """Names the first tensor that DLPack cannot carry, if there is one."""
        raise NotImplementedError


def _plans_for(key: Any) -> list[Any]:
    plans: list[Any] = _native.plans.setdefault(key, [])
    while len(_native.plans) > _MOST_KEYS:
        with contextlib.suppress(RuntimeError, StopIteration):  # Another thread changed it meanwhile.
            _native.plans.pop(next(iter(_native.plans)), None)
    return plans


def _run_first_that_fits(plans: list[AnyPlan], given: Slots) -> tuple[AnyPlan, Slots] | None:
    for plan in plans:
        if slots := plan.try_run(given):
            return plan, slots
    return None


def _run_new(plans: list[AnyPlan], plan: AnyPlan, given: Slots) -> tuple[AnyPlan, Slots]:
    plans.insert(0, plan)
    del plans[_MOST_LAYOUTS:]
    slots = plan.try_run(given)
    assert slots is not None, "a plan fits the tensors that it was made for"
    return plan, slots
