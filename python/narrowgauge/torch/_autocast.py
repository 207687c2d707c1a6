"""The `autocast` context, and what it holds for the layers inside it."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.recipe import DelayedScaling, Recipe
from narrowgauge.torch import _queries
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._scaling import PendingUpdates


@dataclass(frozen=True, eq=False)
class Mode:
    """How products are computed. Equal arguments give the same object, so layers compare by identity."""

    recipe: Recipe | None = None  # None if nothing is quantized or calibrated.
    spec: _specs.Recipe | None = None  # None if nothing is quantized.
    delayed: DelayedScaling | None = None  # The recipe, if it has state.
    calibrating: bool = False


@functools.lru_cache(maxsize=256)
def _mode(enabled: bool, calibrating: bool, recipe: Recipe) -> Mode:
    spec = recipe._spec()
    delayed = recipe if isinstance(recipe, DelayedScaling) else None
    if enabled:
        return Mode(recipe, spec, delayed)
    return Mode(recipe, None, delayed, True) if calibrating else PLAIN


PLAIN = Mode()


@dataclass
class _Thread(threading.local):
    mode: Mode = PLAIN
    depth: int = 0
    # True until the outermost region's first quantized pass that has a backward.
    awaits_first_pass: bool = False
    forward_updates: PendingUpdates = field(default_factory=PendingUpdates)


current = _Thread()


@functools.cache
def log_path(device: torch.device) -> None:
    logging.getLogger("narrowgauge").info("FP8 on %s: %s", device, _queries.fp8_path(device))


@contextmanager
@not_compiled
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: object = None,
    _graph: bool = False,
) -> Iterator[None]:
    """Quantizes the products of the layers that this thread runs inside it. Call `backward` outside.

    Under delayed scaling, forward scales are updated when the outermost context ends, if it is enabled and
    gradients are on. With `enabled=False, calibrating=True`, layers run unquantized and record amax.
    """
    _arguments.refuse("autocast", amax_reduction_group=amax_reduction_group, _graph=_graph)
    if isinstance(enabled, Recipe) or isinstance(calibrating, Recipe):
        raise TypeError("autocast: enabled or calibrating is a recipe. Pass it by name, as recipe=.")
    if recipe is None:
        recipe = _queries.get_default_recipe()
    if not isinstance(recipe, Recipe):
        raise TypeError(f"autocast: recipe is {recipe!r}. Pass a DelayedScaling or a Float8CurrentScaling.")
    mode = _mode(bool(enabled), bool(calibrating), recipe)
    if enabled and mode.delayed and mode.delayed.reduce_amax and _has_other_ranks():
        raise NotImplementedError(
            "autocast: the recipe's reduce_amax is True, and reducing amax across ranks is not supported. "
            "Pass DelayedScaling(reduce_amax=False)."
        )

    outer = current.mode
    current.mode = mode
    current.awaits_first_pass |= current.depth == 0
    current.depth += 1
    try:
        yield
    finally:
        current.mode = outer
        current.depth -= 1
        if enabled and current.depth == 0 and torch.is_grad_enabled():
            current.forward_updates.flush()


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
