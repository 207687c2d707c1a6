"""The storages and tensors of the formats that have kernels. src/layers/stored_matrix.h has their layout."""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from narrowgauge import _specs
from narrowgauge._specs.tensor import DequantizePass, StoreAgainPass
from narrowgauge.torch._plans import Description
from narrowgauge.torch.tensor.quantized_tensor import QuantizedTensor
from narrowgauge.torch.tensor.storage import QuantizedTensorStorage

__all__ = [
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8Tensor",
    "Float8TensorStorage",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
]

WAYS = "rowwise", "columnwise"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run(description: Description, spec: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(description.gather()[0], FakeTensor | FunctionalTensor):  # A compiler is looking into a tensor.
        from narrowgauge.torch._tracing import calls

        return calls.run_pass(description, spec)
    description.spec = spec
    plan, slots = description.run(description.gather())
    return plan.results(slots)


class NativeStorage(QuantizedTensorStorage):
    """A tensor [..., K] counts as a matrix [M, K]. Its rowwise codes are bytes [M, K], and its columnwise [K, M]."""

    _rowwise_data: torch.Tensor | None = None
    _rowwise_scale_inv: torch.Tensor | None = None
    _amax_rowwise: torch.Tensor | None = None
    _columnwise_data: torch.Tensor | None = None
    _columnwise_scale_inv: torch.Tensor | None = None
    _amax_columnwise: torch.Tensor | None = None
    _scale: torch.Tensor | None = None

    def __init__(self, spec: _specs.Quantizer, shape: torch.Size) -> None:
        self._spec, self._shape = spec, shape

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self._dequantize(self._ways()[0], dtype)

    def dequantize_columnwise(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        both = self._mapped(lambda tensor: tensor)
        if both._columnwise_data is None:
            both._make("columnwise")
        return both._dequantize("columnwise", dtype)

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        had = self._ways()
        usages = dict(zip(WAYS, (rowwise_usage, columnwise_usage), strict=True))
        wanted = [way for way, usage in usages.items() if (way in had if usage is None else usage)]
        if not wanted:
            raise ValueError(f"{type(self).__name__}: update_usage would drop both orientations. Keep one.")
        for way in set(wanted) - set(had):
            self._make(way)
        for way in set(had) - set(wanted):
            vars(self).update(dict.fromkeys(self._names(way)))

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return math.prod(self._shape[:-1]), self._shape[-1]

    def _ways(self) -> list[str]:
        return [way for way in WAYS if getattr(self, f"_{way}_data") is not None]

    def _names(self, way: str) -> list[str]:
        """Of one orientation's tensors, in the order of `_specs.StoredLines`."""
        return [f"_{way}_data", f"_{way}_scale_inv", *([f"_amax_{way}"] if self._spec.scaling == "nvfp4" else [])]

    def _fill(self, ways: list[str], results: Iterator[torch.Tensor]) -> None:
        """Takes what a pass that stores a matrix returns."""
        for way in ways:
            vars(self).update(zip(self._names(way), results, strict=False))
        self._scale = next(results, None)

    def _describe(self, description: Description, holder: Any, ways: list[str]) -> _specs.StoredMatrix:
        """`holder[name]` is this storage's attribute whenever the pass runs."""

        def lines(way: str) -> _specs.StoredLines | None:
            slots = [description.add_held(name, holder, name) for name in self._names(way)] if way in ways else []
            return _specs.StoredLines(*slots) if slots else None

        rowwise, columnwise = map(lines, WAYS)
        scale = None if self._scale is None else description.add_held("_scale", holder, "_scale")
        return _specs.StoredMatrix(description.op, self._spec, *self._matrix_shape, rowwise, columnwise, scale)

    def _dequantize(self, way: str, dtype: torch.dtype) -> torch.Tensor:
        description = Description(type(self).__name__)
        matrix = self._describe(description, vars(self), [way])
        wide = dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32
        (values,) = run(description, DequantizePass(matrix, dtype_name(wide)))
        return values.view(self._shape).to(dtype).detach()

    def _make(self, way: str) -> None:
        """Writes one orientation from the other, in place if it is there."""
        description = Description(type(self).__name__)
        matrix = self._describe(description, vars(self), [other for other in WAYS if other != way])
        made = type(self)(self._spec, self._shape)
        made._fill([way], iter(run(description, StoreAgainPass(matrix, way == "rowwise", way == "columnwise"))))
        self._take(made)

    def _create_columnwise(self) -> None:
        self._make("columnwise")


class _Fp8Storage(NativeStorage):
    @property
    def _fp8_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._spec.format)
        return dtype


class Float8TensorStorage(_Fp8Storage):
    """FP8 with one scale: the values are `_data * _scale_inv`."""

    @property
    def _data(self) -> torch.Tensor | None:
        return None if self._rowwise_data is None else self._rowwise_data.view(self._shape)

    @_data.setter
    def _data(self, data: torch.Tensor) -> None:
        self._rowwise_data = data.view(self._matrix_shape)

    @property
    def _transpose(self) -> torch.Tensor | None:
        return self._columnwise_data

    @_transpose.setter
    def _transpose(self, data: torch.Tensor | None) -> None:
        if data is None:
            self._reset_caches()
        else:
            self._columnwise_data, self._columnwise_scale_inv = data, cast(torch.Tensor, self._scale_inv).clone()

    @property
    def _transpose_invalid(self) -> bool:
        """A transpose that is out of date is not kept."""
        return self._columnwise_data is None

    @_transpose_invalid.setter
    def _transpose_invalid(self, invalid: bool) -> None:
        if invalid:
            self._reset_caches()
        elif self._columnwise_data is None:
            self._create_columnwise()

    def _create_transpose(self) -> None:
        self._create_columnwise()

    def _reset_caches(self) -> None:
        self.update_usage(columnwise_usage=False)

    @property
    def _scale_inv(self) -> torch.Tensor | None:
        return self._columnwise_scale_inv if self._rowwise_data is None else self._rowwise_scale_inv


class Float8BlockwiseQTensorStorage(_Fp8Storage):
    """FP8 with an FP32 scale for each 1x128 or 128x128."""


class MXFP8TensorStorage(_Fp8Storage):
    """FP8 with an E8M0 byte for each 32."""


class NVFP4TensorStorage(NativeStorage):
    """E2M1, two to a byte, with an E4M3 byte for each 16 and an amax. Lines are padded to whole blocks."""


class Float8Tensor(QuantizedTensor):
    """What `Float8Quantizer` and `Float8CurrentScalingQuantizer` make."""

    def _fp8_codes(self) -> tuple[torch.Tensor, torch.dtype, torch.Tensor] | None:
        return None if self._data is None else (self._data, self._fp8_dtype, self._scale_inv)


class Float8BlockwiseQTensor(QuantizedTensor):
    """What `Float8BlockQuantizer` makes."""


class MXFP8Tensor(QuantizedTensor):
    """What `MXFP8Quantizer` makes."""


class NVFP4Tensor(QuantizedTensor):
    """What `NVFP4Quantizer` makes."""
