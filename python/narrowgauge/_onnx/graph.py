"""The part of an ONNX graph that one pass becomes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from narrowgauge._specs import Slot

Value = ir.Value
DType = ir.DataType

FLOAT_MAX = float(np.finfo(np.float32).max)
_END = np.iinfo(np.int64).max
DTYPES = {"float32": DType.FLOAT, "float16": DType.FLOAT16, "bfloat16": DType.BFLOAT16}


class Graph:
    """Each ONNX operator is a method, as in `g.Add(x, 1.0)`. Python's floats become FP32, and its integers int64."""

    def __init__(self, opset: Any, tensors: Sequence[Value], op: str, names: Sequence[str]) -> None:
        """`opset` is ONNX Script's. `op` and the tensors' `names` are for messages."""
        self._opset, self._tensors, self._op, self._names = opset, tensors, op, names
        self.version: int = opset.version

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return functools.partial(self._add_node, getattr(self._opset, operator))

    def _add_node(self, operator: Callable[..., Value], *inputs: Any, **attributes: Any) -> Value:
        return operator(*[x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs], **attributes)

    def refuse(self, feature: str, remedy: str) -> NoReturn:
        raise NotImplementedError(f"{self._op}: {feature}, which cannot be exported to ONNX. {remedy}")

    def constant(self, values: Any) -> Value:
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        value: Value = self._opset.Constant(value=ir.tensor(array))
        return value

    # The pass's own tensors.

    def tensor(self, slot: Slot) -> Value:
        return self._tensors[slot]

    def floats(self, slot: Slot) -> Value:
        return self.cast(self._tensors[slot], DType.FLOAT)

    def integers(self, slot: Slot) -> Value:
        return self.cast(self._tensors[slot], DType.INT64)

    def shape(self, slot: Slot) -> list[Any]:
        """Dynamic sizes are not integers."""
        return [*(self._tensors[slot].shape or ())]

    def fixed_size(self, slot: Slot, axis: int) -> int:
        if not isinstance(size := self.shape(slot)[axis], int):
            self.refuse(f"axis {axis} of {self._names[slot]} is dynamic", "Leave it out of dynamic_shapes.")
        return size

    def dtype(self, slot: Slot, autocast: str | None = None) -> DType:
        """The tensor's own, unless the framework's autocast names another."""
        dtype = self._tensors[slot].dtype if autocast is None else DTYPES[autocast]
        assert dtype is not None, "an exporter gives each tensor's type"
        return dtype

    # Common phrases.

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        y = self.Cast(x, to=dtype)
        y.dtype = dtype
        return y

    def rounded(self, x: Value, dtype: DType) -> Value:
        """The FP32 values that are read back once `x` is stored as `dtype`."""
        return x if dtype == DType.FLOAT else self.cast(self.cast(x, dtype), DType.FLOAT)

    def size(self, x: Value, axis: int) -> Value:
        return self.Gather(self.Shape(x), axis)

    def indices(self, x: Value, axis: int) -> Value:
        return self.Range(0, self.size(x, axis), 1)

    def part(self, x: Value, axis: int, start: int, end: int | None = None, step: int = 1) -> Value:
        return self.Slice(x, [start], [_END if end is None else end], [axis], [step])

    def take(self, x: Value, axis: int, indices: Sequence[int]) -> Value:
        if [*indices] == [*range(indices[0], indices[-1] + 1)]:
            return self.part(x, axis, indices[0], indices[-1] + 1)
        return self.Gather(x, [*indices], axis=axis)

    def joined(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def regrouped(self, x: Value, axes: int, sizes: Sequence[int]) -> Value:
        """`x` with `sizes` in place of so many of its last axes."""
        return self.Reshape(x, self.Concat(self.Shape(x, end=-axes), [*sizes], axis=0), allowzero=1)
