"""Keeps `torch.compile` out of the code that describes and runs native passes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def not_compiled(function: _Function) -> _Function:
    """Makes `function` a graph break, and runs it and its callees eagerly.

    It marks the function in place. `torch.compiler.disable` would import the compiler, and wrap every eager call.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    function.__dict__["_torchdynamo_disable"] = True
    return function
