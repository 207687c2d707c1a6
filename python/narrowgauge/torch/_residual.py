"""The residual connection of a layer that calls its children one by one."""

from collections.abc import Callable
from typing import Any

import torch

from narrowgauge import _specs
from narrowgauge.torch._call import Call


def add_residual(
    op: str, returned: Any, residual: torch.Tensor, dropout: Callable[[Call], _specs.Dropout | None] | None = None
) -> torch.Tensor:
    """`returned` is a child's output, alone or with its bias, which may be empty. `dropout` describes any."""
    out, bias = (returned, None) if isinstance(returned, torch.Tensor) else returned
    call = Call(op, "a child's output", out)
    bias_slot = call.add("a child's bias", bias) if bias is not None and bias.numel() > 0 else None
    dropped = None if dropout is None else dropout(call)
    return call(_specs.BiasDropoutAddPass(0, bias_slot, dropped, call.add("the input", residual)))
