"""Finds the mesh, decides how arrays lie on it, and runs a function on each device's share.

A pass keeps an arena whose size depends on the share, so the shares must be known while tracing. They come from an
array's type where the mesh's axes are explicit, and from logical axes and the `MeshResource` where they are automatic.
"""

import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax._src import mesh as legacy
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from narrowgauge.jax import _sole_use, sharding

Axes = Sequence[str | None] | None  # Logical ones.
MeshAxes = tuple[Any, ...]
Split = tuple[MeshAxes, ...]  # For each axis of an array, the mesh axes that divide it, the major one first.


def axes_in(split: Iterable[MeshAxes]) -> MeshAxes:
    return tuple(itertools.chain.from_iterable(split))


def without(split: Split, axes: Collection[Any]) -> Split:
    return tuple(tuple(axis for axis in own if axis not in axes) for own in split)


def only(split: Split, axes: Collection[Any]) -> Split:
    return tuple(tuple(axis for axis in own if axis in axes) for own in split)


def gather(array: jax.Array, split: Split) -> jax.Array:
    """Inside `shard_map`: joins the shares. The gradient is summed and scattered to them."""
    for index, axes in enumerate(split):
        array = jax.lax.all_gather(array, axes, axis=index, tiled=True) if axes else array
    return array


def own_key(key: jax.Array, axes: MeshAxes) -> jax.Array:
    """Inside `shard_map`: a key that differs along `axes`, since kernels number the elements of their own share."""
    if not axes:
        return key
    # JAX would take a raw key for one of its default generator, whatever its size.
    typed = jax.random.wrap_key_data(key, impl="rbg") if jax.numpy.shape(key) == (4,) else key
    return jax.random.fold_in(typed, jax.lax.axis_index(axes))


def check_axes(op: str, shape: Sequence[int], axes: Axes, name: str = "an input") -> None:
    if axes and (isinstance(axes, str) or len(axes) != len(shape)):
        raise ValueError(
            f"{op}: {name} has shape {list(shape)}, but its logical axes are {axes!r}. Pass a tuple with a name or "
            "None for each axis."
        )


def _by_rules(axes: Sequence[str | None]) -> Split:
    """Flax's present rules come before those of the `MeshResource`. There are none unless Flax is loaded."""
    own = sharding.get_sharding_map_logic_axis_to_mesh_axis()
    names = [None if name in axes[:index] else name for index, name in enumerate(axes)]
    found: Iterable[Any] = (own.get(name or "") for name in names)
    if flax := sys.modules.get("flax.linen.spmd"):
        found = flax.logical_to_mesh_axes(names, (*flax.get_logical_axis_rules(), *own.items()))
    return tuple(map(sharding._as_axes, found))


def _typed(array: jax.Array) -> Split:
    spec = tuple(jax.typeof(array).sharding.spec)
    return tuple(map(sharding._as_axes, spec)) + ((),) * (array.ndim - len(spec))


def _spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*[axes or None for axes in split])


def whole(array: jax.Array) -> jax.Array:
    """Gathers an array whose type says that it is split, for a pass that was not shared out."""
    own = jax.typeof(array).sharding
    gathered: jax.Array = jax.reshard(array, NamedSharding(own.mesh, _spec(()))) if any(own.spec) else array
    return gathered


def current(*arrays: Any) -> Any:
    """The mesh of `jax.set_mesh` or `shard_map`, or else that of an array in these trees, or else of `with mesh`."""
    own = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))
    entered = [legacy.thread_resources.env.physical_mesh] if hasattr(legacy, "thread_resources") else []
    meshes = itertools.chain([jax.sharding.get_abstract_mesh()], own, entered)
    return next((mesh for mesh in meshes if not mesh.empty), None)


@dataclass(frozen=True)
class Placed:
    """Stands for an array among the arguments of `Mesh.run`. Other arrays are whole on every device."""

    array: Any
    split: Split
    gathered: Split = ()  # Further, minor axes along which it arrives in shares, as FSDP keeps a weight.


