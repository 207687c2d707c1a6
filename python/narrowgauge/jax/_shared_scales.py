"""Current scaling on a mesh. The amax is measured before the pass, which is then given the scale as a delayed one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _specs
from narrowgauge.jax import _manual
from narrowgauge.jax._operands import Operands, Role
from narrowgauge.jax.quantize._quantizers import Quantizer
from narrowgauge.jax.quantize._sets import QuantizerSet
from narrowgauge.jax.quantize._shards import joined_amax, partial_amax
from narrowgauge.jax.quantize._tensors import ScaledTensor


def scale_of(spec: _specs.Quantizer, axes: Sequence[Any], *shares: jax.Array | ScaledTensor) -> jax.Array:
    """That which current scaling gives one matrix of these arrays, and of their like on the devices along `axes`."""
    if isinstance(shares[0], ScaledTensor) and shares[0].scale is not None:
        return shares[0].scale
    quantizer, amaxes = Quantizer(spec), []
    for share in shares:
        values = jax.lax.stop_gradient(share.dequantize() if isinstance(share, ScaledTensor) else share).ravel()
        amaxes.append(partial_amax(values, 0, (1, values.size), quantizer))
    own = jnp.concatenate(amaxes)
    amax = joined_amax(own, tuple(axis for axis in axes if axis in _manual.varying_axes(own)))
    scale: Any = quantizer.quantize(amax[None], is_colwise=False).scale
    return jnp.ravel(scale)


def as_delayed(spec: _specs.Quantizer) -> _specs.Quantizer:
    return spec._replace(scaling="delayed", amax_epsilon=0.0)


def add_state(operands: Operands, scales: jax.Array, derive: Any = None) -> _specs.ScaleState:
    """Nothing reads the amaxes that the pass records."""
    slot = operands.add_derived("scale", scales, derive) if derive else operands.add_constant("scale", scales)
    history = jnp.zeros((1, scales.size), jnp.float32)
    return _specs.ScaleState(slot, operands.add("amax_history", history, role=Role.STATE))


def add_product(
    forward: Operands, backward: Operands, given: QuantizerSet, recipe: _specs.Recipe, kernels: Sequence[Any]
) -> tuple[_specs.Recipe, _specs.ScaleState, _specs.ScaleState]:
    """For a pass that is one product of its first array, and so has no other input or gradient to measure."""
    of_x = scale_of(recipe.input, given.amax_axes, forward.arrays[0])
    scales = jnp.concatenate([of_x, scale_of(recipe.weight, given.amax_axes, *kernels)])
    of_gradient = functools.partial(scale_of, recipe.grad_output, given.amax_axes)
    specs: dict[str, Any] = {name: as_delayed(getattr(recipe, name)) for name in ("input", "weight", "grad_output")}
    return recipe._replace(**specs), add_state(forward, scales), add_state(backward, jnp.ones_like(of_x), of_gradient)
