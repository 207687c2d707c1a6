"""The kinds of scaling."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.quantize import ScalingMode

__all__ = ["ScalingMode"]
__getattr__ = missing(__name__)
