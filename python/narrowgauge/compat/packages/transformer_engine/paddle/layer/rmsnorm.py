"""RMSNorm."""

from narrowgauge.compat._missing import missing
from narrowgauge.paddle import RMSNorm

__all__ = ["RMSNorm"]
__getattr__ = missing(__name__)
