"""Norms, products and the MLP."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.flax.module import (
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    TransformerEngineBase,
)

__all__ = ["DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP", "TransformerEngineBase"]
__getattr__ = missing(__name__)
