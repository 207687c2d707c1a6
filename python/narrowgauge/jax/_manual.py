"""Inside `shard_map`, a value's type names the mesh axes along which it varies. XLA's calls do not follow that."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def varying_axes(*arrays: jax.Array) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def tracks_variation() -> bool:
    """False inside a `shard_map` over several devices that has `check_vma=False`."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = frozenset(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return not axes or bool(varying_axes(vary(jnp.zeros(()), axes)))


def differing(array: jax.Array, axes: Iterable[Any]) -> tuple[Any, ...]:
    """Leaves out the axes along which it is known to be the same. Its type says nothing of those that `vmap` names."""
    known = jax.sharding.get_abstract_mesh().manual_axes if tracks_variation() else ()
    return tuple(axis for axis in axes if axis not in known or axis in varying_axes(array))


def check_bound(op: str, name: str, axes: Iterable[Any]) -> None:
    for axis in axes:
        try:
            jax.lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"{op}: {name} has {axis!r}, but no enclosing shard_map or vmap has that axis. Name one of theirs."
            ) from None


def in_order(axes: Iterable[Any]) -> tuple[Any, ...]:
    """A set's own order differs between processes, whose programs must be the same."""
    return tuple(sorted(axes, key=str))


def vary(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Types `array` as varying along `axes` too. Its gradient is summed over those that are new."""
    new = axes - varying_axes(array)
    varied: jax.Array = jax.lax.pcast(array, in_order(new), to="varying") if new else array
    return varied
