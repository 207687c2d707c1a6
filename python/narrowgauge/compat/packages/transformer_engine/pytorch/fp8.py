"""The older path of `quantization`."""

from narrowgauge.compat._missing import missing

from ..common.recipe import DelayedScaling, Format, Recipe
from .quantization import (
    FP8GlobalStateManager,
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
    fp8_autocast,
    fp8_model_init,
    get_default_fp8_recipe,
    get_fp8_te_dtype,
    get_fp8_torch_dtype,
)

__all__ = [
    "DelayedScaling",
    "FP8GlobalStateManager",
    "Format",
    "Recipe",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "get_fp8_te_dtype",
    "get_fp8_torch_dtype",
]
__getattr__ = missing(__name__)
