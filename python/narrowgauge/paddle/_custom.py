"""Turns a `CustomRecipe` into the recipe of one product. Under Paddle, a quantizer is a function of tensors."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

from narrowgauge import _arguments, _plans, _specs
from narrowgauge.paddle._settings import without_amp
from narrowgauge.recipe import CustomRecipe

Rounding = Callable[[paddle.Tensor], paddle.Tensor]


def _quantize(role: str, quantizer: Rounding, values: Any, rowwise: Any, columnwise: Any) -> None:
    """Runs in the middle of a native pass, on memory that the pass lends it."""
    with paddle.no_grad(), without_amp():
        matrix = paddle.from_dlpack(values)
        if rowwise is not None:
            paddle.from_dlpack(rowwise)[:] = _round(role, quantizer, matrix)
        if columnwise is not None:
            paddle.from_dlpack(columnwise)[:] = _round(role, quantizer, matrix.T).T


def _round(role: str, quantizer: Rounding, matrix: paddle.Tensor) -> paddle.Tensor:
    rounded = quantizer(matrix.contiguous().clone())  # The quantizer may keep it, or change it.
    if not isinstance(rounded, paddle.Tensor) or rounded.shape != matrix.shape:
        raise ValueError(
            f"CustomRecipe: the quantizer of '{role}' returned {_arguments.show(rounded)}. Return the "
            f"rounded values, a tensor of shape {list(matrix.shape)}."
        )
    return rounded.astype(paddle.float32)


def _spec(recipe: CustomRecipe, role: str) -> _specs.Quantizer:
    quantizer = recipe.qfactory(role)
    if quantizer is not None and not callable(quantizer):
        raise TypeError(
            f"CustomRecipe: qfactory('{role}') returned {quantizer!r}. Return a function that rounds a matrix, or None "
            "to leave that operand unquantized."
        )
    custom = None if quantizer is None else _plans.Callback(functools.partial(_quantize, role, quantizer))
    return _specs.UNQUANTIZED._replace(custom=custom)


def describe(recipe: CustomRecipe) -> _specs.Recipe:
    """Each call asks the factory for new quantizers."""
    x, weight, gradient = (_spec(recipe, f"linear_{role}") for role in ("input", "weight", "grad_output"))
    return recipe._product_spec(x, weight, gradient)
