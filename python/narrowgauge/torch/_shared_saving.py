"""Keeps a tensor that all ranks have for backward in equal parts, one on each."""

from typing import Any, NamedTuple

import torch

from narrowgauge.torch import _ranks


class _Part(NamedTuple):
    values: torch.Tensor
    shape: torch.Size
    strides: tuple[int, ...]


class SharedSaving(torch.autograd.graph.saved_tensors_hooks):
    """Inside it, autograd saves only this rank's part of `tensor`, and gathers the whole when it is needed.

    Hooks that are already at work, such as those of CPU offload, get that part and all other tensors.
    """

    def __init__(self, tensor: torch.Tensor, group: Any) -> None:
        identity, size, rank = id(tensor), group.size(), group.rank()
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        pack_outer, unpack_outer = outer or (torch.Tensor.detach, lambda saved: saved)

        def pack(saved: torch.Tensor) -> Any:
            if id(saved) != identity:
                return pack_outer(saved)
            count = -(-saved.numel() // size)
            own = saved.detach().flatten()[rank * count : (rank + 1) * count]
            part = saved.new_zeros(count)
            part[: len(own)] = own
            return _Part(pack_outer(part), saved.shape, torch.empty_like(saved, device="meta").stride())

        def unpack(packed: Any) -> torch.Tensor:
            if not isinstance(packed, _Part):
                return unpack_outer(packed)
            part = unpack_outer(packed.values)
            flat = part.new_empty(len(part) * size)
            _ranks.all_gather(flat, part, group)
            whole = flat[: packed.shape.numel()].view(packed.shape)
            if whole.stride() == packed.strides:
                return whole
            return whole.new_empty_strided(packed.shape, packed.strides).copy_(whole)

        super().__init__(pack, unpack)
