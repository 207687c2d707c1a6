"""The collective that goes with a product. It is JAX's own, and XLA's scheduler overlaps it."""

import enum
from dataclasses import dataclass
from typing import Self

import jax

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax.sharding import global_mesh_resource

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]
__getattr__ = missing(__name__)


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


def forward_of(op: str, name: str, given: object) -> CollectiveOp:
    """Checks a set. Its backward collective is the forward one's transpose, which JAX derives."""
    if not isinstance(given, CollectiveOpSet) or _TRANSPOSED.get(given.forward) is not given.backward:
        raise ValueError(f"{op}: {name} is {given!r}. Pass noop_collective_op_set, or one from CollectiveOpSet.create.")
    if not given.forward.is_none and global_mesh_resource().tpsp_resource is None:
        raise ValueError(
            f"{op}: {name} is {given.forward.name}, but the MeshResource has no tpsp_resource. Name the mesh axis "
            "that the collective runs along."
        )
    return given.forward


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    num_max_streams: int = 3,
    compute_stream_priority: int = 0,
    communication_stream_priority: int = 0,
    num_sm_for_communication: int = 2,
    use_ce: bool = True,
    aggregate_all_gather: bool = False,
) -> None:
    """XLA makes its own communicators. So this checks that it sees the same devices, and refuses any tuning."""
    op = "collective_gemm_bootstrap"
    _arguments.choose(op, "num_total_devices", num_total_devices, [jax.device_count()])
    _arguments.choose(op, "num_devices_per_process", num_devices_per_process, [jax.local_device_count()])
    _arguments.choose(op, "process_id", process_id, [jax.process_index()])
    divisors = [size for size in range(1, num_total_devices + 1) if num_total_devices % size == 0]
    _arguments.choose(op, "tensor_parallel_size", tensor_parallel_size, divisors)
    _arguments.only(op, "num_max_streams", num_max_streams, 3)
    _arguments.only(op, "compute_stream_priority", compute_stream_priority, 0)
    _arguments.only(op, "communication_stream_priority", communication_stream_priority, 0)
    _arguments.only(op, "num_sm_for_communication", num_sm_for_communication, 2)
    _arguments.only(op, "use_ce", use_ce, True)
    _arguments.only(op, "aggregate_all_gather", aggregate_all_gather, False)
