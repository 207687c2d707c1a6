"""A kernel of any rank, as the matrix of a linear stage."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from narrowgauge import _specs
from narrowgauge.jax._blocks import Blocks
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.quantize import QuantizerSet, ScaledTensor

Kernel = jax.Array | ScaledTensor


def checked(op: str, name: str, kernel: Any) -> Kernel:
    return kernel if isinstance(kernel, ScaledTensor) else as_array(op, name, kernel)


def add(
    blocks: Blocks, name: str, kernel: Kernel, bias: Any, quantizer_set: QuantizerSet, contracted: Sequence[int] = (0,)
) -> _specs.Linear:
    """The other axes of `kernel` are the features, which is the shape of `bias`."""
    op, axes, contracted = blocks.op, list(range(kernel.ndim)), list(contracted)
    if kernel.ndim < len(contracted):
        raise ValueError(f"{op}: {name} has shape {list(kernel.shape)}. Pass one of [in_features, ...].")
    others = [axis for axis in axes if axis not in contracted]
    features = [kernel.shape[axis] for axis in others]
    if bias is not None and list(as_array(op, "bias", bias).shape) == features:
        bias = bias.ravel()
    transposed = not others or others + contracted != axes
    first, last = (contracted, others) if transposed else (others, contracted)
    if not isinstance(kernel, ScaledTensor):
        shape = [math.prod(kernel.shape[axis] for axis in part) for part in (first, last)]
        kernel = kernel.transpose(first + last).reshape(shape)
    elif first + last != axes or kernel.flatten_axis % kernel.ndim != len(first):
        raise ValueError(
            f"{op}: {name} was quantized with flatten_axis {kernel.flatten_axis}, but its axes {contracted} are "
            "contracted. Quantize it so that those are all that lie on one side of flatten_axis."
        )
    return blocks.add_linear(kernel, bias, quantizer_set, name, transposed)
