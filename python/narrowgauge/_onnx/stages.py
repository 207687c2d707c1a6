"""Norms, activations and the softmax."""

import math
from typing import Any

from narrowgauge import _activations, _specs
from narrowgauge._onnx.graph import FLOAT_MAX, Graph, Value


def normalize(g: Graph, norm: _specs.Norm, x: Value) -> Value:
    """Over as many of the last axes as gamma has."""
    axes = len(g.shape(norm.gamma))
    gamma = g.Add(g.floats(norm.gamma), 1.0) if norm.zero_centered else g.floats(norm.gamma)
    if norm.zero_centered and norm.rounds_factor:
        gamma = g.rounded(gamma, g.dtype(norm.gamma))
    if not norm.rms:
        beta = None if norm.beta is None else g.floats(norm.beta)
        # Its other results are the statistics.
        return g.LayerNormalization(x, gamma, beta, axis=-axes, epsilon=norm.epsilon)[0]  # type: ignore[index, no-any-return]
    mean_square = g.ReduceMean(g.Pow(x, 2.0), [*range(-axes, 0)])
    return g.Mul(g.Div(x, g.Sqrt(g.Add(mean_square, float(norm.epsilon)))), gamma)


def l2_normalize(g: Graph, epsilon: float, x: Value) -> Value:
    return g.Div(x, g.Sqrt(g.Add(g.ReduceSum(g.Mul(x, x), [-1]), float(epsilon))))


def activate(g: Graph, activation: _specs.Activation, x: Value) -> Value:
    if activation.name not in _activations.GATED:
        return _curve(g, activation.name, x)
    halves: Any = g.Split(x, axis=-1, num_outputs=2)
    x, gate = halves
    if activation.name != "clamped_swiglu":
        return g.Mul(_curve(g, _CURVES_OF_GATED[activation.name], x), gate)
    limit = float(activation.limit)
    return g.Mul(swish(g, g.Min(x, limit), activation.alpha), g.Add(g.Max(g.Min(gate, limit), -limit), 1.0))


_CURVES_OF_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def _curve(g: Graph, name: str, x: Value) -> Value:
    match name:
        case "gelu" if g.version >= 20:
            return g.Gelu(x, approximate="tanh")
        case "gelu":
            inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
            return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))
        case "qgelu":
            return swish(g, x, 1.702)
        case "silu":
            return swish(g, x)
        case "relu":
            return g.Relu(x)
        case "srelu":
            return g.Pow(g.Relu(x), 2.0)
    g.refuse(f"the activation is {name!r}", "Choose another.")


def swish(g: Graph, x: Value, alpha: float = 1.0) -> Value:
    return g.Mul(x, g.Sigmoid(x if alpha == 1 else g.Mul(x, float(alpha))))


def hide(g: Graph, scores: Value, hidden: list[Value]) -> Value:
    """Lowers the scores to -inf where any of the masks is true."""
    if not hidden:
        return scores
    union = hidden[0]
    for mask in hidden[1:]:
        union = g.Or(union, mask)
    return g.Where(union, -math.inf, scores)


def softmax(g: Graph, scores: Value, sink: Value | None, floor: float | None = -FLOAT_MAX) -> Value:
    """Over the last axis. `sink` broadcasts to a further score in each row, which has no place in the result.

    A row whose scores all lie under `floor` gives zeros. None says that there is no such row.
    """
    if sink is not None:
        scores = g.Concat(scores, g.Expand(sink, g.Concat(g.Shape(scores, end=-1), [1], axis=0)), axis=-1)
    if floor is None:
        shares = g.Softmax(scores, axis=-1)
    else:
        is_empty = g.Less(g.ReduceMax(scores, [-1]), floor)
        shares = g.Where(is_empty, 0.0, g.Softmax(g.Where(is_empty, 0.0, scores), axis=-1))
    return shares if sink is None else g.part(shares, -1, 0, -1)


def refuse_dropout(g: Graph, dropout: _specs.Dropout | None) -> None:
    if dropout is not None:
        g.refuse("it is in training mode and has dropout", "Call eval() on the model first.")
