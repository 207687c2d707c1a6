"""DotProductAttention, and the helpers of its context parallelism."""

from narrowgauge.compat._missing import missing

from . import context_parallel
from .dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention", "context_parallel"]
__getattr__ = missing(__name__)
