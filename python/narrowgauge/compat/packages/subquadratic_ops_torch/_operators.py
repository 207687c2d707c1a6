"""`torch.ops.subquadratic_ops_torch`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("subquadratic_ops_torch", "FRAGMENT")


def also_an_operator(function: _Function) -> _Function:
    """Gives `function` a second name under `torch.ops`. Direct calls go past the dispatcher, and so cost no more."""
    _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=function.__name__))
    _LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")
    return function
