"""Collectives. Only a group of one rank is supported, in which each returns its input."""

from typing import Any

import torch

from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["AllGather", "AllReduce", "ReduceScatter"]


def require_one_rank(op: str, name: str, group: Any) -> None:
    """None stands for all ranks."""
    distributed = torch.distributed
    if group is None:
        ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    elif isinstance(group, distributed.ProcessGroup):
        ranks = group.size()
    else:
        raise TypeError(f"{op}: {name} is of type {type(group).__name__}. Pass a ProcessGroup, or None for all ranks.")
    if ranks > 1:
        raise NotImplementedError(f"{op}: {name} has {ranks} ranks, which is not supported. Pass a group of one rank.")


class _Collective(NativeOperation):
    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        self.process_group = process_group
        self._check_group()

    def _check_group(self) -> None:
        """Again when it runs, since the default group may have been made since."""
        require_one_rank(self._op, "process_group", self.process_group)

    def _is_view(self) -> bool:
        return True

    def _view(self, x: torch.Tensor) -> torch.Tensor:
        self._check_group()
        return super()._view(x)

    def _stage(self, blocks: Blocks) -> None:
        self._check_group()


class AllGather(_Collective):
    """Joins the ranks' inputs along their first axis."""


class ReduceScatter(_Collective):
    """Sums the ranks' inputs, and leaves each rank its part of the first axis."""


class AllReduce(_Collective):
    """Sums the ranks' inputs and, with `reduce_in_backward`, their gradients."""

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)
        self.reduce_in_backward = reduce_in_backward
