"""Those of Paddle's global settings that a pass follows."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle


def amp_dtype() -> str | None:
    """That of `paddle.amp.auto_cast`, if it is on."""
    return paddle.get_autocast_dtype() if paddle.is_autocast_enabled() else None


def without_amp() -> AbstractContextManager[Any]:
    """For Paddle's operators on scales and angles, which level O2 would round to 16 bits."""
    return paddle.amp.auto_cast(enable=False) if paddle.is_autocast_enabled() else nullcontext()


def gpu_index(place: Any) -> int | None:
    return place.gpu_device_id() if place.is_gpu_place() else None


def allows_tf32(place: Any) -> bool:
    return bool(place.is_gpu_place() and paddle.base.core.get_cublas_switch())


def is_deterministic(place: Any) -> bool:
    flag = "FLAGS_cudnn_deterministic"  # Only the builds for GPUs have it.
    return bool(place.is_gpu_place() and paddle.get_flags(flag)[flag])
