"""The reference for current scaling."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.custom_recipes import CurrentScalingQuantizerRef, current_scaling_ref_quantizer_factory

__all__ = ["CurrentScalingQuantizerRef", "current_scaling_ref_quantizer_factory"]
__getattr__ = missing(__name__)
