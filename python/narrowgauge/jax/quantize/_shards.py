"""Quantizes a weight whose elements are spread over devices, so that only its codes have to be gathered."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _arguments
from narrowgauge._specs.tensor import PartialAmaxPass, PartialCastPass, Shard, amax_count
from narrowgauge.jax import _manual
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Role, as_array
from narrowgauge.jax.quantize._quantizers import Quantizer, checked_quantizer
from narrowgauge.jax.quantize._tensors import Lines, ScaledTensor, matrix_shape


def _describe(
    call: Call,
    shard: Any,
    start: int,
    shape: Sequence[int],
    quantizer: Quantizer,
    amax: Any,
    columnwise: bool,
    dtype: Any,
) -> Shard:
    op = call.op
    values = call.add_constant("shard", shard)
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"{op}: shape is {_arguments.show(shape)}. Pass the rows and the columns of the matrix.")
    rows, cols = (_arguments.count(op, "a size in shape", size) for size in shape)
    spec = checked_quantizer(op, quantizer).spec
    if amax is None:
        amax = jnp.zeros(amax_count(spec, *((cols, rows) if columnwise else (rows, cols))), jnp.float32)
    slots = quantizer._add_scale(call), call.add("amax", amax, role=Role.STATE)
    rounding = jnp.dtype(dtype or call.arrays[0].dtype).name
    return Shard(values, _arguments.count(op, "start", start), rows, cols, rounding, spec, *slots, bool(columnwise))


def partial_amax(
    shard: jax.Array,
    start: int,
    shape: Sequence[int],
    quantizer: Quantizer,
    columnwise: bool = False,
    dtype: Any = None,
) -> jax.Array:
    """The amax of a matrix and then those of its blocks, as far as the vector `shard` of its elements has them.

    `shard` begins at element `start` in row-major order, and is first rounded to `dtype`. With `columnwise`, blocks run
    down the columns.
    """
    call = Call("partial_amax")
    return call(PartialAmaxPass(_describe(call, shard, start, shape, quantizer, None, columnwise, dtype)))[0]


def joined_amax(amax: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """Over the devices along `axes`. Magnitudes compare as their bits do, and a maximum of integers keeps a NaN."""
    joined: jax.Array = jax.lax.pmax(amax.view(jnp.int32), axes).view(jnp.float32) if axes else amax
    return joined


def partial_cast(
    shard: jax.Array,
    start: int,
    shape: Sequence[int],
    quantizer: Quantizer,
    amax: jax.Array,
    columnwise: bool = False,
    dtype: Any = None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The shard's codes in its own order, the whole matrix's `scale_inv`, and its scale if it has only one.

    `amax` is the maximum of `partial_amax` over all shards.
    """
    call = Call("partial_cast")
    described = _describe(call, shard, start, shape, quantizer, as_array(call.op, "amax", amax), columnwise, dtype)
    store = functools.partial(quantizer.quantize, is_rowwise=not columnwise, is_colwise=columnwise)
    whole = jax.eval_shape(store, jax.ShapeDtypeStruct(shape, jnp.float32))
    scales = (whole.columnwise if columnwise else whole.rowwise).scale_inv
    codes = jax.ShapeDtypeStruct([shard.size // (2 if quantizer.spec.scaling == "nvfp4" else 1)], jnp.uint8)
    slots: list[Any] = [
        None if like is None else call.add(name, jnp.zeros(like.shape, like.dtype), role=Role.STATE)
        for name, like in (("codes", codes), ("scale_inv", scales), ("scale", whole.scale))
    ]
    _, data, scale_inv, *scale = call(PartialCastPass(described, *slots))
    return data, scale_inv, scale[0] if scale else None


def gather_quantized(
    shard: jax.Array,
    shape: Sequence[int],
    quantizer: Quantizer,
    axis_name: Hashable,
    dtype: Any = None,
    flatten_axis: int = -1,
) -> ScaledTensor:
    """Inside `shard_map`: the weight whose elements, in row-major order, are the `shard`s along `axis_name`.

    It has the bits of quantizing the whole weight after rounding it to `dtype`. Only codes and amaxes cross the mesh.
    As a kernel, its gradient is summed over the axis and scattered to the shards.
    """
    op = "gather_quantized"
    shard, shape, count = as_array(op, "shard", shard), tuple(shape), jax.lax.axis_size(axis_name)
    if shard.size * count != math.prod(shape):
        raise ValueError(
            f"{op}: shard has {shard.size} elements on each of {count} devices, but shape is {list(shape)}. Give each "
            "device an equal part."
        )
    spec, matrix = checked_quantizer(op, quantizer).spec, matrix_shape(shape, flatten_axis)
    values = jax.lax.stop_gradient(shard.ravel())

    def on_each_device(function: Any, *arguments: Any, **options: Any) -> Any:
        """A plan fixes the shard's start."""
        branches = [
            functools.partial(function, values, rank * shard.size, matrix, quantizer, *arguments, **options)
            for rank in range(count)
        ]
        return jax.lax.switch(jax.lax.axis_index(axis_name), branches)

    def lines(columnwise: bool) -> tuple[Lines, jax.Array | None]:
        own = on_each_device(partial_amax, columnwise=columnwise, dtype=dtype)
        amax = joined_amax(own, (axis_name,))
        amax = _manual.vary(amax, _manual.varying_axes(own))
        codes, scale_inv, scale = on_each_device(partial_cast, amax, columnwise=columnwise, dtype=dtype)
        data = jax.lax.all_gather(codes, axis_name, tiled=True).reshape(matrix[0], -1)
        return Lines(data.T if columnwise else data, scale_inv, amax[:1] if spec.scaling == "nvfp4" else None), scale

    rowwise, scale = lines(False)
    # Where a scale serves a square or the whole matrix, the other orientation follows from this one without loss.
    columnwise = lines(True)[0] if spec.scaling in ("mxfp8", "block") and not spec.square else None
    stand_in = jax.lax.all_gather(shard.ravel(), axis_name, tiled=True).reshape(shape)
    return ScaledTensor(
        spec, shape, flatten_axis, jnp.dtype(dtype or shard.dtype), rowwise, columnwise, scale, stand_in
    )
