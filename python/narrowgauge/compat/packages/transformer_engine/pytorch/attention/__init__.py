"""Attention, its cache and rotary embeddings."""

from narrowgauge.compat._missing import missing

from .dot_product_attention import DotProductAttention
from .inference import InferenceParams
from .multi_head_attention import MultiheadAttention
from .rope import RotaryPositionEmbedding

__all__ = ["DotProductAttention", "InferenceParams", "MultiheadAttention", "RotaryPositionEmbedding"]
__getattr__ = missing(__name__)
