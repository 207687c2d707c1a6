"""DisableFP8Layer."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["DisableFP8Layer"]
__getattr__ = missing(__name__)

DisableFP8Layer = CLASSES["DisableFP8Layer"]
