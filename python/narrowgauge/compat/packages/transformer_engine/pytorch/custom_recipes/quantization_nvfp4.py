"""The reference for NVFP4."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.custom_recipes import NVFP4QuantizerRef, nvfp4_ref_rht_2d_quantizer_factory

__all__ = ["NVFP4QuantizerRef", "nvfp4_ref_rht_2d_quantizer_factory"]
__getattr__ = missing(__name__)
