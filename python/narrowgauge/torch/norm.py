"""LayerNorm, RMSNorm and the L2 norm."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._call import Call, autocast_dtype
from narrowgauge.torch._module import Device, Module, WatchedModule, is_fusable

__all__ = ["L2Normalization", "LayerNorm", "RMSNorm"]

_PHASES = ("forward", "backward", "inference")


def present_margins(margins: Mapping[str, int]) -> tuple[int, int]:
    """Those of the pass that is being described, and of its backward pass."""
    return margins.get("forward" if torch.is_grad_enabled() else "inference", 0), margins.get("backward", 0)


class _Norm(Module):
    _rms: ClassVar[bool]
    _rounds_factor = False  # As `_specs.Norm` has it.
    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | Mapping[str, int] = 0,
    ) -> None:
        super().__init__(device, dtype or params_dtype)
        op = self._op
        if dtype is not None and params_dtype is not None:
            raise ValueError(f"{op}: dtype is {dtype} and its alias params_dtype {params_dtype}. Pass one.")
        if (normalized_shape is None) == (hidden_size is None):
            raise ValueError(
                f"{op}: normalized_shape is {normalized_shape} and its alias hidden_size {hidden_size}. Pass one."
            )
        shape = hidden_size if normalized_shape is None else normalized_shape
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        self.normalized_shape = tuple(_arguments.count(op, "normalized_shape", size) for size in sizes)
        self.eps = _arguments.number(op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered_gamma
        self._sm_margins = dict.fromkeys(_PHASES, 0)
        for phase, margin in (
            sm_margin if isinstance(sm_margin, Mapping) else dict.fromkeys(_PHASES, sm_margin)
        ).items():
            _arguments.choose(op, "a key of sm_margin", phase, _PHASES)
            self._sm_margins[phase] = _arguments.count(op, "sm_margin", margin)
        self._add_norm_parameters("", self.normalized_shape, zero_centered_gamma, self._rms)
        self.sequence_parallel = bool(sequence_parallel)
        self._mark_norm_parameters("", self.sequence_parallel)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The result has the dtype of PyTorch's autocast if that is on, and otherwise that of the weight."""
        if type(input) is not torch.Tensor and hasattr(type(input), "to_local"):
            from narrowgauge.torch._data_parallel import dtensors

            return dtensors.norm(self._op, len(self.normalized_shape), input, self.weight, self.bias, self._normalize)
        return self._normalize(input, self.weight, self.bias)

    def _normalize(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        call = Call(self._op, "the input", input)
        gamma, beta = call.add("weight", weight), call.add_optional("bias", bias)
        norm = _specs.Norm(self._rms, gamma, beta, self.eps, bool(self.zero_centered_gamma), self._rounds_factor)
        return call(_specs.NormPass(0, norm, autocast_dtype(input), *self._margins()))

    _fusable_forward: ClassVar[Any] = forward  # While it is this one, `ops.Sequential` may use `_stage` instead.

    def _margins(self) -> tuple[int, int]:
        return present_margins(self._sm_margins)

    def _stage(self, blocks: Blocks) -> chain.Normalize:
        return chain.Normalize(self._describe(blocks), *self._margins())

    def _describe(self, blocks: Blocks) -> _specs.Norm:
        """For a parent that does this module's work in its own pass."""
        gamma = blocks.add_parameter(self, "weight")
        beta = None if self.bias is None else blocks.add_parameter(self, "bias")
        return _specs.Norm(self._rms, gamma, beta, self.eps, bool(self.zero_centered_gamma), self._rounds_factor)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the trailing `normalized_shape`.

    With `zero_centered_gamma` the factor is `1 + weight`. `sm_margin` is how many multiprocessors the kernels
    leave for other work: a number, or one for each of "forward", "backward" and "inference". `sequence_parallel` marks
    the parameters as those whose gradients have to be summed across ranks.
    """

    _rms = False


class RMSNorm(_Norm):
    """`x / sqrt(mean(x**2) + eps) * weight`, with the options of `LayerNorm`."""

    _rms = True


class L2Normalization(WatchedModule):
    """`x / sqrt(sum(x**2) + eps)` over the last axis. It has no parameters, and keeps the input's dtype."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = _arguments.number("L2Normalization", "eps", eps, least=0)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return Call("L2Normalization", "the input", input)(_specs.L2NormPass(0, self.eps))

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


def is_fusable_norm(child: Any) -> bool:
    """Whether `child` is a norm over one axis that a parent may run as part of its own pass."""
    return (
        (is_fusable(child, LayerNorm) or is_fusable(child, RMSNorm))
        and len(child.normalized_shape) == 1
        and not any(child._sm_margins.values())
    )
