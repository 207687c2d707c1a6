"""Rounding to FP8 as a QuantizeLinear and a DequantizeLinear, which is the pair that runtimes fuse into a product.

docs/recipes.md has the arithmetic. ONNX's scale is the step that a code is multiplied by, which is our `scale_inv`.
"""

import math
from typing import NamedTuple

import numpy as np

from narrowgauge import _specs
from narrowgauge._onnx.graph import FLOAT_MAX, DType, Graph, Value

_FORMATS = {"float8_e4m3fn": (DType.FLOAT8E4M3FN, 448.0), "float8_e5m2": (DType.FLOAT8E5M2, 57344.0)}
BLOCK_LENGTHS = {"block": 128, "mxfp8": 32}
_FLOAT8_OPSET, _BLOCKS_OPSET = 19, 21
_E8M0_BIAS = 127
_POWERS_OF_TWO = 2.0 ** np.arange(-_E8M0_BIAS, _E8M0_BIAS + 1)  # By their E8M0 byte.


class Matrix(NamedTuple):
    """`value` may have any leading axes, unless it is a weight."""

    value: Value
    cols: int
    rows: int | None = None  # Of a weight.


def check(g: Graph, quantizer: _specs.Quantizer) -> None:
    if quantizer.scaling == "nvfp4":
        g.refuse("it is quantized to NVFP4", "Use an FP8 recipe, or none.")
    if quantizer.stochastic:
        g.refuse("its forward pass rounds stochastically", "Use a quantizer that rounds to nearest.")
    if g.version < _FLOAT8_OPSET:
        g.refuse(f"it is quantized to FP8 and opset_version is {g.version}", f"Pass {_FLOAT8_OPSET} or more.")


def quantized(
    g: Graph, quantizer: _specs.Quantizer, x: Matrix, dtype: DType, state: _specs.ScaleState | None, slot: int
) -> Value:
    """The values that the codes of `x` stand for. Under delayed scaling, its scale is at `slot` in `state`."""
    if quantizer.scaling == "none":
        return g.rounded(x.value, dtype)
    check(g, quantizer)
    if quantizer.scaling == "delayed":
        assert state is not None, "delayed scaling has state"
        return _round_trip(g, quantizer, x.value, g.Reciprocal(g.Gather(g.floats(state.scale), slot)))
    x = x._replace(value=g.rounded(x.value, dtype))
    if quantizer.scaling == "current":
        return _round_trip(g, quantizer, x.value, _step(g, quantizer, g.ReduceMax(g.Abs(x.value), keepdims=0)))
    return _in_blocks(g, quantizer, x)


def _round_trip(g: Graph, quantizer: _specs.Quantizer, x: Value, step: Value, **layout: int) -> Value:
    code_type = _FORMATS[quantizer.format][0]
    # The zero point is what gives the codes' type, in the one way that every opset has.
    zero = g.constant(np.zeros((), code_type.numpy()))
    zero = g.cast(g.Expand(0.0, g.Shape(step)), code_type) if layout else zero
    return g.DequantizeLinear(g.QuantizeLinear(x, step, zero, **layout), step, zero, **layout)


