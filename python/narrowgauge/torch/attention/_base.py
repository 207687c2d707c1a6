"""The base of the modules that hold attention."""

from typing import Any

from narrowgauge import _arguments
from narrowgauge.torch._blocks import BlocksModule


class AttentionModule(BlocksModule):
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        _arguments.refuse(self._op, cp_group=cp_group, cp_global_ranks=cp_global_ranks, cp_stream=cp_stream)
        _arguments.only(self._op, "cp_comm_type", cp_comm_type, "p2p")
