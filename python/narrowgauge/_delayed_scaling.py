"""Delayed scaling's state: its layout, its update, and what a stored one must hold.

The functions that take tensors use only the methods that PyTorch's and Paddle's have in common.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from narrowgauge import _arguments, _specs
from narrowgauge._formats import MODULE_STATE
from narrowgauge.recipe import DelayedScaling

# The slots of each product, by direction.
SLOTS = {"fwd": 3, "bwd": 2}

# A state dict's keys are the prefix, and then "version" or one of the names.
PREFIX = "fp8_meta_"
TENSOR_NAMES = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
VERSION_KEY = PREFIX + "version"

_LARGEST_FLOAT32 = (2 - 2.0**-23) * 2.0**127
_Where = Callable[[Any, Any, Any], Any]


def describe_update(
    states: tuple[_specs.ScaleState, ...], recipe: DelayedScaling, forward: bool
) -> _specs.ScaleUpdatePass:
    most_recent = recipe.amax_compute_algo == "most_recent"
    return _specs.ScaleUpdatePass(states, recipe._dtype(forward), float(recipe.margin), most_recent)


def has_callbacks(recipe: DelayedScaling) -> bool:
    return callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None


def scales_by_callbacks(
    scale: Any, history: Any, recipe: DelayedScaling, fp8_max: float, where: _Where, largest: Callable[[Any], Any]
) -> Any:
    """The user's functions take and return a framework's tensors, so the steps between them are that framework's.

    `largest` gives each column's maximum.
    """
    choose = recipe.amax_compute_algo
    amax = choose(history) if callable(choose) else largest(history) if choose == "max" else history[0]
    if getattr(amax, "shape", None) != scale.shape:
        raise ValueError(
            f"DelayedScaling: amax_compute_algo returned {_arguments.show(amax)}. Return one amax for each "
            f"column of the history, a tensor of shape {list(scale.shape)}."
        )
    if recipe.scaling_factor_compute_algo is not None:
        return recipe.scaling_factor_compute_algo(amax, scale, fp8_max, recipe)
    new = (fp8_max / amax / 2**recipe.margin).clip(max=_LARGEST_FLOAT32)
    return where((amax > 0) & (amax < math.inf), new, scale)


def update_by_callbacks(scale: Any, history: Any, recipe: DelayedScaling, forward: bool, where: _Where) -> None:
    fp8_max = recipe.fp8_format.value[0 if forward else 1]
    scale.copy_(scales_by_callbacks(scale, history, recipe, fp8_max, where, lambda rows: rows.amax(0)))
    history.copy_(history.roll(-1, 0))
    history[0] = 0


def check_version(version: object) -> None:
    MODULE_STATE.check(version, VERSION_KEY)


def check_borrowed_layout(state: Mapping[str, Any]) -> None:
    """Version 1 leaves its key out of Transformer Engine's layouts, which have no place for it. Later ones add it."""
    check_version(state.get(VERSION_KEY, MODULE_STATE.version))


def check_scale(way: str, stored: Any, kept: Any) -> None:
    """`kept` is `stored` in FP32."""
    if not ((kept > 0) & kept.isfinite() & kept.reciprocal().isfinite()).all():
        raise ValueError(
            f"scale_{way} is {stored.tolist()}. Load scales that are positive and finite in FP32, as their inverses "
            "are."
        )


def check_history(way: str, history: Any) -> None:
    if not (history >= 0).all():
        raise ValueError(f"amax_history_{way} holds {history.min().item()}. Load magnitudes, neither negative nor NaN.")
