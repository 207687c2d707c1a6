"""Expert parallelism: routed tokens travel to the ranks that hold their experts, and back.

A rank permutes its tokens by expert, which also orders them by rank, so one all-to-all sends them. They arrive by
rank and then by expert, and a sort of those chunks gives each expert its rows in the order that one process would.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from narrowgauge import _arguments
from narrowgauge._specs.routing import CountRoutesPass
from narrowgauge.torch import _ranks
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._data_parallel.layouts import has_others_among, replicating_ranks
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch._plans import plain, require_tensor
from narrowgauge.torch.grouped_linear import GroupedLinear, GroupedMLP
from narrowgauge.torch.permutation import moe_permute, moe_sort_chunks_by_index, moe_unpermute

_OP = "dispatch_tokens"


class _Exchange(NamedTuple):
    """One all-to-all, with the rows for each rank. Rows after those are spare: none is sent, and they arrive as 0."""

    group: Any
    sent: list[int]
    received: list[int]

    def reversed(self) -> "_Exchange":
        return _Exchange(self.group, self.received, self.sent)

    def run(self, rows: torch.Tensor, spare: int) -> torch.Tensor:
        total = sum(self.received)
        with torch.inference_mode(False):  # A back end's own threads write to it.
            result = rows.new_empty(total + spare, rows.shape[1])
        given = rows.detach()[: sum(self.sent)].contiguous()
        if self.group is None:
            result[:total] = given
        else:
            dist.all_to_all_single(result[:total], given, self.received, self.sent, self.group)
        result[total:].zero_()
        return result

    def __call__(self, rows: torch.Tensor, spare: int = 0) -> torch.Tensor:
        if self.group is None and len(rows) == sum(self.received) + spare:
            return rows
        return _Exchanged.apply(rows, self, spare)  # type: ignore[no-untyped-call,no-any-return]


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, exchange: _Exchange, spare: int) -> torch.Tensor:
        ctx.back, ctx.spare = exchange.reversed(), len(rows) - sum(exchange.sent)
        return exchange.run(rows, spare)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.back(plain(_OP, "the incoming gradient", gradient), ctx.spare), None, None


class TokenRoutes:
    """How `dispatch_tokens` moved the tokens. `m_splits` counts the rows of each of this rank's experts."""

    def __init__(
        self, tokens: torch.Size, row_id_map: torch.Tensor, exchange: _Exchange, arrivals: list[list[int]], spare: int
    ) -> None:
        """`arrivals` counts rows by the rank that they come from, and then by expert."""
        self._tokens, self._row_id_map, self._exchange, self._spare = tokens, row_id_map, exchange, spare
        self._by_rank, self._by_expert = arrivals, [[*counts] for counts in zip(*arrivals, strict=True)]
        self.m_splits = [sum(counts) for counts in self._by_expert]
        self.m_splits[-1] += spare

    def _to_experts(self, rows: torch.Tensor) -> torch.Tensor:
        return _transposed(self._exchange(rows, self._spare), self._by_rank, self._spare)

    def _from_experts(self, rows: torch.Tensor) -> torch.Tensor:
        return self._exchange.reversed()(_transposed(rows, self._by_expert, self._spare))


def _transposed(rows: torch.Tensor, sizes: list[list[int]], spare: int) -> torch.Tensor:
    """`rows` are chunks whose sizes make a table, read line by line. The result has them column by column."""
    height, width = len(sizes), len(sizes[0])
    if height == 1 or width == 1:
        return rows
    order = [line * width + column for column in range(width) for line in range(height)]
    return moe_sort_chunks_by_index(rows, [*(size for line in sizes for size in line), spare], [*order, len(order)])


