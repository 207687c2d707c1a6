"""The collective that goes with a product. It is JAX's own, and XLA's scheduler overlaps it."""

import jax

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax.collectives import CollectiveOp, CollectiveOpSet, noop_collective_op_set

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]
__getattr__ = missing(__name__)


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
