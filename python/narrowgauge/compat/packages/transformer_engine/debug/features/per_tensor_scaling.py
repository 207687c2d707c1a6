"""PerTensorScaling."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["PerTensorScaling"]
__getattr__ = missing(__name__)

PerTensorScaling = CLASSES["PerTensorScaling"]
