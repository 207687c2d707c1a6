"""What the current GPU supports natively. Every recipe that exists also runs without that support."""

import torch

from narrowgauge import _native
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Recipe

_DELAYED = DelayedScaling()
_CURRENT = Float8CurrentScaling()


def _capability() -> tuple[int, int] | None:
    if not torch.cuda.is_available():
        return None
    return divmod(int(_native.library.device_info(torch.cuda.current_device())["capability"]), 10)


def _answer(reason: str, return_reason: bool) -> bool | tuple[bool, str]:
    return (not reason, reason) if return_reason else not reason


def get_device_compute_capability() -> tuple[int, int]:
    """That of the current GPU, as `narrowgauge.limit_device` leaves it, or (0, 0) without one."""
    return _capability() or (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """That of the cuDNN in use, or (0, 0, 0) if there is none."""
    try:
        major, minor, patch = map(int, _native.library.library_info("cuDNN")["version"].split("."))
    except RuntimeError:
        return 0, 0, 0
    return major, minor, patch


def get_default_recipe() -> Recipe:
    """The recipe of an `autocast` that names none."""
    return _CURRENT if get_device_compute_capability() >= (12, 0) else _DELAYED


def is_bf16_available() -> bool:
    """Whether there is a GPU with BF16 tensor cores."""
    return _capability() is not None


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether there is a GPU with FP8 tensor cores."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    reason = f"FP8 tensor cores need a GPU of compute capability 8.9 or more. Here FP8 is {fp8_path(device)}."
    return _answer("" if _has_fp8_tensor_cores(device) else reason, return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer("narrowgauge has no Float8BlockScaling recipe.", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer("narrowgauge has no MXFP8BlockScaling recipe.", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return _answer("narrowgauge has no NVFP4BlockScaling recipe.", return_reason)


def _has_fp8_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and bool(_native.library.device_info(device.index)["fp8_tensor_cores"])


def fp8_path(device: torch.device) -> str:
    return _native.fp8_path(device.index if device.type == "cuda" else None)
