"""Tensor and sequence parallelism: a layer's group of ranks, and the collectives at the ends of a block."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import paddle
from paddle import distributed
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from narrowgauge import _arguments
from narrowgauge.paddle._once import Once
from narrowgauge.paddle._settings import without_amp

# The generator that `fleet.init` seeds differently on each rank, for the shards of parameters.
SHARD_GENERATOR = "model_parallel_rng"


def check_group(op: str, name: str, group: Any) -> None:
    if group is not None and not isinstance(group, distributed.communication.group.Group):
        raise TypeError(f"{op}: {name} is {_arguments.show(group)}. Pass a group of paddle.distributed, or None.")


def using_generator(op: str, name: str | None) -> AbstractContextManager[Any]:
    """Draws from the generator of this name in Paddle's tracker, or with None from the current one."""
    if name is None:
        return nullcontext()
    tracker = get_rng_state_tracker()
    if name not in tracker.states_:
        raise ValueError(
            f"{op}: it is tensor-parallel, and draws from the generator '{name}', which does not exist. Call "
            f"paddle.distributed.fleet.meta_parallel.get_rng_state_tracker().add('{name}', seed) first."
        )
    context: AbstractContextManager[Any] = tracker.rng_state(name)
    return context


def mark_shard(parameter: paddle.Tensor | None, axis: int) -> None:
    """Fleet then neither broadcasts it, nor counts it as a copy in a gradient's norm."""
    if parameter is not None:
        parameter.is_distributed, parameter.split_axis = True, axis


def mark_sequence_parallel(*parameters: paddle.Tensor | None) -> None:
    """Each rank has its own tokens' part of their gradients, which Paddle's hooks sum."""
    for parameter in parameters:
        if parameter is not None:
            parameter.sequence_parallel = True


class Ranks(NamedTuple):
    """Those that share a layer. With `sequence_parallel`, each holds a part of the first axis between blocks."""

    group: Any = None
    size: int = 1
    sequence_parallel: bool = False

    @classmethod
    def of(cls, op: str, option: str, wanted: bool, group: Any, sequence_parallel: bool) -> "Ranks":
        """`option` is the argument that asks for parallelism. With no `group`, it is the one that fleet has set up."""
        check_group(op, "tp_group", group)
        if group is None and (wanted or sequence_parallel) and topology._HYBRID_PARALLEL_GROUP is not None:
            group = topology._HYBRID_PARALLEL_GROUP.get_model_parallel_group()
        if group is None and wanted and distributed.is_initialized():
            raise ValueError(f"{op}: tp_group is None, and fleet has set up none. Pass one, or call fleet.init().")
        if group is None or group.nranks == 1:
            return cls()
        if not wanted:
            name = "sequence_parallel is True" if sequence_parallel else "tp_group is given"
            raise ValueError(f"{op}: {name}, for {group.nranks} ranks, but nothing is sharded. Pass {option} too.")
        return cls(group, group.nranks, bool(sequence_parallel))

    def share(self, op: str, name: str, whole: int) -> int:
        if whole % self.size:
            raise ValueError(f"{op}: {name} is {whole}. Pass a multiple of the {self.size} ranks that share it.")
        return whole // self.size

    def generator(self, name: str) -> str | None:
        """A layer on one rank draws from the current generator."""
        return name if self.size > 1 else None

    def enter(self, op: str, x: paddle.Tensor) -> paddle.Tensor:
        """The whole input of a column-parallel product."""
        if self.sequence_parallel:
            return _exchange(op, x, self._gather, self._sum_and_scatter)
        return _exchange(op, x, _itself, self._sum)

    def leave(self, op: str, partial: paddle.Tensor) -> paddle.Tensor:
        """The sum of the outputs of a row-parallel product."""
        if not self.sequence_parallel:
            return _exchange(op, partial, self._sum, _itself)
        self.share(op, "the length of the input's first axis", partial.shape[0])
        return _exchange(op, partial, self._sum_and_scatter, self._gather)

    def join_columns(self, op: str, columns: paddle.Tensor) -> paddle.Tensor:
        return _exchange(op, columns, lambda x: self._gather(x, -1), lambda whole: self._own_part(whole, -1))

    def _sum(self, x: paddle.Tensor) -> paddle.Tensor:
        """In place: a pass has just made `x`, and nothing else reads it."""
        distributed.all_reduce(x, group=self.group)
        return x

    def _gather(self, x: paddle.Tensor, axis: int = 0) -> paddle.Tensor:
        whole = paddle.empty([self.size * x.shape[0], *x.shape[1:]], x.dtype, device=x.place)
        self.group.process_group.all_gather_into_tensor(whole, x, True).wait()
        return whole if axis == 0 else paddle.concat(whole.chunk(self.size), axis)

    def _sum_and_scatter(self, x: paddle.Tensor) -> paddle.Tensor:
        if not x.place.is_gpu_place():  # gloo has no reduce-scatter.
            return self._own_part(self._sum(x), 0)
        part = paddle.empty([x.shape[0] // self.size, *x.shape[1:]], x.dtype, device=x.place)
        distributed.stream.reduce_scatter(part, x, group=self.group, use_calc_stream=True)
        return part

    def _own_part(self, whole: paddle.Tensor, axis: int) -> paddle.Tensor:
        return whole.chunk(self.size, axis)[self.group.rank].contiguous()


def _itself(x: paddle.Tensor) -> paddle.Tensor:
    return x


_Step = Callable[[paddle.Tensor], paddle.Tensor]


def _exchange(op: str, x: paddle.Tensor, step: _Step, adjoint: _Step) -> paddle.Tensor:
    once = Once(op)
    once.guard(result := _Collective.apply(x, step, adjoint, once))
    return result


class _Collective(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, step: _Step, adjoint: _Step, once: Once) -> paddle.Tensor:
        ctx.adjoint, ctx.once = adjoint, once
        with without_amp():
            # Paddle would take a result that is `x`, or `x` detached, for a change in place. A view is neither.
            return step(x.contiguous().view(x.shape))

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        ctx.once.is_spent = True
        with without_amp():
            return ctx.adjoint(gradient.contiguous())
