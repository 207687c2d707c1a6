"""Quantizers, and the recipe that they follow."""

from narrowgauge.compat._missing import missing

from .helper import (
    NVTE_FP8_COLLECTION_NAME,
    autocast,
    fp8_autocast,
    get_global_quantize_recipe,
    get_supported_scaling_modes,
    is_fp8_available,
    is_scaling_mode_supported,
    update_collections,
)
from .misc import QuantizeLayout
from .quantizer import Quantizer, QuantizerFactory, QuantizerSet, noop_quantizer_set
from .scaling_modes import ScalingMode
from .tensor import ScaledTensor

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "QuantizeLayout",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScaledTensor",
    "ScalingMode",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_supported_scaling_modes",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]
__getattr__ = missing(__name__)
