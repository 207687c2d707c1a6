"""Transformer Engine 1.13's Paddle front end, served by `narrowgauge.paddle`."""

from narrowgauge.compat._missing import missing

from .fp8 import fp8_autocast
from .layer import (
    DotProductAttention,
    FusedScaleMaskSoftmax,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MultiHeadAttention,
    RotaryPositionEmbedding,
    TransformerLayer,
)
from .recompute import recompute

__all__ = [
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiHeadAttention",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "fp8_autocast",
    "recompute",
]
__getattr__ = missing(__name__)
