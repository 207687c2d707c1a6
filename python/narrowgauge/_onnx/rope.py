"""Rotary position embeddings, as in src/ops/rope/rope.h."""

import numpy as np

from narrowgauge import _specs
from narrowgauge._onnx import sequences
from narrowgauge._onnx.graph import Graph, Value


def rotate(g: Graph, rope: _specs.Rope, angles: _specs.Slot, x: Value, head_size: int) -> Value:
    """`x` is [batch, length, heads, head size]."""
    channels = g.fixed_size(angles, -1)
    positions, is_padding = _positions(g, rope.positions, x)
    chosen = g.Gather(g.Reshape(g.floats(angles), [-1, 1, channels]), positions)
    if is_padding is not None:
        chosen = g.Where(g.Unsqueeze(is_padding, [2, 3]), 0.0, chosen)

    own, half = np.arange(channels), channels // 2
    partners = own ^ 1 if rope.interleaved else (own + half) % channels
    signs = np.where(partners > own, -1.0, 1.0)
    turning = x if channels == head_size else g.part(x, -1, 0, channels)
    y = g.Add(g.Mul(turning, g.Cos(chosen)), g.Mul(g.Gather(turning, partners, axis=-1), g.Mul(g.Sin(chosen), signs)))
    return y if channels == head_size else g.Concat(y, g.part(x, -1, channels), axis=-1)


def _positions(g: Graph, spec: _specs.Positions, x: Value) -> tuple[Value, Value | None]:
    """Each token's row of the angles, and whether it is padding, which needs none."""
    if spec.cp_size != 1:
        g.refuse(f"cp_size is {spec.cp_size}", "Export the model on whole sequences.")
    cumulative = spec.offsets if spec.cu_lengths is None else spec.cu_lengths
    extents = None if cumulative is None else _specs.Extents(cumulative=cumulative, starts=spec.offsets)
    positions, _, is_padding, sequence = sequences.locate(g, extents, x, 1)
    if spec.starts is not None:
        starts = g.integers(spec.starts)
        positions = g.Add(positions, g.Unsqueeze(starts, [1]) if sequence is None else g.Gather(starts, sequence))
    return positions if is_padding is None else g.Where(is_padding, 0, positions), is_padding
