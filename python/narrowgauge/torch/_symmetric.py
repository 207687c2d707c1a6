"""`symmetric_ar_type`: sums over GPUs that read each other's memory, which have less latency than NCCL's."""

import weakref
from typing import Any

import torch

_KERNELS = {
    "multimem_all_reduce": "multimem_all_reduce_",
    "two_shot": "two_shot_all_reduce_",
    "one_shot": "one_shot_all_reduce",
}
METHODS = tuple(_KERNELS)
_VECTOR = 8  # The kernels give each rank whole vectors, of at most so many elements.

# By group, and then by device and dtype. Those that were outgrown stay, since a CUDA graph may still use them.
_buffers: weakref.WeakKeyDictionary[Any, dict[Any, list[tuple[torch.Tensor, Any]]]] = weakref.WeakKeyDictionary()


def serves(is_nccl: bool, vector: torch.Tensor) -> bool:
    """Other ranks have no memory in common, or share a GPU. Their back end's own all-reduce gives the same sum."""
    return is_nccl and vector.is_cuda


def _allocate(size: int, dtype: torch.dtype, device: torch.device, group: Any) -> tuple[torch.Tensor, Any]:
    """A collective. Returns the buffer and its handle."""
    from torch.distributed import _symmetric_memory

    buffer = _symmetric_memory.empty(size, dtype=dtype, device=device).zero_()
    return buffer, _symmetric_memory.rendezvous(buffer, group)


def _kernel(method: str) -> Any:
    return getattr(torch.ops.symm_mem, _KERNELS[method])


def all_reduce(method: str, vector: torch.Tensor, group: Any) -> None:
    """Sums in place, on the current stream. All ranks pass the same sizes, so their buffers grow together."""
    if not len(vector):
        return
    dtype = torch.bfloat16 if vector.dtype == torch.bfloat16 else torch.float32  # The kernels have no other.
    size = len(vector) + -len(vector) % (_VECTOR * group.size())
    held = _buffers.setdefault(group, {}).setdefault((vector.device, dtype), [])
    if not held or len(held[-1][0]) < size:
        held.append(_allocate(max(size, 2 * len(held[-1][0])) if held else size, dtype, vector.device, group))
    buffer, handle = held[-1]
    if method == "multimem_all_reduce" and not handle.multicast_ptr:
        raise RuntimeError(
            f"narrowgauge: symmetric_ar_type is {method!r}, but these GPUs have no multicast, which needs an NVSwitch "
            "and Hopper or later. Pass 'two_shot', 'one_shot' or None."
        )
    buffer[: len(vector)].copy_(vector)
    buffer[len(vector) : size].zero_()
    vector.copy_(_kernel(method)(buffer[:size], "sum", group.group_name)[: len(vector)])
