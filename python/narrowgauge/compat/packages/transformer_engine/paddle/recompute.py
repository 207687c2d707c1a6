"""Recomputation."""

from collections.abc import Callable
from typing import Any

from narrowgauge import paddle as _native
from narrowgauge.compat import _environment
from narrowgauge.compat._missing import missing

__all__ = ["recompute"]
__getattr__ = missing(__name__)


def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _environment.flag("DISABLE_RECOMPUTE"):
        raise RuntimeError("recompute: NVTE_DISABLE_RECOMPUTE is set. Unset it, or call the function itself.")
    return _native.recompute(function, *args, **kwargs)
