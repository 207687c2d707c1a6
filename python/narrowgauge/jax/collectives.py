"""The collective that goes with a product. It is JAX's own, and XLA's scheduler overlaps it."""

import enum
from dataclasses import dataclass
from typing import Self

from narrowgauge import _arguments
from narrowgauge.jax.sharding import global_mesh_resource

__all__ = ["CollectiveOp", "CollectiveOpSet", "noop_collective_op_set"]


class CollectiveOp(enum.Enum):
    NONE = 0
    ALL_GATHER = 1  # Of the input's sequence, for a kernel whose outputs are shared out.
    REDUCE_SCATTER = 2  # Of the output's, for a kernel whose inputs are.

    @property
    def is_none(self) -> bool:
        return self is CollectiveOp.NONE

    @property
    def is_all_gather(self) -> bool:
        return self is CollectiveOp.ALL_GATHER

    @property
    def is_reduce_scatter(self) -> bool:
        return self is CollectiveOp.REDUCE_SCATTER


_TRANSPOSED = {
    CollectiveOp.NONE: CollectiveOp.NONE,
    CollectiveOp.ALL_GATHER: CollectiveOp.REDUCE_SCATTER,
    CollectiveOp.REDUCE_SCATTER: CollectiveOp.ALL_GATHER,
}


@dataclass(frozen=True)
class CollectiveOpSet:
    forward: CollectiveOp
    backward: CollectiveOp

    @classmethod
    def create(cls, forward_collective_op: CollectiveOp) -> Self:
        _arguments.choose("CollectiveOpSet.create", "forward_collective_op", forward_collective_op, _TRANSPOSED)
        return cls(forward_collective_op, _TRANSPOSED[forward_collective_op])


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)


def _forward_of(op: str, name: str, given: object) -> CollectiveOp:
    """Checks a set, or None. Its backward collective is the forward one's transpose, which JAX derives."""
    if given is None:
        return CollectiveOp.NONE
    if not isinstance(given, CollectiveOpSet) or _TRANSPOSED.get(given.forward) is not given.backward:
        raise ValueError(f"{op}: {name} is {given!r}. Pass noop_collective_op_set, or one from CollectiveOpSet.create.")
    if not given.forward.is_none and global_mesh_resource().tpsp_resource is None:
        raise ValueError(
            f"{op}: {name} is {given.forward.name}, but the MeshResource has no tpsp_resource. Name the mesh axis "
            "that the collective runs along."
        )
    return given.forward
