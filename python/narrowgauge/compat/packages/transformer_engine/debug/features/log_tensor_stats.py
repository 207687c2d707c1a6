"""LogTensorStats."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["LogTensorStats"]
__getattr__ = missing(__name__)

LogTensorStats = CLASSES["LogTensorStats"]
