"""A norm and a product."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.layernorm_dense import layernorm_dense

__all__ = ["layernorm_dense"]
__getattr__ = missing(__name__)
