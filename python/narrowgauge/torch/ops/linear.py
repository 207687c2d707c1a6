"""The product, the bias, and the two together."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import DTYPES, Device, Module
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch._rng import GetTracker
from narrowgauge.torch.ops._deferred import materialize
from narrowgauge.torch.ops.communication import require_one_rank
from narrowgauge.torch.ops.op import FusedOperation, NativeOperation

__all__ = ["BasicLinear", "Bias", "Linear"]


def _initialize_weight(weight: torch.Tensor) -> None:
    """As `torch.nn.Linear` does."""
    bound = 1 / math.sqrt(max(weight.shape[1], 1))
    weight.uniform_(-bound, bound)


class BasicLinear(ProductModule, NativeOperation):
    """`x @ weight.T`, quantized inside `autocast`.

    `accumulate_into_main_grad` adds the weight's gradient to `weight.main_grad`. The weight is initialized inside
    `rng_state_tracker_function().fork()`. The tensor-parallel options take a group of one rank.
    """

    weight: torch.Tensor
    use_bias = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: GetTracker | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        _arguments.choose("BasicLinear", "dtype", dtype or torch.get_default_dtype(), DTYPES)
        super().__init__(1, device, dtype, accumulate_into_main_grad, False, None)
        op = self._op
        _arguments.choose(op, "tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        _arguments.functions(op, rng_state_tracker_function=rng_state_tracker_function)
        _arguments.refuse(op, userbuffers_options=userbuffers_options)
        self.in_features = _arguments.count(op, "in_features", in_features)
        self.out_features = _arguments.count(op, "out_features", out_features)
        self.tensor_parallel_mode = tensor_parallel_mode
        self.tensor_parallel_group = tensor_parallel_group
        self.sequence_parallel = sequence_parallel
        self._check_group()
        self._track_rng(rng_state_tracker_function)
        self._add_weight("weight", (self.out_features, self.in_features), _initialize_weight)

    def _check_group(self) -> None:
        if self.tensor_parallel_mode is not None:
            require_one_rank(self._op, "tensor_parallel_group", self.tensor_parallel_group)

    def _stage(self, blocks: Blocks) -> chain.Options:
        self._check_group()
        materialize(self, blocks.device)
        return self._describe_product(blocks, 0, ("weight",), ())

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Bias(Module, NativeOperation):
    """`x + bias`, along the last axis. After a `BasicLinear` it is part of the product."""

    bias: torch.Tensor

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
    ) -> None:
        _arguments.choose("Bias", "dtype", dtype or torch.get_default_dtype(), DTYPES)
        super().__init__(device, dtype)
        if tensor_parallel:
            require_one_rank(self._op, "tensor_parallel_group", tensor_parallel_group)
        self.size = _arguments.count(self._op, "size", size)
        self._add_bias("bias", self.size, True)

    def _stage(self, blocks: Blocks) -> chain.Options:
        materialize(self, blocks.device)
        return chain.AddBias(blocks.add_parameter(self, "bias"))

    def extra_repr(self) -> str:
        return str(self.size)


class Linear(FusedOperation):
    """A `BasicLinear` and a `Bias`, whose parameters `weight` and `bias` stand for.

    A state dict names them `basic_ops.0.weight` and `basic_ops.1.bias`. That of a `torch.nn.Linear` loads too.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: GetTracker | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        with _arguments.on_behalf_of("Linear"):
            product = BasicLinear(
                in_features,
                out_features,
                device=device,
                dtype=dtype,
                tensor_parallel_mode=tensor_parallel_mode,
                tensor_parallel_group=tensor_parallel_group,
                sequence_parallel=sequence_parallel,
                rng_state_tracker_function=rng_state_tracker_function,
                accumulate_into_main_grad=accumulate_into_main_grad,
            )
        super().__init__([product, Bias(out_features, device=device, dtype=dtype)] if bias else [product])
        self.in_features, self.out_features = product.in_features, product.out_features
        self.register_load_state_dict_pre_hook(_take_plain_names)  # type: ignore[no-untyped-call]

    @property
    def weight(self) -> Any:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> Any:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" or (name == "bias" and self.bias is not None):
            setattr(self.basic_ops[_OWNERS[name]], name, value)
        elif name != "bias":
            super().__setattr__(name, value)
        elif value is not None:
            raise ValueError("Linear: bias is being set, but would not be added. Build it with bias=True.")

    def _parts(self) -> list[Any]:
        return list(self.basic_ops)

    def reset_parameters(self) -> None:
        for op in self._parts():
            op.reset_parameters()

    def _faults(self, state_dict: dict[str, Any], prefix: str, assigns: bool) -> Iterator[str]:
        renamed = dict(state_dict)
        _take_plain_names(self, renamed, prefix)
        for index, op in enumerate(self._parts()):
            yield from op._faults(renamed, f"{prefix}basic_ops.{index}.", assigns)


_OWNERS = {"weight": 0, "bias": 1}


def _take_plain_names(linear: Linear, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, index in _OWNERS.items():
        if prefix + name in state_dict and index < len(linear.basic_ops):
            state_dict.setdefault(f"{prefix}basic_ops.{index}.{name}", state_dict.pop(prefix + name))