def _in_blocks(g: Graph, quantizer: _specs.Quantizer, x: Matrix) -> Value:
    length = BLOCK_LENGTHS[quantizer.scaling]
    count = -(-x.cols // length)
    padding = count * length - x.cols
    blocks = g.regrouped(g.Pad(x.value, [0, padding], None, [-1]) if padding else x.value, 1, [count, length])
    amax = g.ReduceMax(g.Abs(blocks), [-1], keepdims=0)
    if quantizer.square:
        amax = _over_squares(g, amax, x, length, count)
    step = _step(g, quantizer, amax)
    if g.version >= _BLOCKS_OPSET:
        return _round_trip(g, quantizer, x.value, step, axis=-1, block_size=length)
    # Earlier opsets have only a scale for each row, so each block becomes one.
    rows = _round_trip(g, quantizer, g.Reshape(blocks, [-1, length]), g.Reshape(step, [-1]), axis=0)
    whole = g.regrouped(g.Reshape(rows, g.Shape(blocks), allowzero=1), 2, [count * length])
    return g.part(whole, -1, 0, x.cols) if padding else whole


def _over_squares(g: Graph, amax: Value, x: Matrix, length: int, count: int) -> Value:
    """Gives each row's blocks the amax of the squares that they lie in."""
    if x.rows is None:
        g.refuse("its input is quantized in square blocks", "Pass x_block_scaling_dim=1.")
    squares = g.Reshape(g.Pad(amax, [0, -x.rows % length], None, [0]), [-1, length, count])
    return _by_row(g, g.ReduceMax(squares, [1], keepdims=0), x.rows, length)


def _by_row(g: Graph, of_squares: Value, rows: int, length: int) -> Value:
    return g.Gather(of_squares, np.arange(rows) // length, axis=0)


def _step(g: Graph, quantizer: _specs.Quantizer, amax: Value) -> Value:
    largest = _FORMATS[quantizer.format][1]
    if quantizer.scaling == "mxfp8":
        ratio = g.Mul(amax, 1 / largest)
        power = _nearest_power_of_two(g, ratio)
        return g.Min(g.Where(g.Less(power, ratio), g.Mul(power, 2.0), power), _POWERS_OF_TWO[-1])
    if quantizer.amax_epsilon:
        amax = g.Max(amax, float(quantizer.amax_epsilon))
    is_usable = g.And(g.Greater(amax, 0.0), g.LessOrEqual(amax, FLOAT_MAX))
    scale = g.Min(g.Div(largest, g.Where(is_usable, amax, largest)), FLOAT_MAX)
    if quantizer.power_of_two:
        power = _nearest_power_of_two(g, scale)
        scale = g.Where(g.Greater(power, scale), g.Mul(power, 0.5), power)
    return g.Reciprocal(scale)


def _nearest_power_of_two(g: Graph, x: Value) -> Value:
    """It comes from a table, so it is exact even where a runtime's logarithms and powers are not."""
    logarithm = g.Log(g.Clip(x, _POWERS_OF_TWO[0], _POWERS_OF_TWO[-1]))
    byte = g.cast(g.Add(g.Mul(logarithm, 1 / math.log(2)), _E8M0_BIAS + 0.5), DType.INT64)
    return g.Gather(_POWERS_OF_TWO, g.Clip(byte, 0, len(_POWERS_OF_TWO) - 1))  # A NaN may become any integer.


def has_format_of(stored: _specs.Quantizer, other: _specs.Quantizer) -> bool:
    """Whether a product that quantizes by `other` reads the stored codes as they are."""
    formats = [(BLOCK_LENGTHS.get(each.scaling), each.format, each.square) for each in (stored, other)]
    return other.scaling != "none" and formats[0] == formats[1]


def stored_values(g: Graph, matrix: _specs.StoredMatrix, transposed: bool) -> Value:
    """Those of a weight that is kept quantized, as [out_features, in_features]. The file holds its bytes."""
    quantizer = matrix.quantizer
    check(g, quantizer)
    is_columnwise = matrix.rowwise is None or (transposed and matrix.columnwise is not None)
    lines = matrix.columnwise if is_columnwise else matrix.rowwise
    assert lines is not None, "a stored matrix has codes"
    rows, cols = (matrix.cols, matrix.rows) if is_columnwise else (matrix.rows, matrix.cols)
    # Few opsets can reinterpret bytes, so a table decodes them.
    code_type = _FORMATS[quantizer.format][0]
    table = np.arange(256, dtype=np.uint8).view(code_type.numpy()).astype(np.float32)
    codes = g.Gather(table, g.cast(g.tensor(lines.data), DType.INT32))
    if quantizer.scaling in BLOCK_LENGTHS:
        values = g.Mul(codes, _stored_steps(g, quantizer, lines.scale_inv, rows, cols, is_columnwise))
    else:
        values = g.DequantizeLinear(g.cast(codes, code_type), g.Squeeze(g.tensor(lines.scale_inv)))
    return values if is_columnwise == transposed else g.Transpose(values, perm=[1, 0])


def _stored_steps(
    g: Graph, quantizer: _specs.Quantizer, slot: _specs.Slot, rows: int, cols: int, is_columnwise: bool
) -> Value:
    """One for each element. docs/c-api.md has the layouts, which are padded."""
    length, steps = BLOCK_LENGTHS[quantizer.scaling], g.tensor(slot)
    if quantizer.scaling == "mxfp8":
        steps = g.Gather(np.append(_POWERS_OF_TWO, math.nan), g.cast(steps, DType.INT32))
    if not quantizer.square and (quantizer.scaling == "block" or is_columnwise):
        steps = g.Transpose(steps, perm=[1, 0])
    steps = _by_row(g, steps, rows, length if quantizer.square else 1)
    return g.Gather(steps, np.arange(cols) // length, axis=1)
