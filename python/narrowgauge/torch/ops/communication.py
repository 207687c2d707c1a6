"""Collectives. A `process_group` of None stands for all ranks."""

from typing import Any, ClassVar

from narrowgauge._specs import chain
from narrowgauge.torch import _ranks
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["AllGather", "AllReduce", "ReduceScatter"]


class _Collective(NativeOperation):
    _collective: ClassVar[str]

    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        _ranks.check_group(self._op, "process_group", process_group)
        self.process_group = process_group

    def _group(self) -> Any:
        """Looked up when it runs, since the default group may be made after the operation."""
        return _ranks.group_or_world(self._op, "process_group", self.process_group)

    def _is_view(self) -> bool:
        return (group := self._group()) is None or group.size() < _ranks.LEAST_RANKS

    def _stage(self, blocks: Blocks) -> chain.Options | None:
        ranks = _ranks.ranks_of(self._group())
        return None if ranks is None else chain.Communicate(self._collective, ranks)


class AllGather(_Collective):
    """Joins the ranks' inputs along their first axis. Its gradient is a reduce-scatter."""

    _collective = "all_gather"


class ReduceScatter(_Collective):
    """Sums the ranks' inputs, and leaves each rank its part of the first axis. Its gradient is an all-gather."""

    _collective = "reduce_scatter"


class AllReduce(_Collective):
    """Sums the ranks' inputs, for work that every rank then does alike.

    The gradient therefore passes unchanged. As in Transformer Engine, it does so under either `reduce_in_backward`.
    """

    _collective = "sum"

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)
        self.reduce_in_backward = reduce_in_backward
