"""LogFp8TensorStats."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["LogFp8TensorStats"]
__getattr__ = missing(__name__)

LogFp8TensorStats = CLASSES["LogFp8TensorStats"]
