"""The helpers with which others rebuild Transformer Engine's layers. What it leaves to a compiler is a kernel here."""

from collections.abc import Callable
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.torch._module import DTYPES, resolve_device
from narrowgauge.torch._residual import add_residual

__all__ = [
    "bias_dropout_add",
    "bias_dropout_add_fused_inference",
    "bias_dropout_add_fused_train",
    "get_bias_dropout_add",
    "no_torch_dynamo",
    "set_jit_fusion_options",
    "warmup_jit_bias_dropout_add",
    "warmup_jit_bias_dropout_add_all_dtypes",
]
__getattr__ = missing(__name__)

_OP = "bias_dropout_add"


def no_torch_dynamo(recursive: bool = True) -> Any:
    """A decorator that keeps a function out of compiled graphs."""
    return torch.compiler.disable(recursive=recursive)


def set_jit_fusion_options() -> None:
    """No kernel here comes from PyTorch's JIT, so its options are left as they are."""


def bias_dropout_add(
    x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor, prob: float, training: bool
) -> torch.Tensor:
    """`residual + dropout(x + bias)`."""
    probability = _arguments.probability(_OP, "prob", prob)
    return add_residual(_OP, (x, bias), residual, lambda call: call.dropout(probability, training))


def bias_dropout_add_fused_train(
    x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor, prob: float
) -> torch.Tensor:
    return bias_dropout_add(x, bias, residual, prob, True)


def bias_dropout_add_fused_inference(
    x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor, prob: float
) -> torch.Tensor:
    return bias_dropout_add(x, bias, residual, prob, False)


def get_bias_dropout_add(training: bool) -> Callable[..., torch.Tensor]:
    return bias_dropout_add_fused_train if training else bias_dropout_add_fused_inference


def warmup_jit_bias_dropout_add(hidden_size: int, dtype: torch.dtype, seq_length: int, micro_batch_size: int) -> None:
    """Compiles the forward kernel and plans it for this shape. The random generator is left as it was."""
    x = torch.zeros(seq_length, micro_batch_size, hidden_size, dtype=dtype, device=resolve_device(None))
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        bias_dropout_add(x, x.new_zeros(hidden_size), x, 0.1, True)


def warmup_jit_bias_dropout_add_all_dtypes(hidden_size: int, seq_length: int, micro_batch_size: int) -> None:
    for dtype in DTYPES:
        warmup_jit_bias_dropout_add(hidden_size, dtype, seq_length, micro_batch_size)
