"""Quantizers, which carry a recipe and its state to the functions."""

from narrowgauge.jax.quantize._quantizers import Quantizer, ScalingMode
from narrowgauge.jax.quantize._sets import AttentionQuantizerSet, QuantizerFactory, QuantizerSet, noop_quantizer_set

__all__ = [
    "AttentionQuantizerSet",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "noop_quantizer_set",
]
