"""Delayed scaling's state, and when it is updated."""

import functools
import weakref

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
        self._recipes: dict[weakref.ref[ScalingState], DelayedScaling] = {}

    def add(self, state: ScalingState, recipe: DelayedScaling) -> None:
        self._recipes[weakref.ref(state)] = recipe

    @not_compiled
    def flush(self) -> None:
        """Updates them all, in one launch for each recipe and device."""
        groups: dict[tuple[int, int], tuple[DelayedScaling, Arguments]] = {}
        pending, self._recipes = self._recipes, {}
        for reference, recipe in pending.items():
            if (state := reference()) is None:
                continue
            if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
                _update_by_callbacks(state, recipe, recipe.fp8_format.value[0 if self._forward else 1])
                continue
            key = id(recipe), state.scale.get_device()
            _, arguments = groups.get(key) or groups.setdefault(key, (recipe, Arguments("DelayedScaling")))
            state.describe(arguments)
        for recipe, arguments in groups.values():
            count, most_recent = len(arguments.tensors) // 2, recipe.amax_compute_algo == "most_recent"
            arguments.run(_update_pass(count, recipe._dtype(self._forward), recipe.margin, most_recent))


@functools.lru_cache
def _update_pass(states: int, dtype: str, margin: float, most_recent: bool) -> _specs.ScaleUpdatePass:
    described = tuple(_specs.ScaleState(2 * index, 2 * index + 1) for index in range(states))
    return _specs.ScaleUpdatePass(described, dtype, float(margin), most_recent)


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


def backward_updates(flushed_at_once: bool) -> PendingUpdates:
    """Those of the `backward()` that is running. Whatever is still pending when it ends is flushed then."""
    run = torch._C._current_graph_task_id()
    if run not in _by_backward_run:
        if flushed_at_once:
            return PendingUpdates(forward=False)
        _by_backward_run[run] = PendingUpdates(forward=False)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _by_backward_run.pop(run).flush())
    return _by_backward_run[run]
