"""The `autocast` context, and what it holds for the layers inside it."""

import threading
from contextlib import ContextDecorator
from dataclasses import dataclass, field

import torch

from narrowgauge import _arguments, _paths, _specs
from narrowgauge._modes import PLAIN as PLAIN
from narrowgauge._modes import Mode as Mode
from narrowgauge._modes import mode_of
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _queries, _regions, _scaling
from narrowgauge.torch._compiler import constant_in_graph, is_dynamo_compiling, only_inlined


@dataclass
class _Thread(threading.local):
    mode: Mode = PLAIN
    outer_modes: list[Mode] = field(default_factory=list)  # One for each open context.
    # True until the outermost region's first quantized pass that has a backward.
    awaits_first_pass: bool = False
    forward_states: _scaling.Pending = field(default_factory=dict)


current = _Thread()


def log_path(recipe: _specs.Recipe | None, device: torch.device) -> None:
    if recipe is not None:
        _paths.log(recipe, device.index if device.type == "cuda" else None, str(device))


class autocast(ContextDecorator):
    """Quantizes the products of the layers that this thread runs inside it. Call `backward` outside.

    Under delayed scaling, forward scales are updated when the outermost context ends, if it is enabled and
    gradients are on. With `enabled=False, calibrating=True`, layers run unquantized and record amax. With `_graph`,
    its end leaves the update to the next context, and so out of a CUDA graph that is being captured.
    """

    @only_inlined
    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: object = None,
        _graph: bool = False,
    ) -> None:
        if amax_reduction_group is not None:
            _arguments.refuse("autocast", amax_reduction_group=amax_reduction_group)
        self._mode = _checked_mode(enabled, calibrating, recipe)
        self._updates = bool(enabled) and not _graph

    @only_inlined
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            from narrowgauge.torch._tracing import calls

            return calls.enter_autocast(self._mode)
        current.awaits_first_pass |= not current.outer_modes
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


def update_scales() -> None:
    """Those of the forward passes since the last update, if the running code trains."""
    if (pending := current.forward_states) and _regions.trains():
        current.forward_states = {}
        _scaling.update(pending, True)


@constant_in_graph
def _checked_mode(enabled: bool, calibrating: bool, recipe: Recipe | None) -> Mode:
    if isinstance(enabled, Recipe) or isinstance(calibrating, Recipe):
        raise TypeError("autocast: enabled or calibrating is a recipe. Pass it by name, as recipe=.")
    if recipe is None:
        recipe = _queries.get_default_recipe()
    if not isinstance(recipe, Recipe):
        raise TypeError(f"autocast: recipe is {recipe!r}. Pass one of the recipes in narrowgauge.recipe.")
    mode = mode_of(bool(enabled), bool(calibrating), recipe)
    if enabled and mode.delayed and mode.delayed.reduce_amax and _has_other_ranks():
        raise NotImplementedError(
            "autocast: the recipe's reduce_amax is True, and reducing amax across ranks is not supported. "
            "Pass DelayedScaling(reduce_amax=False)."
        )
    return mode


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
