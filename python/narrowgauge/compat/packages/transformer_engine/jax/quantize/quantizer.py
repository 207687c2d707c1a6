"""Quantizers, from a factory that takes Transformer Engine's arguments."""

import dataclasses
from typing import Any, cast

import jax

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax import quantize
from narrowgauge.jax.quantize import Quantizer, QuantizerSet, ScalingMode, noop_quantizer_set
from narrowgauge.recipe import Recipe

from .misc import QuantizeLayout

__all__ = ["Quantizer", "QuantizerFactory", "QuantizerSet", "noop_quantizer_set"]
__getattr__ = missing(__name__)


def _amended(op: str, quantizer: Quantizer | None, n_groups: int | None, name: str | None) -> Quantizer | None:
    if quantizer is None:
        return None
    if n_groups is not None:
        groups = _arguments.count(op, "n_groups", n_groups, least=1)
        quantizer = Quantizer._new(quantizer.spec, quantizer.delayed, groups)
    return dataclasses.replace(quantizer, checkpoint_name=name)


class QuantizerFactory(quantize.QuantizerFactory):
    """`q_layout` and `is_2x2x` ask for orientations. A pass makes all that its products read, so any value is met."""

    @staticmethod
    def create(
        n_quantizers: int = 1,
        scaling_mode: ScalingMode | None = None,
        q_dtype: Any = None,
        q_layout: QuantizeLayout | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
    ) -> Any:
        op, given = "QuantizerFactory.create", cast(ScalingMode, scaling_mode)
        _arguments.choose(op, "q_layout", q_layout, (None, *QuantizeLayout))
        made = quantize.QuantizerFactory.create(n_quantizers, scaling_mode=given, q_dtype=q_dtype)
        if n_quantizers == 1:
            return _amended(op, made, n_groups, checkpoint_name)
        return tuple(_amended(op, each, n_groups, checkpoint_name) for each in made)

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        *,
        key: jax.Array | None = None,
    ) -> Any:
        """The sets follow `scaling_mode` and the dtypes, or `fp8_recipe`, or else the enclosing `autocast`."""
        op = "QuantizerFactory.create_set"
        _arguments.choose(op, "is_2x2x", is_2x2x, (None, True, False))
        if scaling_mode is None:
            _require_none(op, "scaling_mode is None", fwd_dtype=fwd_dtype, bwd_dtype=bwd_dtype)
            return quantize.QuantizerFactory.create_set(
                n_quantizer_sets, fp8_recipe=fp8_recipe, n_groups=n_groups, checkpoint_name=checkpoint_name, key=key
            )
        _require_none(op, "scaling_mode is given", fp8_recipe=fp8_recipe, key=key)

        def new_set() -> QuantizerSet:
            x, kernel = QuantizerFactory.create(2, scaling_mode, fwd_dtype, n_groups=n_groups)
            dgrad = QuantizerFactory.create(1, scaling_mode, bwd_dtype, n_groups=n_groups)
            return QuantizerSet(x, kernel, dgrad, checkpoint_name=checkpoint_name)

        sets = tuple(new_set() for _ in range(_arguments.count(op, "n_quantizer_sets", n_quantizer_sets, least=1)))
        return sets[0] if len(sets) == 1 else sets


def _require_none(op: str, reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{op}: {name} is {_arguments.show(value)}, but {reason}. Pass a recipe, or else a scaling_mode and "
                "its dtypes."
            )
