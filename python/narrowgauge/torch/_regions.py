"""Finds the checkpointed regions that the running code is in, and gives each a tape for its passes' records.

PyTorch has no interface that tells a module that it will be run again, or which earlier run it is repeating. So this
looks at what a checkpoint leaves in sight:

- A reentrant one, PyTorch's or anyone's, is an `autograd.Function`. Its `ctx` is on the call stack in both runs.
- A non-reentrant one has saved-tensor hooks, which hold the object that stands for the region.
- One that runs its function again from elsewhere, such as a hook, has to declare both runs. Nothing then says which
  first run a second one repeats, so each module's are taken oldest first.

A tape belongs to that object and goes with it, so an exception or an abandoned graph leaves nothing behind.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled, is_grad_enabled
from torch.autograd.function import BackwardCFunction, Function
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_engine: Any = torch._C._autograd


def _inner_code(hooks: Any, name: str) -> CodeType | None:
    return next((code for code in hooks.__init__.__code__.co_consts if getattr(code, "co_name", "") == name), None)


_APPLY = getattr(Function.apply, "__code__", None)  # None in the releases that have it in C++.
_BACKWARD = BackwardCFunction.apply.__code__
_BOXED_BACKWARD = getattr(BackwardCFunction, "apply_boxed", BackwardCFunction.apply).__code__
_FIRST_PACK = _inner_code(torch_checkpoint._checkpoint_hook, "pack_hook")
_UNPACK = _inner_code(torch_checkpoint._checkpoint_hook, "unpack_hook")
_SECOND_PACK = _inner_code(torch_checkpoint._recomputation_hook, "pack_hook")
_SELECTING = torch_checkpoint._CachingTorchDispatchMode, torch_checkpoint._CachedTorchDispatchMode
_TAPE = "_narrowgauge_tape"


class Tape:
    """What a region's first run has left for later ones: under each key, a list in the order of the calls."""

    def __init__(self) -> None:
        self._records: dict[Hashable, list[Any]] = {}
        self._taken: Counter[Hashable] = Counter()
        self._run: object = None

    def add(self, key: Hashable, record: Any) -> None:
        self._records.setdefault(key, []).append(record)

    def rewind_for(self, run: object) -> None:
        if run != self._run:
            self._run = run
            self._taken.clear()

    def upcoming(self, key: Hashable) -> list[Any]:
        """The records that are yet to be taken: those under `key`, and then all."""
        return [record for each in (key, *self._records) for record in self._records.get(each, [])[self._taken[each] :]]

    def has(self, key: Hashable) -> bool:
        return self._taken[key] < len(self._records.get(key, ()))

    def take(self, key: Hashable, is_last_run: bool) -> Any:
        records, index = self._records.get(key, []), self._taken[key]
        if index == len(records):
            return None
        self._taken[key] += 1
        record = records[index]
        if is_last_run:  # A ctx lives as long as its outputs, and a record may hold a cached weight.
            records[index] = None
        return record


class _Declared(threading.local):
    is_second_run: bool | None = None  # None outside `declared`.


_declared = _Declared()
_awaiting: weakref.WeakKeyDictionary[Tape, None] = weakref.WeakKeyDictionary()  # Declared first runs', oldest first.


@contextlib.contextmanager
def declared(is_second_run: bool) -> Iterator[None]:
    """Around a run of a region whose first run is inside an `autograd.Function`, and whose second may be anywhere."""
    outer, _declared.is_second_run = _declared.is_second_run, is_second_run
    try:
        if not is_second_run and (place := find()) and place.innermost_function is not None:
            _awaiting[place.innermost_function] = None
        yield
    finally:
        _declared.is_second_run = outer


