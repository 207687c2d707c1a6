"""The contexts' deprecated spellings, and the default recipe as one of Transformer Engine's classes."""

import warnings
from typing import Any

import torch

import narrowgauge.torch as ng

from ..common import recipe as recipes


def warn_deprecated(old: str, new: str) -> None:
    """Points at the caller's caller. A compiled graph cannot warn."""
    if not torch.compiler.is_dynamo_compiling():
        warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: ng.recipe.Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> ng.autocast:
    warn_deprecated("fp8_autocast", "autocast(enabled=, calibrating=, recipe=, amax_reduction_group=)")
    return ng.autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def fp8_model_init(
    enabled: bool = True, recipe: ng.recipe.Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> ng.quantized_model_init:
    warn_deprecated("fp8_model_init", "quantized_model_init")
    return ng.quantized_model_init(enabled, recipe, preserve_high_precision_init_val)


def get_default_recipe() -> recipes.Recipe:
    """The recipe of an `autocast` that names none."""
    recipe: recipes.Recipe = recipes._served(ng.get_default_recipe())
    return recipe
