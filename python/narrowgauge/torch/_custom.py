"""Turns a `CustomRecipe` into the recipe of one product."""

import copy
import functools
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from narrowgauge import _specs
from narrowgauge._plans import Callback
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import custom_recipes, tensor
from narrowgauge.torch.tensor.quantized_tensor import Quantizer, as_storage, checked_values

# A layer's own kernels can do the work of these. A subclass may do anything.
_FUSED = tensor.Float8CurrentScalingQuantizer, tensor.Float8BlockQuantizer, tensor.MXFP8Quantizer, tensor.NVFP4Quantizer


@torch.no_grad()
def _quantize(quantizer: Quantizer, values: Any, rowwise: Any, columnwise: Any) -> None:
    """Runs in the middle of a native pass, on memory that the pass lends it."""
    matrix = from_dlpack(values).clone()  # The quantizer may keep it, or change it.
    quantizer.set_usage(rowwise=rowwise is not None, columnwise=columnwise is not None)
    with torch.autocast(matrix.device.type, enabled=False):
        codes = as_storage(quantizer, quantizer.quantize(matrix))
        read_columnwise: Any = codes.dequantize_columnwise
        if isinstance(codes, tensor.NVFP4TensorStorage) and codes._spec.hadamard:
            read_columnwise = functools.partial(_untransformed_columns, codes)
        for result, dequantize in ((rowwise, codes.dequantize), (columnwise, read_columnwise)):
            if result is not None:
                from_dlpack(result).copy_(checked_values(codes, dequantize(dtype=torch.float32), matrix.shape))


def _untransformed_columns(codes: tensor.NVFP4TensorStorage, *, dtype: torch.dtype) -> torch.Tensor:
    """The Hadamard transform spreads the last rows over a whole block, so the padding is read too."""
    rows, cols = codes._matrix_shape
    padded = copy.copy(codes)
    padded._spec, padded._shape = codes._spec._replace(hadamard=False), torch.Size((rows + -rows % 16, cols))
    values = padded.dequantize_columnwise().unflatten(0, (-1, 16))
    restored: torch.Tensor = custom_recipes._hadamard(values.device, codes._spec.random_signs) @ values.double()
    return restored.flatten(0, 1)[:rows].to(dtype)


def make_quantizer(recipe: CustomRecipe, role: str) -> Quantizer | None:
    quantizer = recipe.qfactory(role)
    if quantizer is not None and not isinstance(quantizer, Quantizer):
        raise TypeError(
            f"CustomRecipe: qfactory('{role}') returned {quantizer!r}. Return a Quantizer, or None to leave that "
            "operand unquantized."
        )
    if hasattr(quantizer, "qgemm"):
        raise NotImplementedError(
            f"CustomRecipe: qfactory('{role}') returned a quantizer with a qgemm, which is not supported. Remove it: "
            "products are computed in FP32 from what the storages dequantize to."
        )
    return quantizer


def _spec(quantizer: Any) -> _specs.Quantizer:
    if type(quantizer) in _FUSED and quantizer._is_stateless():
        spec: _specs.Quantizer = quantizer._spec()
        return spec
    custom = None if quantizer is None else Callback(functools.partial(_quantize, quantizer))
    return _specs.UNQUANTIZED._replace(custom=custom)


def describe(recipe: CustomRecipe) -> _specs.Recipe:
    """Each call asks the factory for new quantizers."""
    x, weight, gradient = (
        _spec(make_quantizer(recipe, f"linear_{role}")) for role in ("input", "weight", "grad_output")
    )
    return recipe._product_spec(x, weight, gradient)