@not_compiled
def dispatch_tokens(
    inp: torch.Tensor, routing_map: torch.Tensor, experts: GroupedLinear | GroupedMLP, row_multiple: int = 1
) -> tuple[torch.Tensor, TokenRoutes]:
    """The rows of this rank's `experts`, from the tokens of all ranks of their `ep_group`, which must each call it.

    `routing_map` is a mask [tokens, all experts]. Any rank may have no tokens, and any expert no rows. The host waits
    for the ranks' counts. Rows of zeros, which fall to the last expert, bring the result to a multiple of
    `row_multiple`, so that passes meet few shapes and keep their plans.
    """
    if not isinstance(experts, GroupedLinear | GroupedMLP):
        raise TypeError(f"{_OP}: experts is of type {type(experts).__name__}. Pass a GroupedLinear or a GroupedMLP.")
    share = experts._experts
    group = None if _ranks.ranks_of(share.group) is None else share.group
    table = _count_everywhere(inp, routing_map, experts, row_multiple, group)
    own = table[share.first // share.held]
    arrivals = [counts[share.first : share.first + share.held] for counts in table]
    sent = [sum(own[first : first + share.held]) for first in range(0, share.total, share.held)]
    exchange = _Exchange(group, sent, [*map(sum, arrivals)])
    rows, row_id_map = moe_permute(plain(_OP, "inp", inp), routing_map, sum(own))
    routes = TokenRoutes(inp.shape[:-1], row_id_map, exchange, arrivals, -sum(exchange.received) % row_multiple)
    return routes._to_experts(rows), routes


@not_compiled
def combine_tokens(inp: torch.Tensor, routes: TokenRoutes, merging_probs: torch.Tensor | None = None) -> torch.Tensor:
    """Sends the experts' results back, and sums each token's, weighted by `merging_probs` [tokens, all experts].

    Every rank that dispatched calls it, and every one must differentiate its result, even if that is empty.
    """
    op = "combine_tokens"
    if not isinstance(routes, TokenRoutes):
        raise TypeError(f"{op}: routes is of type {type(routes).__name__}. Pass what dispatch_tokens returned second.")
    inp, count = plain(op, "inp", inp), sum(routes.m_splits)
    if inp.ndim != 2 or len(inp) != count:
        raise ValueError(f"{op}: inp has shape {list(inp.shape)}. Pass the experts' {count} rows, as a matrix.")
    shape = (*routes._tokens, inp.shape[1])
    return moe_unpermute(routes._from_experts(inp), routes._row_id_map, merging_probs, shape)


class _Header(NamedTuple):
    """What a rank sends before its counts, so that all of them raise if one must."""

    is_sound: int = 0
    width: int = 0
    dtype: int = 0
    requires_grad: int = 0

    def __str__(self) -> str:
        return f"({self.width}, {DTYPES[self.dtype]}, {bool(self.requires_grad)})"


def _count_everywhere(inp: Any, routing_map: Any, experts: Any, row_multiple: Any, group: Any) -> list[list[int]]:
    """Each rank's number of routes to each expert."""
    fault = None
    try:
        counts = _count(inp, routing_map, experts, row_multiple)
        header = _Header(1, inp.shape[-1], DTYPES.index(inp.dtype), int(inp.requires_grad and torch.is_grad_enabled()))
    except (TypeError, ValueError) as error:
        if group is None:
            raise
        fault, header = error, _Header()
        counts = torch.zeros(experts._experts.total, dtype=torch.int32, device=experts._state_device())
    if group is None:
        return [counts.tolist()]
    with torch.inference_mode(False):
        own = torch.cat([counts.new_tensor(header), counts])
        _ranks.all_gather(everyones := own.new_empty(group.size() * len(own)), own, group)
    messages = everyones.view(group.size(), -1).tolist()
    if fault is not None:
        raise fault
    _compare([_Header(*message[: len(header)]) for message in messages])
    return [message[len(header) :] for message in messages]


def _compare(headers: list[_Header]) -> None:
    if faulty := [rank for rank, header in enumerate(headers) if not header.is_sound]:
        raise ValueError(f"{_OP}: the arguments of ep_group's ranks {faulty} were refused. See their errors.")
    if len({*headers}) > 1:
        raise ValueError(
            f"{_OP}: the width, dtype and requires_grad of inp are {', '.join(map(str, headers))} on the ranks of "
            "ep_group. Make them the same, even on a rank that has no tokens."
        )


def _count(inp: Any, routing_map: Any, experts: Any, row_multiple: Any) -> torch.Tensor:
    """Raises whatever a later step would, since by then the other ranks would be waiting."""
    _arguments.count(_OP, "row_multiple", row_multiple, least=1)
    for name, tensor in (("inp", inp), ("routing_map", routing_map)):
        require_tensor(_OP, name, tensor)
    _arguments.choose(_OP, "the dtype of inp", inp.dtype, DTYPES)
    if inp.ndim < 2:
        raise ValueError(f"{_OP}: inp has shape {list(inp.shape)}. Pass [tokens, width], or more leading axes.")
    shape = math.prod(inp.shape[:-1]), experts._experts.total
    if routing_map.shape != shape or routing_map.device != inp.device:
        raise ValueError(
            f"{_OP}: routing_map has shape {list(routing_map.shape)} on {routing_map.device}. Pass a mask of shape "
            f"{list(shape)} on {inp.device}, for the tokens of inp and the experts of all ranks."
        )
    _check_wrapper(experts)
    return Call(_OP, "routing_map", routing_map)(CountRoutesPass(0))


def _check_wrapper(experts: Any) -> None:
    group = experts._experts.group
    if group is not None and has_others_among(group, replicating_ranks(experts.parameters())):
        raise ValueError(
            f"{_OP}: DistributedDataParallel has the parameters of experts, and takes the different experts of "
            "ep_group's ranks for copies. Have it ignore them, or use fully_shard."
        )
