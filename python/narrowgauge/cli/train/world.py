"""The processes of a run, and how their hosts agree, so that none waits for one that has given up."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from narrowgauge.cli.errors import OutOfMemoryError, UserError, describe, one_line

_LAUNCHER_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"

_Value = TypeVar("_Value")


class World:
    """Its messages go from host to host over gloo, and never wait for a GPU. Without a group, it is one process."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.is_launched = group is not None
        self.size: int = group.size() if self.is_launched else 1
        self.rank: int = group.rank() if self.is_launched else 0
        self.leads = self.rank == 0  # It holds the run's folder, and it alone prints and writes.

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank)) if self.is_launched else 0

    def gather(self, value: _Value) -> list[_Value]:
        everyones = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, value, self._group)
        return everyones

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        message = torch.tensor(number, dtype=torch.int64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self._group)
        return int(message)

    def any(self, holds: bool) -> bool:
        return bool(self.largest(holds))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A fault that any rank meets inside is raised on all. The ranks must not communicate inside."""
        fault = None
        try:
            yield
        except (UserError, OSError) as error:
            fault = describe(error)
        for rank, theirs in enumerate(self.gather(fault)):
            if theirs is not None:
                raise UserError(f"on rank {rank}, {theirs}" if rank else theirs)

    def require_alike(self, facts: dict[str, object]) -> None:
        """Each machine has a command line and files of its own."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if theirs[name] != first[name]):
                raise UserError(
                    f"{name} is {first[name]} on rank 0, but {theirs[name]} on rank {rank}. "
                    "Give every machine the same command and the same data."
                )


@contextlib.contextmanager
def joined() -> Iterator[World]:
    """The ranks that torchrun has started, or that the caller has joined already, or else this process."""
    if dist.is_available() and dist.is_initialized():
        yield World(dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo"))
        return
    if not all(name in os.environ for name in _LAUNCHER_VARIABLES):
        yield World()
        return
    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the ranks cannot reach each other ({one_line(error)}). Check torchrun's flags.") from None
    try:
        yield World(dist.group.WORLD)
        dist.barrier()  # Once a rank has exited with a status, torchrun ends the others.
    except OutOfMemoryError:
        raise  # The others are inside a step, for which destroying NCCL's groups would wait.
    except UserError:
        dist.destroy_process_group()
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise UserError(f"lost another rank ({one_line(error)}). Its own message has the cause.") from None
    dist.destroy_process_group()