@dataclass(frozen=True)
class Mesh:
    op: str
    mesh: Any

    @classmethod
    def of(cls, op: str, *arrays: Any) -> Self | None:
        """None on one device, and inside a `shard_map`: JAX cannot lower the gradient of one that is nested."""
        mesh = current(*arrays)
        return None if mesh is None or mesh.size == 1 or mesh.manual_axes else cls(op, mesh)

    def axes(self, kind: AxisType) -> MeshAxes:
        return tuple(axis for axis, own in zip(self.mesh.axis_names, self.mesh.axis_types, strict=True) if own is kind)

    def size(self, axes: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def fit(self, shape: Sequence[int], split: Split) -> Split:
        """Leaves out the mesh axes that are of size 1 or named twice, or that do not divide their axis."""
        taken: set[Any] = set()
        fitted = []
        for size, axes in zip(shape, split, strict=True):
            own: MeshAxes = ()
            for axis in axes:
                if axis not in self.mesh.shape:
                    raise ValueError(
                        f"{self.op}: the MeshResource or a logical axis rule names the mesh axis {axis!r}, but the "
                        f"mesh has {list(self.mesh.axis_names)}. Name one of those."
                    )
                if axis not in taken and self.size([axis]) > 1 and size and size % self.size((*own, axis)) == 0:
                    own += (axis,)
                    taken.add(axis)
            fitted.append(own)
        return tuple(fitted)

    def named(self, shape: Sequence[int], axes: Axes) -> Split:
        check_axes(self.op, shape, axes)
        return self.fit(shape, _by_rules(axes or [None] * len(shape)))

    def split(self, array: jax.Array, axes: Axes = None, usual: Split | None = None) -> Split:
        """What its type and its logical axes say. Without the latter, `usual` is assumed of the automatic axes."""
        named = self.named(array.shape, axes)
        if not axes and usual is not None:
            named = without(usual, self.axes(AxisType.Explicit))
        kept = (
            tuple(axis for axis in typed if axis in own or axis not in axes_in(named))
            for typed, own in zip(_typed(array), named, strict=True)
        )
        return self.fit(array.shape, tuple(first + own for first, own in zip(kept, named, strict=True)))

    def constrain(self, array: jax.Array, axes: Axes) -> jax.Array:
        if not axes:
            return array
        split = self.split(array, axes)
        array, automatic = self._retyped(array, split), only(split, self.axes(AxisType.Auto))
        if not self.axes(AxisType.Auto):
            return array
        constrained: jax.Array = jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, _spec(automatic)))
        return constrained

    def _retyped(self, array: jax.Array, split: Split) -> jax.Array:
        explicit = only(split, self.axes(AxisType.Explicit))
        if explicit == _typed(array):
            return array
        moved: jax.Array = jax.reshard(array, NamedSharding(self.mesh, _spec(explicit)))
        return moved

    def _arrival(self, placed: Placed) -> Split:
        shape, split = placed.array.shape, placed.split + ((),) * (placed.array.ndim - len(placed.split))
        if len(split) > len(shape) or self.fit(shape, split) != split:
            raise ValueError(
                f"{self.op}: an array has shape {list(shape)}, but the others have it split over the mesh as "
                f"{_spec(placed.split)}. Pass one whose shape agrees with theirs."
            )
        return self.fit(shape, tuple(map(tuple.__add__, split, placed.gathered))) if placed.gathered else split

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], results: Sequence[Split]) -> list[jax.Array]:
        """`function(*arguments)` on each device's share. It returns a list, whose arrays lie as `results` say."""
        leaves, tree = jax.tree.flatten(_sole_use.guarded(self.op, arguments))
        placed = {
            index: leaf if isinstance(leaf, Placed) else Placed(leaf, ())
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, Placed | jax.Array | np.ndarray)
        }
        splits = [self._arrival(each) for each in placed.values()]

        def on_a_device(*arrays: jax.Array) -> list[jax.Array]:
            own = {
                index: gather(array, without(split, axes_in(each.split)))
                for (index, each), split, array in zip(placed.items(), splits, arrays, strict=True)
            }
            return list(
                function(*jax.tree.unflatten(tree, [own.get(index, leaf) for index, leaf in enumerate(leaves)]))
            )

        def on_all(*arrays: jax.Array) -> list[jax.Array]:
            mapped = jax.shard_map(
                on_a_device, mesh=self.mesh, in_specs=tuple(map(_spec, splits)), out_specs=list(map(_spec, results))
            )
            found: list[jax.Array] = mapped(*map(self._retyped, arrays, splits))
            return found

        arrays = [each.array for each in placed.values()]
        if not any(map(axes_in, splits)) and not any(axes_in(_typed(array)) for array in arrays):
            return on_a_device(*arrays)
        try:
            # Eagerly, shard_map would compile a program for each step of the function.
            return (on_all if any(isinstance(each, jax.core.Tracer) for each in arrays) else jax.jit(on_all))(*arrays)
        except ValueError as error:
            error.add_note(f"{self.op} was sharded, so shapes may be a device's share of {dict(self.mesh.shape)}.")
            raise


def usual_tokens(rank: int, sequence_first: bool = False, channels: Sequence[str | None] = (None,)) -> Split:
    """Of an activation that has no logical axes: its batch, its sequence, and at the end those of `channels`."""
    batch, context, tensor = (
        _by_rules([name])[0] for name in (sharding.BATCH_AXES, sharding.SEQLEN_CP_AXES, sharding.SEQLEN_TP_AXES)
    )
    last, count = _by_rules(channels), rank - len(channels)
    leading = (context + tensor, batch) if sequence_first and count > 1 else (batch, context + tensor)
    return without((*leading, *[()] * count)[: max(count, 0)], axes_in(last)) + last[max(-count, 0) :]
