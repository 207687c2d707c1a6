"""Delayed scaling's state, and when it is updated."""

import weakref
from collections import defaultdict

import torch

from narrowgauge import _specs
from narrowgauge.recipe import DelayedScaling
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Arguments


class ScalingState:
    """One direction of one module: `scale` is [slots], and `amax_history` is [length, slots]."""

    def __init__(self, scale: torch.Tensor, amax_history: torch.Tensor) -> None:
        self.scale = scale
        self.amax_history = amax_history

    def fit(self, length: int, device: torch.device) -> None:
        """Moves the state to `device`, and cuts the history or pads it with zeros."""
        history = self.amax_history
        if history.shape[0] == length and history.device == device:
            return
        with torch.inference_mode(False):
            self.scale = self.scale.to(device)
            self.amax_history = torch.zeros(length, history.shape[1], dtype=torch.float32, device=device)
            self.amax_history[: history.shape[0]] = history[:length]

    def describe(self, arguments: Arguments) -> _specs.ScaleState:
        return _specs.ScaleState(
            arguments.add("fp8_meta's scale", self.scale), arguments.add("fp8_meta's amax_history", self.amax_history)
        )


class PendingUpdates:
    """The states that have recorded an amax since their last update. An update would not change any other."""

    def __init__(self, forward: bool = True) -> None:
        self._forward = forward
        self._recipes: weakref.WeakKeyDictionary[ScalingState, DelayedScaling] = weakref.WeakKeyDictionary()

    def add(self, state: ScalingState, recipe: DelayedScaling) -> None:
        self._recipes[state] = recipe

    @not_compiled
    def flush(self) -> None:
        """Updates them all, in one launch for each recipe and device."""
        if not self._recipes:
            return
        groups: dict[tuple[int, torch.device], list[tuple[ScalingState, DelayedScaling]]] = defaultdict(list)
        for state, recipe in self._recipes.items():
            groups[id(recipe), state.scale.device].append((state, recipe))
        self._recipes.clear()
        for group in groups.values():
            self._update([state for state, _ in group], group[0][1])

    def _update(self, states: list[ScalingState], recipe: DelayedScaling) -> None:
        if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
            for state in states:
                _update_by_callbacks(state, recipe, recipe.fp8_format.value[0 if self._forward else 1])
            return
        arguments = Arguments("DelayedScaling")
        described = tuple([state.describe(arguments) for state in states])
        most_recent = recipe.amax_compute_algo == "most_recent"
        arguments.run(
            _specs.ScaleUpdatePass(described, recipe._dtype(self._forward), float(recipe.margin), most_recent)
        )


@torch.no_grad()
def _update_by_callbacks(state: ScalingState, recipe: DelayedScaling, fp8_max: float) -> None:
    """The user's functions take and return PyTorch tensors, so the steps between them are PyTorch's too."""
    history, choose = state.amax_history, recipe.amax_compute_algo
    amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
    if recipe.scaling_factor_compute_algo is not None:
        scale = recipe.scaling_factor_compute_algo(amax, state.scale, fp8_max, recipe)
    else:
        scale = (fp8_max / amax / 2**recipe.margin).clamp(max=torch.finfo(torch.float32).max)
        scale = torch.where((amax > 0) & amax.isfinite(), scale, state.scale)
    state.scale.copy_(scale)
    history.copy_(history.roll(-1, 0))
    history[0] = 0


_by_backward_run: dict[int, PendingUpdates] = {}


def backward_updates() -> PendingUpdates:
    """Those of the `backward()` that is running. Whatever is still pending when it ends is flushed then."""
    run = torch._C._current_graph_task_id()
    if run not in _by_backward_run:
        _by_backward_run[run] = PendingUpdates(forward=False)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _by_backward_run.pop(run).flush())
    return _by_backward_run[run]
