"""Plans and descriptions of passes over PyTorch's tensors."""

import math
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch._C import _get_deterministic_algorithms, _len_torch_dispatch_stack

from narrowgauge import _plans
from narrowgauge._plans import Slots as Slots
from narrowgauge.torch._compiler import compiled_as

_guards: Any = torch._C._dynamo.guards


def require_tensor(op: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{op}: {name} is of type {type(tensor).__name__}. Pass a torch.Tensor.")


def _plain_in_graph(op: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch resolves lazy signs and zeros before it calls an operator, and a quantized tensor decodes itself."""
    require_tensor(op, name, tensor)
    return tensor * 1 if hasattr(type(tensor), "_is_encoded") else tensor


class _Arrived(torch.autograd.Function):
    """The result of one of PyTorch's asynchronous collectives, which only its own operators wait for."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@compiled_as(_plain_in_graph)
def plain(op: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A caller's tensor with its values in memory: not quantized, not on its way, and without a lazy sign or zeros."""
    if type(tensor) is not torch.Tensor:
        require_tensor(op, name, tensor)
        if hasattr(tensor, "_is_encoded"):
            return tensor.dequantize()
        if hasattr(tensor, "trigger_wait"):
            return _Arrived.apply(tensor)  # type: ignore[no-untyped-call,no-any-return]
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def _layout_of(allocation: _plans.Allocation) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    dtype, shape, strides = allocation
    if strides is None:
        strides = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return shape, strides, getattr(torch, dtype)


class Plan(_plans.Plan[torch.Tensor]):
    """It allocates as Inductor's code does, past the dispatcher, which would take three times as long.

    That way knows only the current GPU, is hidden from dispatch modes, and fills nothing in deterministic mode.
    """

    device: torch.device
    _split = staticmethod(torch.Tensor.split_with_sizes)

    def __init__(self, fields: Any, given: int, device: torch.device, differentiated: tuple[int, ...]) -> None:
        super().__init__(fields, given, device, differentiated)
        on_gpu = device.type == "cuda"
        self._has_other_gpus = on_gpu and torch.cuda.device_count() > 1
        empty = _guards._empty_strided_cuda if on_gpu else _guards._empty_strided_cpu
        self._direct_allocators = self._make_allocators(lambda allocation: partial(empty, *_layout_of(allocation)))

    def _allocator(self, allocation: _plans.Allocation) -> _plans.Allocator:
        shape, strides, dtype = _layout_of(allocation)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)

    def _allocators(self) -> list[_plans.Allocator]:
        is_elsewhere = self._has_other_gpus and self.device.index != torch._C._cuda_getDevice()
        if is_elsewhere or _len_torch_dispatch_stack() or _get_deterministic_algorithms():
            return self._usual_allocators
        return self._direct_allocators


class Inputs(_plans.Inputs[torch.Tensor]):
    __slots__ = ()
    _plain = staticmethod(plain)


class Description(_plans.Description[torch.Tensor, Plan]):
    _plan = Plan
    _plain = staticmethod(plain)
    _device_of = attrgetter("device")
    _shape_of = attrgetter("shape")

    def _check(self, tensors: Slots) -> None:
        for name, tensor in zip(self._names, tensors, strict=True):
            if hasattr(tensor, "_local_tensor"):
                raise ValueError(
                    f"{self.op}: {name} is a DTensor. Pass its to_local(); or for a parameter, call the module that "
                    "fully_shard was applied to. parallelize_module can split norms, and layers from convert."
                )
            if plain(self.op, name, tensor).device.type not in ("cpu", "cuda"):
                remedy = (
                    "Call to_empty() and reset_parameters()"
                    if tensor.is_meta
                    else "Move it to the CPU or a CUDA device"
                )
                raise ValueError(f"{self.op}: {name} is on device {tensor.device}. {remedy}.")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise ValueError(f"{self.op}: {name} is sparse, nested or integer-quantized. Pass a dense tensor.")
            if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
                raise ValueError(f"{self.op}: {name} has no memory: its storage was freed. Gather or restore it first.")
