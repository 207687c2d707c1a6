"""Shards a model among the ranks, and converts between their parts and the tensors that one process has."""

from typing import Any

import torch

from narrowgauge.cli.train.mesh import Mesh
from narrowgauge.cli.train.model import ByteModel
from narrowgauge.cli.train.settings import Settings
from narrowgauge.torch._data_parallel import pieces
from narrowgauge.torch._data_parallel.layouts import Layout, is_dtensor, local, splits_in

Tensors = dict[str, torch.Tensor]


def _seeded(settings: Settings, device: torch.device, *mesh: Mesh) -> ByteModel:
    torch.manual_seed(settings.seed)
    return ByteModel(settings, device, *mesh)


def _fully_shard(model: ByteModel, device: torch.device, group: Any) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    ranks = DeviceMesh.from_group(group, device.type)
    for module in (*model.layers, model):
        sharded: Any = fully_shard(module, mesh=ranks)
        # A rank's loss is its term of the mean, so that gradients and their FP8 scales are those of one process.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


class Shards:
    """`model` starts with this rank's part of the weights that one process would draw.

    A name is a key of its state dict. An optimizer's states lie as the parameter of that name does.
    """

    def __init__(self, settings: Settings, device: torch.device, mesh: Mesh) -> None:
        self.model = model = _seeded(settings, device, mesh)
        self._leads = mesh.rank == 0
        if mesh.shards is not None:
            _fully_shard(model, device, mesh.shards)
        splits = {f"{path}.{name}": split for path, each in model.named_modules() for name, split in splits_in(each)}
        self._layouts = {name: Layout(tensor, splits.get(name)) for name, tensor in model.named_buffers()}
        self._layouts |= {name: Layout(tensor, splits.get(name)) for name, tensor in model.named_parameters()}
        self._segments = {id(param): sizes for each in model.modules() for param, sizes in pieces.segments_in(each)}
        self.parameters = sum(
            torch.Size(self._layouts[name].whole_shape).numel() for name, _ in model.named_parameters()
        )
        if mesh.tensor is not None:
            self.load(_seeded(settings, device).state_dict())

    def _layout(self, name: str) -> Layout | None:
        layout = self._layouts.get(name)
        return layout if layout and (layout.split or is_dtensor(layout.param)) else None

    def whole(self, name: str, part: torch.Tensor) -> torch.Tensor:
        """Every rank calls it. Only the first one's result has values: it is on the host, if it had to be gathered."""
        if (layout := self._layout(name)) is None:
            return part
        whole = layout.gathered(local(part).detach())
        if layout.split and (segments := self._segments.get(id(layout.param))):
            dim, ranks = layout.split.dim, layout.split.group.size()
            stretches = whole.unflatten(dim, (ranks, -1)).split_with_sizes(segments, dim + 1)
            whole = torch.cat([stretch.flatten(dim, dim + 1) for stretch in stretches], dim)
        return whole.to("cpu" if self._leads else "meta")

    def part(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """The reverse, which takes no message."""
        if (layout := self._layout(name)) is None:
            return whole
        if whole.shape != layout.whole_shape:
            raise ValueError(f"{name} has shape {list(whole.shape)}, not {list(layout.whole_shape)}")
        like = layout.param
        if layout.split and (segments := self._segments.get(id(like))):
            dim, ranks = layout.split.dim, layout.split.group.size()
            stretches = whole.split_with_sizes([size * ranks for size in segments], dim)
            whole = torch.cat([stretch.unflatten(dim, (ranks, -1)) for stretch in stretches], dim + 1)
            whole = whole.flatten(dim, dim + 1)
        # A view would keep the whole on the device.
        part = layout.part_of(whole.to(like.device)).clone(memory_format=torch.contiguous_format)
        if is_dtensor(like):
            part = like.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return part

    def load(self, state: Tensors) -> None:
        self.model.load_state_dict({name: self.part(name, whole) for name, whole in state.items()})
