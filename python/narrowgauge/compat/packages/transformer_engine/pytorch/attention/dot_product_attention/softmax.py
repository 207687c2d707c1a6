"""Softmax with a scale and a mask."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch import FusedScaleMaskSoftmax

__all__ = ["FusedScaleMaskSoftmax"]
__getattr__ = missing(__name__)
