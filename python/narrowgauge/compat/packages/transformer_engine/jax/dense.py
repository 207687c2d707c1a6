"""Matrix products."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax import _kernels
from narrowgauge.jax import dense as _native
from narrowgauge.jax._kernels import Kernel
from narrowgauge.jax._mesh import Axes
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.dense import ContractingDims
from narrowgauge.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowgauge.jax.sharding import W_FSDP_AXES, W_TP_AXES

from .cpp_extensions.gemm import CollectiveOpSet, forward_of, noop_collective_op_set

__all__ = ["dense", "grouped_dense"]
__getattr__ = missing(__name__)

_MOST_STACKED = 3  # An axis this short stacks matrices, such as those of queries, keys and values.


def _shared_out(kernel: Kernel, contracted: Sequence[int], by_inputs: bool) -> Axes:
    """Logical axes that split a kernel's inputs or its outputs over the tensor axis, and the others as FSDP does."""
    inputs = sorted(contracted)
    outputs = [axis for axis in range(kernel.ndim) if axis not in inputs]
    names: list[str | None] = [None] * kernel.ndim
    for name, axes in zip((W_TP_AXES, W_FSDP_AXES), (inputs, outputs) if by_inputs else (outputs, inputs), strict=True):
        if axes:
            names[next((axis for axis in axes if kernel.shape[axis] > _MOST_STACKED), axes[-1])] = name
    return names


def dense(
    x: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Axes = None,
    kernel_axes: Axes = None,
    output_axes: Axes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """Without `kernel_axes`, the collective says how the kernel is shared out."""
    op = "dense"
    collective = forward_of(op, "collective_op_set", collective_op_set)
    if not (collective.is_none or kernel_axes):
        kernel = _kernels.checked(op, "kernel", kernel)
        _, contracted = _native._contracted(op, contracting_dims, as_array(op, "the input", x), kernel)
        kernel_axes = _shared_out(kernel, contracted, collective.is_reduce_scatter)
    placement = transpose_batch_sequence, input_axes, kernel_axes, output_axes
    return _native.dense(x, kernel, bias, contracting_dims, *placement, quantizer_set=quantizer_set)


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    contracting_dims: ContractingDims = ((1,), (1,)),
    bias: jax.Array | None = None,
    kernel_amax: jax.Array | None = None,
    precision: jax.lax.Precision | None = jax.lax.Precision.DEFAULT,
    preferred_element_type: Any = None,
    group_offset: jax.Array | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> jax.Array:
    """`kernel_fsdp_info` is an axis of the enclosing `shard_map`, and the kernel's axis to gather along it."""
    op = "grouped_dense"
    _arguments.refuse(op, group_offset=group_offset)
    _arguments.choose(op, "precision", precision, (None, *jax.lax.Precision))
    x = as_array(op, "the input", x)
    dtype = x.dtype if preferred_element_type is None else jnp.dtype(preferred_element_type)
    if dtype != x.dtype:  # FP32 holds every operand, so the sums are rounded once.
        _arguments.choose(op, "preferred_element_type", dtype.name, ("float32", "bfloat16", "float16"))
        x = x.astype(jnp.float32)
    mesh_axis, axis = kernel_fsdp_info
    if mesh_axis is not None:
        kernel = jax.lax.all_gather(kernel, mesh_axis, axis=axis, tiled=True)
    is_exact = precision in (jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST)
    with jax.default_matmul_precision("highest") if is_exact else nullcontext():
        y = _native.grouped_dense(
            x, kernel, group_sizes, contracting_dims, bias, quantizer_set=quantizer_set, kernel_amax=kernel_amax
        )
    return y.astype(dtype)
