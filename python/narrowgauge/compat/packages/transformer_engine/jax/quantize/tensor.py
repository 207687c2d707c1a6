"""Arrays that are kept as codes and scales."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.quantize import ScaledTensor

__all__ = ["ScaledTensor"]
__getattr__ = missing(__name__)
