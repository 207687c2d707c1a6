"""Stages in any order, as in src/layers/chain.cpp."""

from collections.abc import Sequence
from typing import Any

from narrowgauge import _activations, _specs
from narrowgauge._onnx import quantize, stages
from narrowgauge._onnx.graph import DTYPES, DType, Graph, Value
from narrowgauge._onnx.linear import Precision, linear
from narrowgauge._specs import chain as specs


class _Chain:
    """The value so far, with its type and its last dimension, which may be dynamic."""

    def __init__(self, g: Graph, x: _specs.Slot, recipe: _specs.Recipe | None, autocast: str | None) -> None:
        self._g, self._recipe, self._autocast = g, recipe, autocast
        self.value, self._dtype = g.floats(x), g.dtype(x)
        self._cols: Any = g.shape(x)[-1]
        self.further: list[Value] = []

    def _compute_in(self, dtype: DType) -> None:
        """The framework's autocast overrides the type."""
        dtype = dtype if self._autocast is None else DTYPES[self._autocast]
        if dtype != self._dtype:
            self.value, self._dtype = self._g.rounded(self.value, dtype), dtype

    def add(self, stage: specs.Options, following: specs.Options | None) -> None:
        g = self._g
        match stage:
            case _specs.Linear():
                weight = stage.weight.parts[0].tensor
                self._compute_in(g.dtype(weight))
                self._cols = g.shape(weight)[0]
                y = linear(g, stage, Precision(self._recipe, self._dtype), self.value)
            case specs.Normalize():
                self._compute_in(g.dtype(stage.norm.gamma))
                y = stages.normalize(g, stage.norm, self.value)
            case specs.L2Normalize():
                y = stages.l2_normalize(g, stage.epsilon, self.value)
            case specs.AddBias():
                y = g.Add(self.value, g.floats(stage.bias))
            case specs.Activate():
                self._compute_in(self._dtype)
                y = stages.activate(g, stage.activation, self.value)
                if stage.activation.name in _activations.GATED and isinstance(self._cols, int):
                    self._cols //= 2
            case specs.Scale():
                y = g.Mul(self.value, float(stage.factor))
            case specs.Reshape():
                if not all(isinstance(size, int) for size in stage.shape):
                    g.refuse("the shape of a Reshape has a dynamic size", "Write that size as -1.")
                y = g.Reshape(self.value, [*stage.shape])
                self._cols = None if stage.shape[-1] == -1 else stage.shape[-1]
            case specs.Quantize():
                y = self.value if isinstance(following, _specs.Linear) else self._quantized(stage)
            case specs.Add():
                y = g.Add(self.value, g.floats(stage.addend))
                self._dtype = self._dtype if g.dtype(stage.addend) == self._dtype else DType.FLOAT
            case specs.Output():
                y = self.value
                self.further.append(y)
            case _specs.Dropout():
                stages.refuse_dropout(g, stage)
        # A product quantizes what the stage before it computes, and rounds that only if its recipe does.
        self.value = y if isinstance(following, _specs.Linear) else g.rounded(y, self._dtype)

    def _quantized(self, stage: specs.Quantize) -> Value:
        if stage.forward.scaling in quantize.BLOCK_LENGTHS and not isinstance(self._cols, int):
            self._g.refuse("a Quantize cuts a dynamic last dimension into blocks", "Give that dimension a fixed size.")
        matrix = quantize.Matrix(self.value, self._cols)
        return quantize.quantized(self._g, stage.forward, matrix, self._dtype, stage.state, 0)


def _run(chain: _Chain, options: Sequence[specs.Options]) -> list[Value]:
    for stage, following in zip(options, [*options[1:], None], strict=True):
        chain.add(stage, following)
    return [chain.value, *chain.further]


def chain(g: Graph, spec: specs.ChainPass) -> list[Value]:
    return _run(_Chain(g, spec.x, spec.recipe, spec.dtype), [stage.options for stage in spec.stages])


def norm(g: Graph, spec: _specs.NormPass) -> list[Value]:
    return _run(_Chain(g, spec.x, None, spec.dtype), [specs.Normalize(spec.norm, 0, 0)])
