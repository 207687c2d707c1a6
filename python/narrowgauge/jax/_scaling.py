"""Delayed scaling's state: passes read its scales and raise its amaxes, and its gradient is its next value."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowgauge import _delayed_scaling, _specs
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Role
from narrowgauge.jax.quantize._quantizers import Quantizer, usable_scale
from narrowgauge.recipe import DelayedScaling, Format

_LARGEST = {"float8_e4m3fn": Format.E4M3.value.max_fwd, "float8_e5m2": Format.E5M2.value.max_fwd}


class Watched(NamedTuple):
    """One entry for each group of a quantizer."""

    scale: jax.Array
    amax: jax.Array  # For a gauge.


def check_state(op: str, name: str, quantizer: Quantizer, groups: int) -> None:
    scale: Any = quantizer.scale
    history: Any = quantizer.amax_history
    length = quantizer.delayed.amax_history_len if quantizer.delayed else 0
    shapes = [(length, groups), (length,)] if groups == 1 else [(length, groups)]
    if jnp.shape(scale) != (groups,) or jnp.shape(history) not in shapes:
        raise ValueError(
            f"{op}: the scale of {name} has shape {list(jnp.shape(scale))} and its amax_history "
            f"{list(jnp.shape(history))}, but {[groups]} and {list(shapes[-1])} are needed. Make the state with this "
            f"recipe{f', and n_groups={groups}' if groups > 1 else ''}."
        )
    if scale.dtype != jnp.float32 or history.dtype != jnp.float32:
        raise ValueError(
            f"{op}: the scale of {name} has dtype {scale.dtype} and its amax_history {history.dtype}. "
            "Keep both in float32."
        )


def _history(quantizer: Any) -> jax.Array:
    history: jax.Array = quantizer.amax_history.reshape(quantizer.delayed.amax_history_len, -1)
    return history


@jax.custom_vjp
def watch(quantizers: list[Any]) -> list[Watched]:
    return [Watched(quantizer.scale, _history(quantizer)[0]) for quantizer in quantizers]


def _next_states(quantizers: list[Any], readings: list[Watched]) -> tuple[list[Quantizer]]:
    """Takes one launch for each recipe and format."""
    alike = defaultdict(list)
    for index, quantizer in enumerate(quantizers):
        alike[quantizer.delayed, quantizer.spec.format].append(index)
    updated = list(quantizers)
    for (recipe, dtype), indices in alike.items():
        newest = jnp.concatenate([readings[index].amax for index in indices])
        older = jnp.concatenate([_history(quantizers[index])[1:] for index in indices], axis=1)
        scale = usable_scale(jnp.concatenate([quantizers[index].scale for index in indices]))
        scale, history = _update(recipe, dtype, scale, jnp.concatenate([newest[None], older]))
        end = 0
        for index in indices:
            old = quantizers[index]
            own = slice(end, end := end + old.scale.size)
            amax_history = history[:, own].reshape(old.amax_history.shape)
            updated[index] = dataclasses.replace(old, scale=scale[own], amax_history=amax_history)
    return (updated,)


watch.defvjp(lambda quantizers: (watch(quantizers), quantizers), _next_states)


def _update(recipe: DelayedScaling, dtype: str, scale: jax.Array, history: jax.Array) -> Sequence[jax.Array]:
    if _delayed_scaling.has_callbacks(recipe):
        return _update_by_callbacks(recipe, _LARGEST[dtype], scale, history)
    call = Call("DelayedScaling")
    state = _specs.ScaleState(
        call.add("scale", scale, role=Role.STATE), call.add("amax_history", history, role=Role.STATE)
    )
    return call(_specs.ScaleUpdatePass((state,), dtype, float(recipe.margin), recipe.amax_compute_algo != "max"))


def _update_by_callbacks(
    recipe: DelayedScaling, fp8_max: float, scale: jax.Array, history: jax.Array
) -> tuple[jax.Array, jax.Array]:
    new = _delayed_scaling.scales_by_callbacks(scale, history, recipe, fp8_max, jnp.where, lambda rows: rows.max(0))
    return jnp.broadcast_to(new, scale.shape).astype(scale.dtype), jnp.roll(history, -1, 0).at[0].set(0)
