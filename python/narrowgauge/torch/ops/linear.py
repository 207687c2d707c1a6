"""The product, the bias, and the two together."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs import chain
from narrowgauge.torch import _ranks
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import DTYPES, Device, Module
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch._rng import GetTracker
from narrowgauge.torch._sharding import replica_marks, shard_marks
from narrowgauge.torch.ops._deferred import materialize
from narrowgauge.torch.ops.op import FusedOperation, NativeOperation

__all__ = ["BasicLinear", "Bias", "Linear"]


def _initialize_weight(in_features: int, weight: torch.Tensor) -> None:
    """As `torch.nn.Linear` does."""
    bound = 1 / math.sqrt(max(in_features, 1))
    weight.uniform_(-bound, bound)


def _overlap_options(op: str, options: dict[str, Any] | None) -> dict[str, Any]:
    """`userbuffers_options`, as a module's `ub_*` options."""
    if options is None:
        return {}
    if not isinstance(options, dict) or {*options} != {"comm_name"}:
        raise ValueError(f"{op}: userbuffers_options is {options!r}. Pass {{'comm_name': name}}, such as 'fc1'.")
    return {"ub_overlap_ag": True, "ub_overlap_rs": True, "ub_name": options["comm_name"]}


class BasicLinear(ProductModule, NativeOperation):
    """`x @ weight.T`, quantized inside `autocast`.

    `accumulate_into_main_grad` adds the weight's gradient to `weight.main_grad`. The weight is initialized inside
    `rng_state_tracker_function().fork()`. The tensor-parallel options are those of the module `Linear`, but a group of
    None stands for all ranks, and `in_features` and `out_features` remain those of the whole.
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
        self.in_features = _arguments.count(op, "in_features", in_features)
        self.out_features = _arguments.count(op, "out_features", out_features)
        self.tensor_parallel_mode = tensor_parallel_mode
        group = (
            _ranks.group_or_world(op, "tensor_parallel_group", tensor_parallel_group) if tensor_parallel_mode else None
        )
        overlap = _overlap_options(op, userbuffers_options)
        parallelism = self._share_among_ranks(op, {"tp_group": group, "sequence_parallel": sequence_parallel} | overlap)
        self.local_in_features, self.local_out_features = self.in_features, self.out_features
        if tensor_parallel_mode == "column":
            self.local_out_features = parallelism.share(op, "out_features", self.out_features)
        elif tensor_parallel_mode == "row":
            self.local_in_features = parallelism.share(op, "in_features", self.in_features)
        self._track_rng(rng_state_tracker_function)
        initializer = functools.partial(_initialize_weight, self.in_features)
        self._add_weight("weight", (self.local_out_features, self.local_in_features), initializer)
        self._mark_product(("weight",), (), tensor_parallel_mode)

    @property
    def tensor_parallel_group(self) -> Any:
        return self.tp_group

    def _check_group(self) -> None:
        if (
            self.tensor_parallel_mode
            and self.tp_group is None
            and _ranks.ranks_of(_ranks.group_or_world(self._op, "", None))
        ):
            raise RuntimeError(
                f"{self._op}: tensor_parallel_mode is '{self.tensor_parallel_mode}', but the weight was made whole, "
                "before there were other ranks. Build it after init_process_group()."
            )

    def _stage(self, blocks: Blocks) -> chain.Options:
        self._check_group()
        materialize(self, blocks.device)
        return self._describe_product(blocks, 0, ("weight",), (), split=self.tensor_parallel_mode)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Bias(Module, NativeOperation):
    """`x + bias`, along the last axis. After a `BasicLinear` it is part of the product.

    With `tensor_parallel`, each rank has a share of its `size`.
    """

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
        op = self._op
        group = _ranks.group_or_world(op, "tensor_parallel_group", tensor_parallel_group) if tensor_parallel else None
        self.size = _arguments.count(op, "size", size)
        self.local_size = self._share_among_ranks(op, {"tp_group": group}).share(op, "size", self.size)
        self._add_bias("bias", self.local_size, True)
        if tensor_parallel:
            self._mark("bias", shard_marks(0))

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
            product = self._child_class(BasicLinear)(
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
        parts: list[Any] = [product]
        if bias:
            is_shared, group = tensor_parallel_mode == "column", product.tp_group
            parts.append(
                self._child_class(Bias)(
                    out_features, device=device, dtype=dtype, tensor_parallel=is_shared, tensor_parallel_group=group
                )
            )
            if not is_shared:
                parts[1]._mark("bias", replica_marks(product.sequence_parallel))
        super().__init__(parts)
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
