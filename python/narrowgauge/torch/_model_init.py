"""The `quantized_model_init` context."""

import threading
from contextlib import ContextDecorator
from dataclasses import dataclass, field
from typing import NamedTuple

from narrowgauge._modes import checked_recipe
from narrowgauge.recipe import CustomRecipe, Recipe
from narrowgauge.torch import _custom, _queries
from narrowgauge.torch.tensor import Quantizer, quantizers


class WeightFormat(NamedTuple):
    quantizer: Quantizer
    preserves_initial_value: bool
    recipe: Recipe


class quantized_model_init(ContextDecorator):
    """The modules that this thread builds or converts inside it keep their weights quantized, as `recipe` does.

    With `preserve_high_precision_init_val`, each weight also has `get_high_precision_init_val()`, which returns the
    unquantized values from CPU memory until `clear_high_precision_init_val()`.
    """

    def __init__(
        self, enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
    ) -> None:
        if isinstance(enabled, Recipe):
            raise TypeError("quantized_model_init: enabled is a recipe. Pass it by name, as recipe=.")
        if recipe is None:
            recipe = _queries.get_default_recipe()
        checked_recipe("quantized_model_init", "recipe", recipe)
        self._recipe = recipe if enabled else None
        self._preserves = bool(preserve_high_precision_init_val)

    def __enter__(self) -> None:
        _current.contexts.append(self)

    def __exit__(self, *exception: object) -> None:
        _current.contexts.pop()


@dataclass
class _Thread(threading.local):
    contexts: list[quantized_model_init] = field(default_factory=list)


_current = _Thread()


def is_enabled() -> bool:
    return bool(_current.contexts) and _current.contexts[-1]._recipe is not None


def weight_format() -> WeightFormat | None:
    """How to keep a weight that is made now. None means unquantized."""
    recipe = _current.contexts[-1]._recipe if _current.contexts else None
    if recipe is None:
        return None
    if isinstance(recipe, CustomRecipe):
        quantizer = _custom.make_quantizer(recipe, "linear_weight")
    else:
        quantizer = quantizers.from_spec(recipe._spec().weight)
    if quantizer is None:
        return None
    quantizer = quantizer.copy()
    quantizer.internal = False
    return WeightFormat(quantizer, _current.contexts[-1]._preserves, recipe)
