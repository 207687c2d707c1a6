"""The `fp8_autocast` context."""

import paddle

from narrowgauge import _paths
from narrowgauge.compat._missing import missing
from narrowgauge.paddle import fp8_autocast
from narrowgauge.recipe import DelayedScaling

__all__ = ["fp8_autocast", "is_fp8_available"]
__getattr__ = missing(__name__)


def is_fp8_available() -> tuple[bool, str]:
    """Whether the current device has FP8 tensor cores, and if not the reason. FP8 runs either way."""
    kind, _, index = paddle.get_device().partition(":")
    path = _paths.find(DelayedScaling()._spec(), int(index) if kind == "gpu" else None)
    return path.native, "" if path.native else f"Here FP8 is {path.text}."
