"""DisableFP8GEMM."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["DisableFP8GEMM"]
__getattr__ = missing(__name__)

DisableFP8GEMM = CLASSES["DisableFP8GEMM"]
