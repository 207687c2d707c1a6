"""Hands a quantized weight, which has no memory of its own, to a native pass."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge import _specs
from narrowgauge.torch._blocks import Blocks, Outdated
from narrowgauge.torch._data_parallel.layouts import is_dtensor, local, parameters_of
from narrowgauge.torch.tensor import QuantizedTensor
from narrowgauge.torch.tensor.formats import NativeStorage


@functools.cache
def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty((), dtype=dtype, device=device).expand(shape).requires_grad_(requires_grad)


def _layout(weight: object) -> object:
    """What a pass's description holds of a weight."""
    codes = getattr(weight, "_codes", None)
    if not isinstance(codes, NativeStorage):
        return type(codes)
    return codes._spec, codes._shape, codes._rowwise_data is None, codes._columnwise_data is None


class _StandIns:
    """Looks up the plain tensor that takes a quantized parameter's slot.

    A pass reads the formats that have kernels from their codes, and needs only the parameter's shape and dtype.
    """

    def __init__(self, parameters: Mapping[str, Any], name: str) -> None:
        self._parameters, self._layout = parameters, _layout(local(parameters[name]))
        self._is_split = is_dtensor(parameters[name])

    def __getitem__(self, name: str) -> Any:
        weight = self._parameters[name]
        requires_grad = weight.requires_grad
        if self._is_split:
            weight = local(weight)
        if _layout(weight) != self._layout:
            raise Outdated
        if not isinstance(weight._codes, NativeStorage):
            return weight._read().detach().requires_grad_(requires_grad)
        return _placeholder(weight.shape, weight.dtype, weight.device, requires_grad)


class Codes:
    """Looks up the tensors of a parameter's storage."""

    def __init__(self, parameters: Mapping[str, Any], name: str) -> None:
        self._parameters, self._name = parameters, name
        self._is_split = is_dtensor(parameters[name])

    def __getitem__(self, attribute: str) -> Any:
        weight = self._parameters[self._name]
        return getattr((weight._local_tensor if self._is_split else weight)._codes, attribute)


def add_weight(blocks: Blocks, module: torch.nn.Module, name: str) -> _specs.WeightPart:
    parameters = module._parameters
    weight = parameters.get(name) if parameters_of(module) is parameters else local(parameters.get(name))
    if not isinstance(weight, QuantizedTensor):
        return _specs.WeightPart(blocks.add_parameter(module, name), None)
    slot = blocks.add_stand_in(name, _StandIns(parameters, name), module)  # It is looked up before the codes.
    codes = weight._codes
    if not isinstance(codes, NativeStorage):
        return _specs.WeightPart(slot, None)
    return _specs.WeightPart(slot, codes._describe(blocks, Codes(parameters, name), codes._ways()))
