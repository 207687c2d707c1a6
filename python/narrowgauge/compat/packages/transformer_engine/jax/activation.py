"""Activations, plain and gated."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from narrowgauge.compat._missing import missing
from narrowgauge.jax import activation as _native
from narrowgauge.jax.quantize import Quantizer

from .cpp_extensions.activation import ActivationParams, is_clamped

__all__ = ["activation"]
__getattr__ = missing(__name__)


def activation(
    x: jax.Array,
    activation_type: Sequence[str],
    quantizer: Quantizer | None = None,
    act_params: ActivationParams | Mapping[str, float] | None = None,
) -> jax.Array:
    if isinstance(act_params, ActivationParams):
        act_params = dataclasses.asdict(act_params.clamped_swiglu) if is_clamped(activation_type) else None
    return _native.activation(x, activation_type, quantizer, act_params)
