"""LayerNorm and RMSNorm."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.layernorm import layernorm

__all__ = ["layernorm"]
__getattr__ = missing(__name__)
