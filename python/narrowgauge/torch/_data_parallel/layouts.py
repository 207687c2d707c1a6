"""Which part of a parameter a rank holds: by a DTensor's placements, and by its module's `tp_group` and `ep_group`."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from narrowgauge.torch import _ranks

# Those that ranks share. An optimizer is given parameters alone, and finds their modules here.
split_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or else the tensor. It is outside autograd."""
    return getattr(tensor, "_local_tensor", tensor)


class LocalParameters:
    """Looks up this rank's part of a module's parameter, inside autograd. A graph may have put that in its place."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> Any:
        param = self._parameters[name]
        return param.to_local() if is_dtensor(param) else param


def parameters_of(module: Any) -> Any:
    """The holder from which its passes read them."""
    return module._parameters if getattr(module, "_style", None) is None else LocalParameters(module._parameters)


def local_part(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """What this rank would hold of `whole` in the layout of the DTensor `like`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)._local_tensor


def _whole_of(part: torch.Tensor, like: Any) -> torch.Tensor:
    """The reverse. DTensor's own gather crashes gloo on a GPU, so FSDP2's usual rows do without it."""
    from torch.distributed.tensor import Shard

    if like.placements != (Shard(0),):
        spread = like.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        whole: torch.Tensor = spread.full_tensor()
        return whole
    group = like.device_mesh.get_group()
    rows = -(-like.shape[0] // group.size())  # The last ranks may have fewer.
    whole = part.new_empty(group.size() * rows, *like.shape[1:])
    if len(part) < rows:
        part = torch.cat([part, part.new_zeros(rows - len(part), *like.shape[1:])])
    _ranks.all_gather(whole, part.contiguous(), group)
    return whole[: like.shape[0]]


def sharding_groups(tensor: Any) -> tuple[dist.ProcessGroup, ...]:
    """The groups whose ranks hold different parts of a DTensor."""
    placements = enumerate(tensor.placements if is_dtensor(tensor) else ())
    axes = [axis for axis, placement in placements if not placement.is_replicate()]
    return tuple(tensor.device_mesh.get_group(axis) for axis in axes if tensor.device_mesh.size(axis) > 1)


def has_others_among(group: Any, ranks: Iterable[int]) -> bool:
    """Whether `ranks`, which are the world's and have this one, have any other of `group`."""
    return group is not None and len({*dist.get_process_group_ranks(group)}.intersection(ranks)) > 1


def replicating_ranks(params: Iterable[Any]) -> list[int]:
    """Those that the running DistributedDataParallel, if there is one, takes to hold copies of any of `params`."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or {*map(id, params)}.isdisjoint(map(id, wrapper._module_parameters)):
        return []
    return dist.get_process_group_ranks(wrapper.process_group)


class Split(NamedTuple):
    """Each rank of `group` has an equal share of the axis `dim`."""

    group: dist.ProcessGroup
    dim: int


def splits_in(module: Any) -> Iterator[tuple[str, Split]]:
    """By name, the module's own tensors that its `tp_group` shares out."""
    parallelism = getattr(module, "_parallelism", None)
    if parallelism is None or parallelism.size == 1:
        return
    if getattr(module, "parallel_mode", getattr(module, "tensor_parallel_mode", "given")) is None:
        return  # Its weight is marked as a column's, but is whole.
    parallelism.rank(type(module).__name__)  # It refuses a module that has not been given its group.
    for name, marks in getattr(module, "_marks", {}).items():
        if marks.get("tensor_model_parallel"):
            yield name, Split(parallelism.group, marks["partition_dim"])
    if "decay" in module._buffers:  # A Hyena mixer's, which has a row for each of its own filters.
        yield "decay", Split(parallelism.group, 0)


def refuse_as_copies(op: str, module: Any, name: str, ranks: list[int], owner: str) -> None:
    """`owner` is the data-parallel group that has `ranks`, and would mix their values of the parameter `name`."""
    if has_others_among(module._parallelism.group, ranks) and name in dict(splits_in(module)):
        raise ValueError(
            f"{op}: {owner} has the ranks {ranks}, but those of tp_group hold different shards of {name}. Give it only "
            "the ranks that hold the same one."
        )


class ExpertShare(NamedTuple):
    """Of `total` experts, each rank of `group` has `held`. This one's begin with number `first`."""

    group: Any
    total: int
    first: int
    held: int

    def __deepcopy__(self, memo: object) -> "ExpertShare":
        return self  # A module's copy is shared by the same ranks.


def expert_share_of(module: Any) -> ExpertShare | None:
    share = vars(module).get("_experts")  # A caller's own module may have anything under that name.
    return share if isinstance(share, ExpertShare) else None


def expert_group_of(module: Any) -> dist.ProcessGroup | None:
    return share.group if (share := expert_share_of(module)) else None


class Layout(NamedTuple):
    """That of one parameter, which its gradient and its optimizer's states share."""

    param: Any
    split: Split | None
    experts: dist.ProcessGroup | None = None  # Its other ranks have other experts' parameters in this one's place.

    @property
    def groups(self) -> tuple[dist.ProcessGroup, ...]:
        return sharding_groups(self.param) + ((self.split.group,) if self.split else ())

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = [*self.param.shape]
        if self.split:
            shape[self.split.dim] *= self.split.group.size()
        return tuple(shape)

    def gathered(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts, side by side."""
        like, whole = self.param, part
        if is_dtensor(like):
            whole = _whole_of(part, like)
        if self.split:
            parts = whole.new_empty(self.split.group.size(), *whole.shape)
            _ranks.all_gather(parts.flatten(0, 1), whole.contiguous(), self.split.group)
            whole = parts.movedim(0, self.split.dim).flatten(self.split.dim, self.split.dim + 1)
        return whole

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        if self.split:
            whole = whole.chunk(self.split.group.size(), self.split.dim)[self.split.group.rank()]
        return local_part(whole, self.param) if is_dtensor(self.param) else whole


def layouts_of(params: list[torch.Tensor]) -> list[Layout]:
    wanted = set(map(id, params))
    owners = [module for module in split_modules if not wanted.isdisjoint(map(id, module._parameters.values()))]
    splits = {id(module._parameters.get(name)): split for module in owners for name, split in splits_in(module)}
    experts = {id(param): expert_group_of(module) for module in owners for param in module._parameters.values()}
    return [Layout(param, splits.get(id(param)), experts.get(id(param))) for param in params]
