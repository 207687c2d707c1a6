"""Inside `shard_map`, a value's type names the mesh axes along which it varies. XLA's calls do not follow that."""

from collections.abc import Iterable
from typing import Any

import jax


def varying_axes(*arrays: jax.Array) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def in_order(axes: Iterable[Any]) -> tuple[Any, ...]:
    """A set's own order differs between processes, whose programs must be the same."""
    return tuple(sorted(axes, key=str))


def vary(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Types `array` as varying along `axes` too. Its gradient is summed over those that are new."""
    new = axes - varying_axes(array)
    varied: jax.Array = jax.lax.pcast(array, in_order(new), to="varying") if new else array
    return varied
