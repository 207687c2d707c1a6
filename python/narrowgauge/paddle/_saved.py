"""Keeps a pass's tensors for backward, and makes up for what a `PyLayer` does not do for them."""

import weakref
from typing import Any

import paddle

from narrowgauge._plans import Slots, span


class Saved:
    """The tensors themselves are in the node's context, where saved-tensor hooks see them."""

    def __init__(self, ctx: Any, kept: Slots, results: Slots) -> None:
        present = [tensor for tensor in kept if tensor is not None]
        self._is_present = [tensor is not None for tensor in kept]
        self._versions = [(weakref.ref(tensor), tensor.inplace_version) for tensor in present]
        self._layouts = [None if _is_dense(tensor) else (tensor.shape, tensor.strides) for tensor in present]
        for index, (tensor, layout) in enumerate(zip(present, self._layouts, strict=True)):
            if layout:  # Paddle's recomputation forgets strides, so it is given the memory that they span.
                present[index] = tensor.detach().as_strided([span(*layout)], [1], tensor.offset)
            elif any(tensor is result for result in results):  # One that its own node held would never be freed.
                present[index] = tensor.detach()
        ctx.save_for_backward(*present)

    def restore(self, op: str, ctx: Any) -> Slots:
        for reference, version in self._versions:
            tensor = reference()
            if tensor is not None and tensor.inplace_version != version:
                raise RuntimeError(
                    f"{op}: a tensor of shape {list(tensor.shape)} that backward reads was changed in place after the "
                    "forward pass. Change a copy of it."
                )
        present = (
            tensor.as_strided(*layout, tensor.offset) if layout else tensor
            for tensor, layout in zip(ctx.saved_tensor() if self._layouts else (), self._layouts, strict=True)
        )
        return tuple([next(present) if is_present else None for is_present in self._is_present])


def _is_dense(tensor: paddle.Tensor) -> bool:
    return bool(tensor.is_contiguous() or 0 in tensor.shape)
