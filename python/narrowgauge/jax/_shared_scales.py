"""Current scaling on a mesh, or from a given amax. The pass is handed the scale as a delayed one."""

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
    amax = joined_amax(own, _manual.differing(own, axes))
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
    current = {name: spec for name, spec in zip(recipe._fields, recipe[:3], strict=False) if spec.scaling == "current"}
    unused = jnp.ones(1, jnp.float32)

    def scale(name: str, *shares: Any) -> jax.Array:
        return scale_of(current[name], given.amax_axes, *shares) if name in current else unused

    scales = jnp.concatenate([scale("input", forward.arrays[0]), scale("weight", *kernels)])
    of_gradient = functools.partial(scale, "grad_output") if "grad_output" in current else None
    specs: dict[str, Any] = {name: as_delayed(spec) for name, spec in current.items()}
    return recipe._replace(**specs), add_state(forward, scales), add_state(backward, unused, of_gradient)


def add_kernel_amax(forward: Operands, linear: _specs.Linear, amax: jax.Array) -> _specs.Linear:
    """The same grouped product, whose kernels have the scales of these amaxes."""
    if linear.recipe is None or linear.recipe.weight.scaling != "current":
        raise ValueError(
            f"{forward.op}: kernel_amax is given, but only current scaling reads it. Leave it out, or pass such a "
            "quantizer_set."
        )
    weight = linear.recipe.weight
    scales = jax.vmap(lambda own: scale_of(weight, (), own[None]))(amax.astype(jnp.float32))
    slots = jnp.pad(scales, ((0, 0), (1, 1)), constant_values=1)  # Each group has three.
    return linear._replace(
        recipe=linear.recipe._replace(weight=as_delayed(weight)), state=add_state(forward, slots.ravel())
    )
