"""Delayed scaling's state, and when it is updated."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch

from narrowgauge import _arguments, _native, _specs
from narrowgauge.recipe import DelayedScaling
from narrowgauge.torch import _recorder
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Description

if TYPE_CHECKING:
    from narrowgauge.torch._autocast import Mode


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


@not_compiled
def update(pending: Pending, forward: bool) -> None:
    """Updates the states, in one launch for each recipe and device."""
    launches, by_callbacks = _describe_update(forward, _native.generation, *pending.items())
    for description in launches:
        description.run(description.gather())
    for state, recipe in by_callbacks:
        _update_by_callbacks(state, recipe, recipe.fp8_format.value[0 if forward else 1])


@functools.lru_cache(maxsize=256)
def _describe_update(
    forward: bool, generation: int, *pending: Any
) -> tuple[list[Description], list[tuple[ScalingState, DelayedScaling]]]:
    groups: dict[tuple[DelayedScaling, torch.device], list[ScalingState]] = {}
    by_callbacks = []
    for reference, mode in pending:
        state, recipe = reference(), mode.delayed
        if state is None:
            continue
        if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
            by_callbacks.append((state, recipe))
        else:
            groups.setdefault((recipe, state.scale.device), []).append(state)
    launches = []
    for (recipe, _), states in groups.items():
        launches.append(description := Description("DelayedScaling"))
        described = tuple(state.describe(description) for state in states)
        most_recent = recipe.amax_compute_algo == "most_recent"
        description.spec = _specs.ScaleUpdatePass(described, recipe._dtype(forward), float(recipe.margin), most_recent)
    return launches, by_callbacks


@torch.no_grad()
def _update_by_callbacks(state: ScalingState, recipe: DelayedScaling, fp8_max: float) -> None:
    """The user's functions take and return PyTorch tensors, so the steps between them are PyTorch's too."""
    history, choose = state.amax_history, recipe.amax_compute_algo
    amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
    if getattr(amax, "shape", None) != state.scale.shape:
        raise ValueError(
            f"DelayedScaling: amax_compute_algo returned {_arguments.show(amax)}. Return one amax for each "
            f"column of the history, a tensor of shape {list(state.scale.shape)}."
        )
    if recipe.scaling_factor_compute_algo is not None:
        scale = recipe.scaling_factor_compute_algo(amax, state.scale, fp8_max, recipe)
    else:
        scale = (fp8_max / amax / 2**recipe.margin).clamp(max=torch.finfo(torch.float32).max)
        scale = torch.where((amax > 0) & amax.isfinite(), scale, state.scale)
    state.scale.copy_(scale)
    history.copy_(history.roll(-1, 0))
    history[0] = 0


_by_backward_run: dict[int, Pending] = {}


def after_backward(states: Pending, ends_region: bool) -> None:
    """Gradients' scales are updated after their region's first pass, or else when `backward()` ends."""
    if recorder := _recorder.current.recorder:
        return recorder.defer_update(states)
    run = torch._C._current_graph_task_id()
    pending = _by_backward_run.get(run)
    if ends_region and not pending:
        return update(states, False)
    if pending is None:
        pending = _by_backward_run[run] = {}
        torch.autograd.Variable._execution_engine.queue_callback(lambda: update(_by_backward_run.pop(run), False))
    pending.update(states)
    if ends_region:
        update(pending, False)
        pending.clear()
