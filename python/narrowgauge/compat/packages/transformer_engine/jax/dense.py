"""Matrix products."""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax import dense as _native
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.dense import ContractingDims, dense
from narrowgauge.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = ["dense", "grouped_dense"]
__getattr__ = missing(__name__)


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