class Place:
    """Where the running code is: within some regions' first runs, which may be within one region's later run."""

    def __init__(self, in_function: bool, in_backward: bool) -> None:
        self.phase = in_function, in_backward
        self.first_runs: list[Tape] = []
        self.innermost_function: Tape | None = None  # The one of those that is the nearest `autograd.Function`'s.
        self.repeated: Tape | None = None
        self.repeats_reentrantly = False
        self.defers_gradients = False  # A reentrant checkpoint has turned them off until its second run.

    def take(self, key: Hashable) -> Any:
        """The next record of the run that is being repeated, if there is one."""
        if _declared.is_second_run and not (self.repeated and self.repeated.has(key)):
            tape = next((tape for tape in _awaiting if tape.has(key)), None)
            return tape.take(key, True) if tape else None
        if self.repeated is None:
            return None
        return self.repeated.take(key, self.repeats_reentrantly and not _engine._get_current_graph_task_keep_graph())

    def leave(self, key: Hashable, record: Any) -> None:
        for tape in self.first_runs:
            tape.add(key, record)

    def _read_stack(self) -> None:
        callee = frame = sys._getframe()
        while frame.f_back is not None:
            callee, frame = frame, frame.f_back
            code = frame.f_code
            is_forward = code is _APPLY if _APPLY else _is_forward(callee.f_code)
            # One forward may call another, such as its base class's, with the same ctx.
            if is_forward and (ctx := _context_of(callee)) is not None and _tape_of(ctx) not in self.first_runs:
                self.first_runs.append(_tape_of(ctx))
                self.innermost_function = self.innermost_function or self.first_runs[-1]
                self.defers_gradients |= bool(ctx.next_functions)
            if code is _BACKWARD or code is _BOXED_BACKWARD:
                self.repeats_reentrantly = True
                return self._repeat(frame.f_locals["self"], _current_graph_task_id())
            if code is _UNPACK:
                return self._repeat(frame.f_locals["frame"], frame.f_locals["gid"])

    def _repeat(self, region: Any, run: object) -> None:
        self.repeated = vars(region).get(_TAPE)
        if self.repeated is not None:
            self.repeated.rewind_for(run)


def find() -> Place | None:
    """None, at next to no cost, if there can be no region and there are no saved-tensor hooks."""
    in_backward = _current_graph_task_id() != -1
    # `Function.apply` turns both kinds of gradient off, which no_grad does not.
    in_function = not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if not (in_backward or in_function or _engine._top_saved_tensors_default_hooks(False)):
        return None
    place, reads_stack = Place(in_function, in_backward), in_function or in_backward
    for pack in _pack_hooks():
        code = getattr(pack, "__code__", None)
        if code is _FIRST_PACK and code is not None:
            place.first_runs.append(_tape_of(pack.__closure__[code.co_freevars.index("frame")].cell_contents))
        elif getattr(getattr(pack, "__wrapped__", pack), "__code__", None) is _SECOND_PACK:
            reads_stack = True
            break
    if reads_stack:
        place._read_stack()
    return place


def phase() -> Literal["first", "later"] | None:
    """Which run of a region the running code is in, if any."""
    if _declared.is_second_run is not None:
        return "later" if _declared.is_second_run else "first"
    place = find()
    return None if place is None else "later" if place.repeated else "first" if place.first_runs else None


def trains() -> bool:
    """Whether the running code is to be differentiated, now or in a second run, and is not itself that run."""
    place = find()
    if place is None:
        return is_grad_enabled()
    return place.repeated is None and (is_grad_enabled() or place.defers_gradients)


def outside_selection(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Hides a function's operators from a selective checkpoint, which wants the same ones in both runs.

    A pass's two runs allocate different things, and neither computes anything that the checkpoint could keep.
    """

    @functools.wraps(function)
    def hidden(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not (torch._C._len_torch_dispatch_stack() and isinstance(_get_current_dispatch_mode(), _SELECTING)):
            return function(*args, **kwargs)
        with _pop_mode_temporarily():
            return hidden(*args, **kwargs)

    return hidden


def _pack_hooks() -> Iterator[Any]:
    """From the innermost outwards. PyTorch shows only the top of their stack."""
    pairs = []
    while pair := _engine._top_saved_tensors_default_hooks(False):
        pairs.append(pair)
        _engine._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        _engine._push_saved_tensors_default_hooks(*pair)
    return (pack for pack, _ in pairs)


@functools.lru_cache(maxsize=4096)
def _is_forward(code: CodeType) -> bool:
    """Whether it is some Function's `forward`. Reading every frame's variables instead would keep them alive."""
    classes = [Function]
    for each in classes:
        classes += each.__subclasses__()
    return any(getattr(inspect.unwrap(each.forward), "__code__", None) == code for each in classes)


def _context_of(forward: FrameType) -> Any:
    """The first argument of a `Function.forward`, or of a decorator around it, if that is a ctx."""
    first = next((forward.f_locals.get(name) for name in forward.f_code.co_varnames), None)
    if isinstance(first, tuple) and first:
        first = first[0]
    is_compiled_graph = hasattr(getattr(first, "_forward_cls", None), "_aot_id")
    return first if isinstance(first, BackwardCFunction) and not is_compiled_graph else None


def _tape_of(region: Any) -> Tape:
    if _TAPE not in vars(region):
        setattr(region, _TAPE, Tape())
    tape: Tape = vars(region)[_TAPE]
    return tape
