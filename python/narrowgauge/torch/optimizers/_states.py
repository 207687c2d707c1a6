"""The formats of a parameter's optimizer state, and conversions from and to plain values."""

from typing import Any

import torch

from narrowgauge._specs.optimizer import Scaled, ScaleTensorsPass
from narrowgauge.torch._data_parallel.gathering import WeightShard
from narrowgauge.torch._data_parallel.layouts import is_dtensor
from narrowgauge.torch._data_parallel.layouts import local as local
from narrowgauge.torch._plans import Description
from narrowgauge.torch._weights import unrounded
from narrowgauge.torch.tensor import QuantizedTensor

State = dict[str, Any]

MASTER = "master_param"
SCALES = "_scales"  # After the name of the state that they scale.
REMAINDER = torch.int16
_SCALED = torch.float16, torch.uint8
_BLOCK = 128


def is_quantized(param: torch.Tensor) -> bool:
    return hasattr(local(param), "_is_encoded")


def is_gathered_quantized(param: torch.Tensor) -> bool:
    return isinstance(local(param), WeightShard)


def as_bits(remainders: torch.Tensor) -> torch.Tensor:
    """The native code has no 16-bit integers."""
    return remainders.view(torch.bfloat16)


class _Converting:
    """Looks a tensor up in `holder`, and gives it as the native code takes it."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def __getitem__(self, key: Any) -> torch.Tensor:
        tensor: torch.Tensor = local(self._holder[key])
        return as_bits(tensor) if tensor.dtype == REMAINDER else tensor


def add_held(description: Description, name: str, holder: Any, key: Any) -> int:
    converts = is_dtensor(holder[key]) or holder[key].dtype == REMAINDER
    return description.add_held(name, _Converting(holder) if converts else holder, key)


def describe(description: Description, owner: str, state: State, name: str) -> Scaled:
    keys = (name, name + SCALES) if name + SCALES in state else (name,)
    return Scaled(*[add_held(description, f"the {key} of {owner}", state, key) for key in keys])


def zeros(param: torch.Tensor, name: str, dtype: torch.dtype) -> State:
    """The entries for one state. Blocks and remainders follow the order of the indices, and others the parameter's."""
    in_order = dtype in (*_SCALED, REMAINDER)
    layout = torch.contiguous_format if in_order else torch.preserve_format
    entries = {name: torch.zeros_like(param.detach(), dtype=dtype, memory_format=layout)}
    if dtype in _SCALED:
        entries[name + SCALES] = torch.ones(
            -(-local(param).numel() // _BLOCK), dtype=torch.float32, device=param.device
        )
    return entries


def _convert(op: str, name: str, source: State, target: State) -> None:
    description = Description(op)
    inputs, outputs = [(describe(description, "the parameter", state, name),) for state in (source, target)]
    description.spec = ScaleTensorsPass(inputs, outputs)
    description.run(description.gather())


def write(op: str, state: State, name: str, values: torch.Tensor) -> None:
    """Takes values of the state's shape, from any device."""
    values = values.detach()
    if name + SCALES in state:
        _convert(op, name, {name: values.to(state[name].device, torch.float32)}, state)
    else:
        local(state[name]).copy_(local(values))


def read(op: str, state: State, name: str) -> torch.Tensor:
    """A scaled state's values in FP32, and any other state itself."""
    stored: torch.Tensor = state[name]
    if name + SCALES not in state:
        return stored
    values = torch.empty_like(stored, dtype=torch.float32)
    _convert(op, name, state, {name: values})
    return values


def initial_master(param: torch.Tensor) -> torch.Tensor:
    """A quantized weight may have kept the values that it was rounded from."""
    values: torch.Tensor = local(param)
    if isinstance(values, QuantizedTensor):
        return unrounded(values)
    return values.detach().float() if is_quantized(param) else values.detach()
