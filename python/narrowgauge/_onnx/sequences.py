"""Where each token lies in its sequence. docs/attention.md has the forms that extents take."""

from typing import NamedTuple

from narrowgauge import _specs
from narrowgauge._onnx.graph import DType, Graph, Value


class Tokens(NamedTuple):
    """Each tensor has two axes, and broadcasts to [batch, rows]."""

    position: Value
    length: Value  # That of the token's sequence.
    is_padding: Value | None = None
    sequence: Value | None = None  # Its number, if sequences are packed.


def locate(g: Graph, extents: _specs.Extents | None, x: Value, axis: int) -> Tokens:
    """The tokens lie along this axis of `x`."""
    rows = g.Unsqueeze(g.indices(x, axis), [0])
    if extents is None:
        return Tokens(rows, g.Unsqueeze(g.size(x, axis), [0, 1]))
    if extents.padding is not None:
        return _between_padding(g, g.Squeeze(g.tensor(extents.padding), [1, 2]), rows)
    assert extents.cumulative is not None, "only a KV cache gives the lengths themselves"
    if extents.starts is not None:
        return _packed(g, g.integers(extents.starts), _lengths(g, extents.cumulative), rows)
    length = g.Unsqueeze(_lengths(g, extents.cumulative), [1])
    return Tokens(rows, length, g.GreaterOrEqual(rows, length))


def _lengths(g: Graph, cumulative: _specs.Slot) -> Value:
    offsets = g.integers(cumulative)
    return g.Sub(g.part(offsets, 0, 1), g.part(offsets, 0, 0, -1))


def _between_padding(g: Graph, is_padding: Value, rows: Value) -> Tokens:
    """A sequence runs from its first real row to its last, and holes in it take up positions."""
    first = g.ReduceMin(g.Where(is_padding, g.size(rows, 1), rows), [1])
    end = g.ReduceMax(g.Where(is_padding, 0, g.Add(rows, 1)), [1])
    return Tokens(g.Sub(rows, first), g.Sub(end, first), is_padding)


def _packed(g: Graph, starts: Value, lengths: Value, rows: Value) -> Tokens:
    """Rows past the last sequence count as its padding."""
    has_begun = g.GreaterOrEqual(g.Unsqueeze(rows, [2]), g.part(starts, 0, 0, -1))
    sequence = g.Sub(g.ReduceSum(g.cast(has_begun, DType.INT64), [2], keepdims=0), 1)
    position, length = g.Sub(rows, g.Gather(starts, sequence)), g.Gather(lengths, sequence)
    return Tokens(position, length, g.GreaterOrEqual(position, length), sequence)
