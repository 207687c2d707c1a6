"""What the current GPU supports natively. Every recipe that exists also runs without that support."""

import torch

from narrowgauge import _modes, _native, _paths
from narrowgauge.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)


def _has_gpu() -> bool:
    """A process that was forked after CUDA started, as a data loader's is, sees the GPU but cannot use it."""
    return torch.cuda.is_available() and not torch.cuda._is_in_bad_fork()


def _capability() -> tuple[int, int] | None:
    if not _has_gpu():
        return None
    return divmod(int(_native.library.device_info(torch.cuda.current_device())["capability"]), 10)


def _is_native(recipe: Recipe, least_capability: str, return_reason: bool) -> bool | tuple[bool, str]:
    path = _paths.find(recipe._spec(), torch.cuda.current_device() if _has_gpu() else None)
    reason = (
        f"{path.format} tensor cores need a GPU of compute capability {least_capability} or more. "
        f"Here {path.format} is {path.text}."
    )
    return (path.native, "" if path.native else reason) if return_reason else path.native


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
    return _modes.default_recipe(get_device_compute_capability()[0])


def is_bf16_available() -> bool:
    """Whether there is a GPU with BF16 tensor cores."""
    return _capability() is not None


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether there is a GPU with FP8 tensor cores."""
    return _is_native(DelayedScaling(), "8.9", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether there is a GPU whose tensor cores multiply `Float8BlockScaling`'s operands."""
    return _is_native(Float8BlockScaling(), "9.0", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether there is a GPU with MXFP8 tensor cores."""
    return _is_native(MXFP8BlockScaling(), "10.0", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether there is a GPU with FP4 tensor cores."""
    return _is_native(NVFP4BlockScaling(), "10.0", return_reason)
