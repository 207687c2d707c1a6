"""A norm and an MLP."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.layernorm_mlp import layernorm_mlp

__all__ = ["layernorm_mlp"]
__getattr__ = missing(__name__)
