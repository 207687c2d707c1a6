"""Activations that wait on the host."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.cpu_offload import (
    ManualOffloadSynchronizer,
    get_cpu_offload_context,
    is_cpu_offload_enabled,
    mark_not_offload,
)

__all__ = ["ManualOffloadSynchronizer", "get_cpu_offload_context", "is_cpu_offload_enabled", "mark_not_offload"]
__getattr__ = missing(__name__)
