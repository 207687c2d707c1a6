"""Quantizers, which carry a recipe and its state to the functions, and arrays that are kept quantized."""

from narrowgauge.jax.quantize._quantizers import Quantizer, ScalingMode
from narrowgauge.jax.quantize._sets import AttentionQuantizerSet, QuantizerFactory, QuantizerSet, noop_quantizer_set
from narrowgauge.jax.quantize._shards import gather_quantized, partial_amax, partial_cast
from narrowgauge.jax.quantize._tensors import ScaledTensor

__all__ = [
    "AttentionQuantizerSet",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScaledTensor",
    "ScalingMode",
    "gather_quantized",
    "noop_quantizer_set",
    "partial_amax",
    "partial_cast",
]
