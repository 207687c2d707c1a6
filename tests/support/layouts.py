"""Tensors in awkward layouts, with guard bytes around and between their elements."""

import torch

from support.bounds import bits
from support.c_api import written

LAYOUTS = ["dense", "pitched", "unaligned", "transposed", "strided"]
# NaN in every floating-point format, and not the NaN that the kernels write.
POISON = 0xFF
GUARD = 256


def _allocate(shape, dtype, layout):
    assert layout in LAYOUTS
    axes = range(len(shape))
    strides = [0] * len(shape)
    step = 2 if layout == "strided" else 1
    for axis in axes if layout == "transposed" else reversed(axes):
        strides[axis] = step
        step *= max(shape[axis], 1)
        if layout == "pitched" and axis == axes[-1]:
            step = (step // 16 + 1) * 16
    memory = torch.full([(step + 2 * GUARD) * dtype.itemsize], POISON, dtype=torch.uint8)
    return memory.view(dtype).as_strided(shape, strides, GUARD + (layout == "unaligned"))


def blank(shape, dtype=torch.float32, layout="dense"):
    """A poisoned output."""
    return written(_allocate(tuple(shape), dtype, layout))


def laid_out(values, layout):
    """An input. A dense one has no guards, so that compute-sanitizer sees a read past its end."""
    if layout == "dense":
        return values.contiguous()
    tensor = _allocate(values.shape, values.dtype, layout)
    bits(tensor).copy_(bits(values))
    return tensor


def state(values, layout="dense"):
    """A tensor that is both read and written."""
    values = torch.as_tensor(values)
    tensor = blank(values.shape, values.dtype, layout)
    bits(tensor).copy_(bits(values))
    return tensor


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape)).to(dtype)
