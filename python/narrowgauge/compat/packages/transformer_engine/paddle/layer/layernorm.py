"""LayerNorm."""

from narrowgauge.compat._missing import missing
from narrowgauge.paddle import LayerNorm

__all__ = ["LayerNorm"]
__getattr__ = missing(__name__)
