"""Delayed scaling's state, and when it is updated."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import torch

from narrowgauge import _delayed_scaling, _native, _specs
from narrowgauge.recipe import DelayedScaling
from narrowgauge.torch import _recorder
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Description

if TYPE_CHECKING:
    from narrowgauge.torch._autocast import Mode


class ScalingState:
    """One direction of one module: `scale` is [slots], and `amax_history` is [length, slots]."""

    def __new__(cls, *_: object, **__: object) -> Self:
        # Descriptions keep the dictionary. If it is the one that the object came with, early releases of Python 3.13
        # clear its tensors when they collect the object.
        state = super().__new__(cls)
        state.__dict__ = {}
        return state

    def __init__(self, scale: torch.Tensor, amax_history: torch.Tensor) -> None:
        self.scale = scale
        self.amax_history = amax_history

    def fit(self, length: int, device: torch.device) -> None:
        """Moves the state to `device`, and cuts the history or pads it with zeros."""
        history = self.amax_history
        if history.shape[0] == length and history.device == device:
            return
        _native.outdate_descriptions()
        with torch.inference_mode(False):
            self.scale = self.scale.to(device)
            self.amax_history = torch.zeros(length, history.shape[1], dtype=torch.float32, device=device)
            self.amax_history[: history.shape[0]] = history[:length]

    def describe(self, description: Description) -> _specs.ScaleState:
        return _specs.ScaleState(
            *(description.add_held(f"fp8_meta's {name}", vars(self), name) for name in ("scale", "amax_history"))
        )


# The states that have recorded an amax since their last update, which would not change any other, and the mode
# that each last ran in.
Pending = dict[weakref.ref[ScalingState], "Mode"]


Due = tuple[ScalingState, DelayedScaling]


class Update:
    """Of states in one direction, in one launch for each recipe and device.

    A recipe's callbacks move even a history that has no new amax. With `skips_idle`, they are not shown those.
    """

    def __init__(self, due: Iterable[Due], forward: bool, skips_idle: bool = False) -> None:
        self._forward, self._skips_idle = forward, skips_idle
        self._launches: list[Description] = []
        self._by_callbacks: list[Due] = []
        groups: dict[tuple[DelayedScaling, torch.device], list[ScalingState]] = {}
        for state, recipe in due:
            if _delayed_scaling.has_callbacks(recipe):
                self._by_callbacks.append((state, recipe))
            else:
                groups.setdefault((recipe, state.scale.device), []).append(state)
        for (recipe, _), states in groups.items():
            self._launches.append(description := Description("DelayedScaling"))
            described = tuple(state.describe(description) for state in states)
            description.spec = _delayed_scaling.describe_update(described, recipe, forward)

    def run(self) -> None:
        for description in self._launches:
            description.run(description.gather())
        for state, recipe in self._by_callbacks:
            if self._skips_idle and not state.amax_history[0].any():
                continue
            with torch.no_grad():
                _delayed_scaling.update_by_callbacks(
                    state.scale, state.amax_history, recipe, self._forward, torch.where
                )


@not_compiled
def update(pending: Pending, forward: bool) -> None:
    """Those whose amax is reduced across ranks are left to _amax_reduction.py."""
    _describe_update(forward, _native.generation, *pending.items()).run()


@functools.lru_cache(maxsize=256)
def _describe_update(forward: bool, generation: int, *pending: Any) -> Update:
    due = [(reference(), mode.delayed) for reference, mode in pending if mode.amax_group is None]
    return Update([(state, recipe) for state, recipe in due if state is not None], forward)


class BackwardRun:
    """The states that one call of `backward()` has left to be updated. An exception drops it with that call."""

    def __init__(self) -> None:
        self.pending: Pending = {}

    def update(self) -> None:
        if pending := self.pending:
            self.pending = {}
            update(pending, False)


# By the number of the call, while it lasts.
_backward_runs: dict[int, weakref.ref[BackwardRun]] = {}


def backward_run() -> BackwardRun:
    """That of the innermost `backward()`, whose end updates it."""
    task = torch._C._current_graph_task_id()
    run = _backward_runs[task]() if task in _backward_runs else None
    if run is None:
        run = BackwardRun()
        _backward_runs[task] = weakref.ref(run, lambda _: _backward_runs.pop(task, None))
        torch.autograd.Variable._execution_engine.queue_callback(run.update)
    return run


def is_alone() -> bool:
    """Whether no earlier pass of this `backward()` has left an update, and no recorder wants it put off."""
    has_run = _backward_runs and torch._C._current_graph_task_id() in _backward_runs
    return not has_run and _recorder.current.recorder is None


def describe_closing_update(
    states: Pending, describe: Callable[[ScalingState], _specs.ScaleState]
) -> _specs.ScaleUpdatePass | None:
    """For a backward pass to update its own states, which saves a launch. None if one launch cannot do that."""
    recipe, *others = {mode.delayed for mode in states.values()}
    if others or recipe is None or _delayed_scaling.has_callbacks(recipe):
        return None
    described = tuple(describe(state) for reference in states if (state := reference()))
    return _delayed_scaling.describe_update(described, recipe, False)


def after_backward(states: Pending, ends_region: bool, run: BackwardRun | None = None) -> None:
    """Gradients' scales are updated after their region's first pass, or else when `backward()` ends."""
    if recorder := _recorder.current.recorder:
        return recorder.defer_update(states)
    if ends_region and run is None and is_alone():
        return update(states, False)
    run = run or backward_run()
    run.pending.update(states)
    if ends_region:
        run.update()
