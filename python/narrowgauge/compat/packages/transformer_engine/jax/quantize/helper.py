"""The present recipe, and what the devices have tensor cores for."""

import warnings

from narrowgauge import _arguments
from narrowgauge.compat._jax_devices import get_device_compute_capability
from narrowgauge.compat._missing import missing
from narrowgauge.jax import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from narrowgauge.jax._autocast import current_recipe as get_global_quantize_recipe
from narrowgauge.jax.quantize import ScalingMode

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_supported_scaling_modes",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "update_collections",
]
__getattr__ = missing(__name__)

_LEAST_CAPABILITY = {"none": -1, "delayed": 89, "current": 89, "block": 90, "mxfp8": 100, "nvfp4": 100}


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """Whether that GPU, or each one, has tensor cores for the mode, and if not the reason. Every mode runs anywhere."""
    _arguments.choose("is_scaling_mode_supported", "scaling_mode", scaling_mode, tuple(ScalingMode))
    least = _LEAST_CAPABILITY[scaling_mode.value[0]]
    if get_device_compute_capability(-1 if gpu_id is None else gpu_id) >= least:
        return True, ""
    return False, f"{scaling_mode.name} is emulated here. Its tensor cores need compute capability {least / 10}."


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    warnings.warn("is_fp8_available is deprecated. Use is_scaling_mode_supported.", DeprecationWarning, stacklevel=2)
    return is_scaling_mode_supported(scaling_mode, gpu_id)


def get_supported_scaling_modes() -> list[ScalingMode]:
    return [mode for mode in ScalingMode if mode is not ScalingMode.NO_SCALING and is_scaling_mode_supported(mode)[0]]
