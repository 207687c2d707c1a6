"""The small helpers that clients borrow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree

from narrowgauge.compat._missing import missing
from narrowgauge.torch._module import Initializer, initialize_weight
from narrowgauge.torch._queries import get_cudnn_version, get_device_compute_capability, is_bf16_available

__all__ = [
    "SplitAlongDim",
    "divide",
    "get_cudnn_version",
    "get_default_init_method",
    "get_device_compute_capability",
    "init_method_constant",
    "init_method_normal",
    "is_bf16_available",
    "is_bf16_compatible",
    "make_weak_ref",
    "round_up_to_nearest_multiple",
    "scaled_init_method_normal",
]
__getattr__ = missing(__name__)

is_bf16_compatible = is_bf16_available


def divide(numerator: int, denominator: int) -> int:
    if numerator % denominator:
        raise ValueError(f"divide: numerator is {numerator}. Pass a multiple of {denominator}.")
    return numerator // denominator


def round_up_to_nearest_multiple(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def get_default_init_method() -> Initializer:
    return initialize_weight


def init_method_constant(val: float) -> Initializer:
    return functools.partial(torch.nn.init.constant_, val=val)


def init_method_normal(sigma: float) -> Initializer:
    return functools.partial(torch.nn.init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Initializer:
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


class SplitAlongDim:
    """`apply` returns views, which our attention reads where they lie."""

    @staticmethod
    def apply(
        mixed_x_layer: torch.Tensor, split_dim: int, split_size_or_sections: int | Sequence[int], squeeze: bool = False
    ) -> tuple[torch.Tensor, ...]:
        sizes = split_size_or_sections if isinstance(split_size_or_sections, int) else list(split_size_or_sections)
        parts = torch.split(mixed_x_layer, sizes, split_dim)
        return tuple(part.squeeze(split_dim) if squeeze else part for part in parts)


def make_weak_ref(x: Any) -> Any:
    """`x`, with each tensor in it replaced by one that has the same memory and does not keep it allocated.

    That is safe only for memory that something else holds, such as the pool of a CUDA graph.
    """
    return _pytree.tree_map_only(torch.Tensor, _without_owning, x)


def _without_owning(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "_is_encoded"):
        raise TypeError(f"make_weak_ref: x holds a {type(tensor).__name__}, which has no memory. Pass plain tensors.")
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
