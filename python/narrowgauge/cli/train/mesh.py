"""A rank's place in a layout: its groups, and its share of a batch."""

import dataclasses
import socket
from typing import Any

import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge.cli.train.layout import Layout
from narrowgauge.cli.train.world import World


@dataclasses.dataclass(frozen=True)
class Mesh:
    """A process that was not launched as a rank has no groups."""

    layout: Layout = dataclasses.field(default_factory=Layout)
    rank: int = 0
    everyone: Any = None
    shards: Any = None  # The ranks that have different tokens. FSDP2 shards the parameters among them.
    context: Any = None
    tensor: Any = None

    @classmethod
    def connect(cls, world: World, layout: Layout, device: torch.device) -> "Mesh":
        if not world.is_launched:
            return cls()
        backend = _backend(world, device)

        def own(rows: torch.Tensor) -> Any:
            return dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend)[0]

        grid = torch.arange(world.size, device="cpu").view(layout.data, layout.context, layout.tensor)
        return cls(
            layout,
            world.rank,
            everyone=own(grid.view(1, -1)),
            shards=own(grid.flatten(0, 1).T),
            context=own(grid.mT.flatten(0, 1)) if layout.context > 1 else None,
            tensor=own(grid.flatten(0, 1)) if layout.tensor > 1 else None,
        )

    @property
    def shares(self) -> int:
        """Of a batch."""
        return self.layout.data * self.layout.context

    @property
    def own_share(self) -> int:
        return self.rank // self.layout.tensor

    def share_of(self, tokens: torch.Tensor) -> torch.Tensor:
        """This rank's part of [batch, context]."""
        rows = tokens.chunk(self.layout.data)[self.own_share // self.layout.context]
        return ng.distributed.context_parallel_share(rows, self.context, dim=1)

    def total(self, own: torch.Tensor) -> torch.Tensor:
        """The sum of a value over the shares of a batch. The host does not wait for NCCL."""
        if self.shards is None:
            return own
        total = own.clone()
        dist.all_reduce(total, group=self.shards)
        return total


ALONE = Mesh()


def _backend(world: World, device: torch.device) -> str:
    """NCCL refuses ranks that share a GPU."""
    if device.type != "cuda":
        return "gloo"
    gpus = world.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    return "nccl" if len(set(gpus)) == len(gpus) and dist.is_nccl_available() else "gloo"
