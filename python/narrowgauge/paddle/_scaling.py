"""Delayed scaling's state, its update, and the reduction of amax across ranks."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle

from narrowgauge import _delayed_scaling, _specs
from narrowgauge.paddle._plans import Description
from narrowgauge.paddle._settings import without_amp
from narrowgauge.recipe import DelayedScaling

_serials = itertools.count()


class ScalingState:
    """One direction of one layer: `scale` is [slots], and `amax_history` is [length, slots].

    They are no buffers of the layer, since Paddle casts those along with its parameters.
    """

    def __init__(self, slots: int) -> None:
        self.scale = paddle.ones([slots], paddle.float32)
        self.amax_history = paddle.zeros([1, slots], paddle.float32)
        self.serial = next(_serials)

    def fit(self, length: int, place: Any) -> None:
        """Moves the state to `place`, and cuts the history or pads it with zeros."""
        history = self.amax_history
        if history.shape[0] == length and history.place == place == self.scale.place:
            return
        with without_amp():
            self.scale = self.scale.to(place)
            self.amax_history = paddle.zeros([length, history.shape[1]], paddle.float32, device=place)
            self.amax_history[: history.shape[0]] = history[:length].to(place)

    def describe(self, description: Description) -> _specs.ScaleState:
        return describe(description, self.scale, self.amax_history)


def describe(description: Description, scale: paddle.Tensor, history: paddle.Tensor) -> _specs.ScaleState:
    return _specs.ScaleState(
        description.add("fp8_meta's scale", scale), description.add("fp8_meta's amax_history", history)
    )


class Rule(NamedTuple):
    recipe: DelayedScaling
    group: Any  # Across which amax is reduced. None is all ranks.


# The states that have recorded an amax since their last update.
Pending = dict[ScalingState, Rule]


def update(pending: Pending, forward: bool) -> None:
    """Updates the states, with one collective and one launch for each rule and device."""
    alike: dict[tuple[Rule, str], list[ScalingState]] = {}
    for state in sorted(pending, key=lambda state: state.serial):  # The same order on every rank.
        alike.setdefault((pending[state], str(state.scale.place)), []).append(state)
    with paddle.no_grad(), without_amp():
        for ((recipe, group), _), states in alike.items():
            if recipe.reduce_amax and paddle.distributed.is_initialized():
                _reduce_amax(states, group)
            if _delayed_scaling.has_callbacks(recipe):
                for state in states:
                    _delayed_scaling.update_by_callbacks(state.scale, state.amax_history, recipe, forward, paddle.where)
                continue
            description = Description("DelayedScaling")
            described = tuple(state.describe(description) for state in states)
            description.spec = _delayed_scaling.describe_update(described, recipe, forward)
            description.run(description.gather())


def nan_as_infinity(amax: paddle.Tensor) -> paddle.Tensor:
    """An overflow can leave a NaN amax. Infinity holds the scale just as it does, and is ordered."""
    return paddle.where(amax.isnan(), paddle.full_like(amax, float("inf")), amax)


def _reduce_amax(states: list[ScalingState], group: Any) -> None:
    if paddle.distributed.get_world_size(group) == 1:
        return
    amax = nan_as_infinity(paddle.concat([state.amax_history[0] for state in states]))
    paddle.distributed.all_reduce(amax, paddle.distributed.ReduceOp.MAX, group)
    for state, row in zip(states, paddle.split(amax, [len(state.scale) for state in states]), strict=True):
        state.amax_history[0] = row


@dataclass
class _Gradients(threading.local):
    """Their scales are updated when `backward()` ends."""

    pending: Pending = field(default_factory=dict)
    is_hooked: bool = False
    # Reentrant recomputation calls `backward()` within `backward()`, and Paddle runs its final hooks after each.
    inner_runs: int = 0

    def add(self, states: Pending) -> None:
        self.pending.update(states)
        self.hook()

    def hook(self) -> None:
        if not self.is_hooked:
            self.is_hooked = True
            paddle.base.core.eager._add_backward_final_hook(self._end)

    def expect_inner_run(self) -> None:
        """The caller calls `hook` again after it."""
        self.inner_runs += 1
        self.hook()

    def begin_step(self) -> None:
        """Forgets the inner runs of a `backward()` that failed."""
        if self.inner_runs and not paddle.base.core.eager._is_run_in_backward():
            self.inner_runs = 0

    def _end(self) -> None:
        self.is_hooked = False
        if self.inner_runs:
            self.inner_runs -= 1
        elif pending := self.pending:
            self.pending = {}
            update(pending, False)


gradients = _Gradients()
