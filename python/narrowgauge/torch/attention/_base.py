"""The base of the modules that hold attention."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from narrowgauge._attention import MaskNames, kv_head_count
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch.attention._context_parallel import ContextParallelism, read_context
from narrowgauge.torch.attention._request import Request, read_request


class _Given(NamedTuple):
    group: Any = None
    global_ranks: list[int] | None = None
    stream: Any = None

    def __deepcopy__(self, memo: object) -> "_Given":
        return self


class AttentionModule(BlocksModule):
    _context = ContextParallelism()
    _given_context = _Given()

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """From now on the ranks of `cp_group` share each sequence, here and in the modules inside. None ends that.

        Rank r of P has chunks r and 2P - 1 - r of 2P, as `distributed.context_parallel_share` takes them, and
        `cu_seqlens_*` describe the whole. `cp_comm_type` is "p2p", "all_gather", "a2a", or "a2a+p2p" with a pair of
        groups. The gradients of parameters are to be summed over the ranks.
        """
        context = read_context(self._op, cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        ours = [module for module in self.modules() if isinstance(module, AttentionModule)]
        for module in ours:
            module._check_context(self._op, context)
        for module in ours:
            module._context = context
            module._given_context = _Given(cp_group, cp_global_ranks, cp_stream)
        for other in self.modules():  # A replacement may communicate by itself.
            if not isinstance(other, AttentionModule) and hasattr(type(other), "set_context_parallel_group"):
                replacement: Any = other
                replacement.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _read_heads(self, num_attention_heads: int, num_gqa_groups: int | None) -> None:
        op, share = self._op, self._parallelism.share
        self.num_gqa_groups = kv_head_count(op, num_attention_heads, num_gqa_groups)
        self.num_attention_heads = int(num_attention_heads)
        self.num_attention_heads_per_partition = share(op, "num_attention_heads", self.num_attention_heads)
        self.num_gqa_groups_per_partition = share(op, "num_gqa_groups", self.num_gqa_groups)

    def _read_request(
        self, arguments: Mapping[str, Any], names: MaskNames, mask_type: str, window: tuple[int, int]
    ) -> Request:
        """A subclass that amends a call's arguments here, and not in a `forward` of its own, can still be fused."""
        return read_request(arguments, names, mask_type, window)

    def _check_context(self, op: str, context: ContextParallelism) -> None:
        """Raises if the module's own options rule it out."""

    @property
    def cp_group(self) -> Any:
        return self._given_context.group

    @cp_group.setter
    def cp_group(self, group: Any) -> None:
        AttentionModule.set_context_parallel_group(self, group, None, self.cp_stream, self.cp_comm_type)

    @property
    def cp_comm_type(self) -> str:
        return self._context.comm_type

    @cp_comm_type.setter
    def cp_comm_type(self, comm_type: str) -> None:
        """Subclasses also assign it before they are initialized."""
        if self.cp_group is None:
            vars(self)["_context"] = read_context(type(self).__name__, None, None, None, comm_type)
        else:
            AttentionModule.set_context_parallel_group(self, *self._given_context, comm_type)

    @property
    def cp_global_ranks(self) -> list[int] | None:
        return self._given_context.global_ranks

    @property
    def cp_stream(self) -> Any:
        return self._given_context.stream
