"""Follows FSDP2, which sets each parameter to its shard or to the gathered whole, four times a step."""

from typing import Any

import torch

from narrowgauge.torch._data_parallel.layouts import is_dtensor


class Swapping(torch.nn.Module):
    """Passes look their parameters up on every call, so a swap leaves their descriptions and caches as they are.

    FSDP2 assigns its DTensors, whereas PyTorch's tensor-parallel styles register theirs.
    """

    _is_assigning = False  # A DTensor, which `register_parameter` is about to be given.

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, torch.nn.Parameter):
            return super().__setattr__(name, value)
        if name not in vars(self).get("_mesh_axes", ()):
            whole = vars(self).get("_parameters", {}).get(name)
            vars(self)["_is_assigning"] = is_dtensor(value)
            try:
                super().__setattr__(name, value)
            finally:
                del vars(self)["_is_assigning"]
            if whole is None or not is_dtensor(value):
                return
            vars(self).setdefault("_mesh_axes", {})[name] = _mesh_axes(value)
            self._begin_sharding(name, whole)
        self._swap(name, value)

    def _is_shard(self, name: str, param: torch.Tensor) -> bool:
        """A gathered parameter's mesh has fewer axes, if it is a DTensor at all."""
        return is_dtensor(param) and _mesh_axes(param) == vars(self).get("_mesh_axes", {}).get(name)

    def _begin_sharding(self, name: str, whole: torch.Tensor) -> None:
        """A shard has just taken the place of `whole`."""

    def _swap(self, name: str, param: torch.nn.Parameter) -> None:
        self._parameters[name] = param


def _mesh_axes(param: Any) -> int:
    return len(param.placements)
