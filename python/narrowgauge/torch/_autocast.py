"""The `autocast` context, and what it holds for the layers inside it."""

import threading
from contextlib import ContextDecorator
from dataclasses import dataclass, field

import torch

from narrowgauge import _paths, _specs
from narrowgauge._modes import PLAIN as PLAIN
from narrowgauge._modes import Mode as Mode
from narrowgauge._modes import checked_recipe, mode_of, with_attention
from narrowgauge.recipe import DelayedScaling, Recipe
from narrowgauge.torch import _amax_reduction, _queries, _regions, _scaling
from narrowgauge.torch._compiler import constant_in_graph, is_dynamo_compiling, only_inlined


@dataclass
class _Thread(threading.local):
    mode: Mode = PLAIN
    outer_modes: list[Mode] = field(default_factory=list)  # One for each open context.
    # True until the outermost region's first quantized pass that has a backward.
    awaits_first_pass: bool = False
    forward_states: _scaling.Pending = field(default_factory=dict)
    # By group, the mode of the region's first context that reduces amax across it.
    reductions: dict[str, Mode] = field(default_factory=dict)


current = _Thread()


def log_path(recipe: _specs.Recipe | None, device: torch.device) -> None:
    if recipe is not None:
        _paths.log(recipe, device.index if device.type == "cuda" else None, str(device))


class autocast(ContextDecorator):
    """Quantizes the products of the layers that this thread runs inside it. Call `backward` outside.

    Under delayed scaling, forward scales are updated when the outermost context ends, if it is enabled and
    gradients are on. With `enabled=False, calibrating=True`, layers run unquantized and record amax. With `_graph`,
    its end leaves the update to the next context, and so out of a CUDA graph that is being captured.

    If the recipe has `reduce_amax`, that end is a collective of `amax_reduction_group`, by default all ranks. Each of
    them must enter the same contexts, and may run any layers inside.
    """

    @only_inlined
    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: "torch.distributed.ProcessGroup | None" = None,
        _graph: bool = False,
    ) -> None:
        self._mode = _checked_mode(enabled, calibrating, recipe, amax_reduction_group)
        self._updates = bool(enabled) and not _graph
        self._arguments = enabled, calibrating, recipe, amax_reduction_group, _graph

    def _recreate_cm(self) -> "autocast":
        """For each call of a decorated function. The compiler can enter only a context that it has seen made."""
        return autocast(*self._arguments) if is_dynamo_compiling() else self

    @only_inlined
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            from narrowgauge.torch._tracing import calls

            return calls.enter_autocast(self._mode)
        begin(self._mode)
        current.outer_modes.append(current.mode)
        current.mode = self._mode

    @only_inlined
    def __exit__(self, *exception: object) -> None:
        if is_dynamo_compiling():
            from narrowgauge.torch._tracing import calls

            return calls.leave_autocast(self._updates)
        outer_modes = current.outer_modes
        current.mode = outer_modes.pop()
        if self._updates and not outer_modes:
            update_scales()


def begin(mode: Mode, is_outermost: bool = True) -> None:
    """Notes a context that is being entered. A graph knows of contexts around it that this thread does not."""
    if is_outermost and not current.outer_modes:
        current.awaits_first_pass = True
        current.reductions.clear()
    if (reducing := mode.reducing) and reducing.amax_group is not None:
        current.reductions.setdefault(reducing.amax_group, reducing)


def update_scales() -> None:
    """Those of the forward passes since the last update, if the running code trains."""
    pending, reductions = current.forward_states, current.reductions
    if (pending or reductions) and _regions.trains():
        current.forward_states = {}
        _scaling.update(pending, True)
        for mode in reductions.values():
            _amax_reduction.reduce_and_update(mode)


# The last recipe that was given, its context's other settings, and their mode. Hashing a recipe is slow.
_latest: tuple[Recipe | None, object, Mode] = None, None, PLAIN


@constant_in_graph
def _checked_mode(enabled: bool, calibrating: bool, recipe: Recipe | None, group: object) -> Mode:
    global _latest
    name = _amax_reduction.group_name("autocast", group)
    latest_recipe, settings, mode = _latest
    if recipe is latest_recipe and settings == (enabled, calibrating, name):
        return mode
    if isinstance(enabled, Recipe) or isinstance(calibrating, Recipe):
        raise TypeError("autocast: enabled or calibrating is a recipe. Pass it by name, as recipe=.")
    recipe = _queries.get_default_recipe() if recipe is None else checked_recipe("autocast", "recipe", recipe)

    def following(recipe: Recipe) -> Mode:
        reduces = isinstance(recipe, DelayedScaling) and recipe.reduce_amax
        return mode_of(bool(enabled), bool(calibrating), recipe, name if reduces else None)

    mode = following(recipe)
    if not (recipe.fp8_dpa or recipe.fp8_mha):  # Attention's recipe may come from the environment.
        _latest = recipe, (bool(enabled), bool(calibrating), name), mode
    elif mode is not PLAIN and (other := recipe._attention_recipe()):
        return with_attention(mode, following(other))
    return mode
