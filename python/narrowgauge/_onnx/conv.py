"""Causal convolutions, and Hyena's mixers. A signal is [batch, channels, length], and a filter [groups, taps]."""

from typing import NamedTuple

from narrowgauge import _specs
from narrowgauge._onnx import stages
from narrowgauge._onnx.graph import DType, Graph, Value
from narrowgauge._specs.conv import B2bConvPass, ConvPass


class _Filter(NamedTuple):
    weight: Value  # [channels, taps], with the last tap now.
    channels: int
    taps: int


def _by_channel(g: Graph, slot: _specs.Slot, channels: int) -> Value:
    groups = g.shape(slot)[0]
    return g.take(g.floats(slot), 0, [channel // (channels // groups) for channel in range(channels)])


def _filter(g: Graph, slot: _specs.Slot, channels: int, correlation: bool, decay: _specs.Slot | None = None) -> _Filter:
    weight, taps = _by_channel(g, slot, channels), g.shape(slot)[-1]
    if decay is not None:
        weight = g.Mul(weight, _by_channel(g, decay, channels))
    return _Filter(weight if correlation else g.take(weight, 1, range(taps)[::-1]), channels, taps)


def _convolve(g: Graph, x: Value, weight: Value, channels: int) -> Value:
    """Only where the whole filter lies on `x`."""
    return g.Conv(x, g.Unsqueeze(weight, [1]), group=channels)


def _with_history(g: Graph, x: Value, state: _specs.Slot | None, samples: int) -> tuple[Value, Value]:
    """`x` after so many earlier samples, and the state for what follows it."""
    whole = g.Pad(x, [samples, 0], None, [2]) if state is None else g.Concat(g.floats(state), x, axis=2)
    return whole, g.part(whole, 2, -samples) if samples else g.part(whole, 2, 0, 0)


def _column(g: Graph, slot: _specs.Slot) -> Value:
    return g.Unsqueeze(g.floats(slot), [1])


def causal_conv(g: Graph, spec: ConvPass) -> list[Value]:
    if spec.seq_idx is not None or spec.cu_seqlens is not None:
        g.refuse("seq_idx or cu_seqlens is given", "Give each sequence its own row of the batch.")
    weight, channels, taps = _filter(g, spec.weight, g.fixed_size(spec.x, 1), spec.correlation)
    x, state = _with_history(g, g.floats(spec.x), spec.state, taps - 1)
    y = _convolve(g, x, weight, channels)
    y = y if spec.bias is None else g.Add(y, _column(g, spec.bias))
    y = stages.swish(g, y) if spec.silu else y
    return [y, state] if spec.return_state else [y]


def b2b_conv(g: Graph, spec: B2bConvPass) -> list[Value]:
    channels = g.fixed_size(spec.x, 1) // 3
    projection = _filter(g, spec.projection, 3 * channels, spec.correlation)
    mixer = _filter(g, spec.mixer, channels, spec.correlation)
    return _explicit(g, g.floats(spec.x), projection, mixer, spec.skip, spec.state)[: 1 + spec.return_state]


def hyena_mixer(g: Graph, spec: _specs.HyenaMixer, x: Value, channels: int) -> list[Value]:
    """y, and then the final state if it is asked for."""
    projection = _filter(g, spec.projection_weight, 3 * channels, False)
    history, modes = (*spec.initial_state, None, None)[:2]
    if spec.weight is None:
        results = _modal(g, spec, x, projection, history, modes)
    else:
        results = _explicit(g, x, projection, _filter(g, spec.weight, channels, False, spec.decay), spec.skip, history)
    return results if spec.return_state else results[:1]


def _gates(g: Graph, x: Value, projection: _Filter) -> tuple[Value, Value]:
    """What multiplies the mixer's output, and the mixer's input."""
    projected = _convolve(g, x, projection.weight, projection.channels)
    gate, first, second = (g.part(projected, 1, start, step=3) for start in range(3))
    return gate, g.Mul(first, second)


def _gated(g: Graph, gate: Value, mixed: Value, u: Value, skip: _specs.Slot | None) -> Value:
    return g.Mul(gate, mixed if skip is None else g.Add(mixed, g.Mul(u, _column(g, skip))))


def _explicit(
    g: Graph, x: Value, projection: _Filter, mixer: _Filter, skip: _specs.Slot | None, history: _specs.Slot | None
) -> list[Value]:
    x, state = _with_history(g, x, history, projection.taps + mixer.taps - 2)
    gate, u = _gates(g, x, projection)
    mixed = _convolve(g, u, mixer.weight, mixer.channels)
    return [_gated(g, g.part(gate, 2, mixer.taps - 1), mixed, g.part(u, 2, mixer.taps - 1), skip), state]


def _modal(
    g: Graph, spec: _specs.HyenaMixer, x: Value, projection: _Filter, history: int | None, modes: int | None
) -> list[Value]:
    """The modes become a filter as long as the input."""
    assert spec.log_rates is not None, "a long mixer has poles"
    assert spec.residues is not None, "and their residues"
    channels = projection.channels // 3
    x, state = _with_history(g, x, history, projection.taps - 1)
    gate, u = _gates(g, x, projection)
    log_poles = g.Unsqueeze(g.Neg(g.Exp(_by_channel(g, spec.log_rates, channels))), [2])
    residues = g.Unsqueeze(_by_channel(g, spec.residues, channels), [2])

    def powers(exponents: Value) -> Value:
        """[channels, modes, exponents]"""
        return g.Exp(g.Mul(log_poles, g.cast(exponents, DType.FLOAT)))

    times, length = g.indices(u, 2), g.Shape(u, start=2)
    last = g.Sub(length, 1)
    at_end = powers(g.Sub(last, times))  # What is left of each sample at the last one.
    padded = g.Pad(u, g.Concat(last, [0], axis=0), None, [2])
    mixed = _convolve(g, padded, g.ReduceSum(g.Mul(residues, at_end), [1], keepdims=0), channels)
    final = g.ReduceSum(g.Mul(g.Unsqueeze(u, [2]), at_end), [3], keepdims=0)
    if modes is not None:
        initial = g.Unsqueeze(g.floats(modes), [3])
        mixed = g.Add(mixed, g.ReduceSum(g.Mul(g.Mul(initial, residues), powers(g.Add(times, 1))), [2], keepdims=0))
        final = g.Add(final, g.Squeeze(g.Mul(initial, powers(length)), [3]))
    return [_gated(g, gate, mixed, u, spec.skip), state, final]
