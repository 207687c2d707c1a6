"""A linear stage, as in src/layers/linear.cpp."""

from typing import NamedTuple

from narrowgauge import _specs
from narrowgauge._onnx import quantize
from narrowgauge._onnx.graph import DType, Graph, Value
from narrowgauge._onnx.quantize import Matrix


class Precision(NamedTuple):
    recipe: _specs.Recipe | None
    dtype: DType  # Of activations, and of operands that are not quantized.


def linear(g: Graph, spec: _specs.Linear, precision: Precision, x: Value, addend: Value | None = None) -> Value:
    """`x w^T + bias + addend`, rounded to the activations' type."""
    if spec.row_counts is not None:
        g.refuse("it multiplies groups of rows", "Give each expert a Linear of its own.")
    if spec.inspection is not None:
        g.refuse("it is being debugged", "Export it outside the debugging context.")
    recipe, dtype = spec.recipe or precision.recipe, precision.dtype
    of_input, of_weight = (recipe.input, recipe.weight) if recipe else (_specs.UNQUANTIZED,) * 2
    weight, first_slot = _weight(g, spec.weight), 3 * spec.product_index

    if of_input.scaling == of_weight.scaling == "none":
        operands = g.cast(x, dtype), g.cast(weight.value, dtype)
    else:
        # Codes times their scales need more bits than a 16-bit type has.
        w = g.cast(weight.value, DType.FLOAT)
        if not _is_read_as_stored(spec.weight, of_weight):
            # The framework's autocast does not round a weight that is quantized.
            own = dtype if of_weight.scaling == "none" else g.dtype(spec.weight.parts[0].tensor)
            w = quantize.quantized(g, of_weight, weight._replace(value=w), own, spec.state, first_slot + 1)
        operands = quantize.quantized(g, of_input, Matrix(x, weight.cols), dtype, spec.state, first_slot), w
    y = g.cast(g.MatMul(operands[0], g.Transpose(operands[1], perm=[1, 0])), DType.FLOAT)
    if spec.biases:
        y = g.Add(y, g.rounded(g.joined([g.floats(bias) for bias in spec.biases], 0), dtype))
    return g.rounded(y if addend is None else g.Add(y, addend), dtype)


def _weight(g: Graph, spec: _specs.Weight) -> Matrix:
    """Its parts, stacked as [out_features, in_features]. Plain ones keep their type."""
    has_codes = any(part.stored for part in spec.parts)
    parts, rows = [], 0
    for slot, stored in spec.parts:
        shape = [stored.rows, stored.cols] if stored else g.shape(slot)
        count, cols = reversed(shape) if spec.transposed else shape
        rows += count
        if stored:
            parts.append(quantize.stored_values(g, stored, spec.transposed))
        else:
            plain = g.floats(slot) if has_codes else g.tensor(slot)
            parts.append(g.Transpose(plain, perm=[1, 0]) if spec.transposed else plain)
    return Matrix(g.joined(parts, 0), cols, rows)


def _is_read_as_stored(spec: _specs.Weight, quantizer: _specs.Quantizer) -> bool:
    stored = spec.parts[0].stored
    return len(spec.parts) == 1 and stored is not None and quantize.has_format_of(stored.quantizer, quantizer)
