"""Arrays that are kept as codes and scales."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from narrowgauge import _specs
from narrowgauge._specs.tensor import DequantizePass
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Operands, Role, as_array


class Lines(NamedTuple):
    """One orientation of a matrix, in the layout that products read."""

    data: jax.Array  # Bytes.
    scale_inv: jax.Array
    amax: jax.Array | None = None  # NVFP4's.

    @classmethod
    def take(cls, results: Iterator[jax.Array], spec: _specs.Quantizer) -> Self:
        return cls(next(results), next(results), next(results) if spec.scaling == "nvfp4" else None)


def matrix_shape(shape: tuple[int, ...], flatten_axis: int) -> tuple[int, int]:
    return math.prod(shape[:flatten_axis]), math.prod(shape[flatten_axis:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledTensor:
    """A pytree that stands for an array. That counts as a matrix whose columns are its axes from `flatten_axis` on.

    It can be the kernel of a product, which reads its codes as they are if the recipe has their format.
    """

    spec: _specs.Quantizer = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    flatten_axis: int = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})  # That of the values.
    rowwise: Lines | None
    columnwise: Lines | None
    scale: jax.Array | None  # If one serves the whole matrix.
    stand_in: jax.Array | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return matrix_shape(self.shape, self.flatten_axis)

    def dequantize(self) -> jax.Array:
        call = Call("ScaledTensor.dequantize")
        return call(DequantizePass(self._describe(call), self.dtype.name))[0].reshape(self.shape)

    def standing_for(self, array: jax.Array) -> Self:
        """The same codes, whose gradient as a kernel goes to `array`. That is never read, so `jit` does not make it."""
        op = "ScaledTensor.standing_for"
        if (array := as_array(op, "array", array)).shape != self.shape:
            raise ValueError(f"{op}: array has shape {list(array.shape)}. Pass one of shape {list(self.shape)}.")
        return dataclasses.replace(self, stand_in=array)

    def _describe(self, call: Operands) -> _specs.StoredMatrix:
        def add(name: str, array: jax.Array | None) -> Any:
            return call.add_optional(name, array, role=Role.CONSTANT)

        rowwise, columnwise = (
            lines and _specs.StoredLines(*map(add, lines._fields, lines)) for lines in (self.rowwise, self.columnwise)
        )
        return _specs.StoredMatrix(
            call.op, self.spec, *self._matrix_shape, rowwise, columnwise, add("scale", self.scale)
        )

    def _describe_weight(self, call: Operands, name: str) -> _specs.WeightPart:
        stand_in = jnp.zeros(self.shape, self.dtype) if self.stand_in is None else self.stand_in
        slot = call.add(name, stand_in.reshape(self._matrix_shape), role=Role.STAND_IN)
        return _specs.WeightPart(slot, self._describe(call))
