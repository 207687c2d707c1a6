"""Makes tensors as an outline declares them. A compiled graph relies on their strides and alignment unchecked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from narrowgauge._specs.outline import Layout

ALIGNMENT = 16  # The most that a plan tells apart.

Shape = tuple[Any, ...]


def layout_of(dtype: str, shape: Sequence[int], strides: Sequence[int] | None) -> Layout:
    """`strides` are None if it is contiguous."""
    if strides is None or not any(strides):
        return Layout(dtype, len(shape), hollow=strides is not None)
    return Layout(dtype, len(shape), tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis])))


def shapes_of(layouts: Sequence[Layout], sizes: Sequence[Any]) -> Iterator[Shape]:
    start = 0
    for layout in layouts:
        yield tuple(sizes[start : start + layout.rank])
        start += layout.rank


def empty(layout: Layout, shape: Shape, device: Any) -> torch.Tensor:
    dtype = getattr(torch, layout.dtype)
    if layout.hollow:
        return torch.empty_strided(shape, [0] * layout.rank, dtype=dtype, device=device)
    return torch.empty_permuted(shape, layout.order or [*range(layout.rank)], dtype=dtype, device=device)


def conformed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A plan for other sizes than the traced ones may order the axes otherwise. That costs a copy."""
    if layout.hollow or (tensor if layout.order is None else tensor.permute(layout.order)).is_contiguous():
        return tensor
    return empty(layout, tensor.shape, tensor.device).copy_(tensor)


def copied(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """An aligned copy with these strides, under which equal elements may share memory."""
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def aligned(tensor: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
    """A compiler may move or recompute what it saves, but a backward pass is planned for the forward one's strides."""
    if tensor.data_ptr() % ALIGNMENT == 0 and (strides is None or tensor.stride() == strides):
        return tensor
    return copied(tensor, strides or tensor.stride())


def placeholder(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], device: torch.device) -> torch.Tensor:
    """For planning, which never reads a tensor: it has an aligned address, but no memory."""
    anchor = torch.empty(1, dtype=dtype, device="cpu" if device.type == "meta" else device)
    elements = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(anchor.data_ptr(), anchor.device, elements * dtype.itemsize)
    return anchor.set_(storage, 0, shape, strides)
