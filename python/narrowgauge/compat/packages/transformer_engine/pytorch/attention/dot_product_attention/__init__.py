"""DotProductAttention, and the helpers of its context parallelism."""

from narrowgauge.compat._missing import missing

from . import context_parallel, softmax
from .dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention", "context_parallel", "softmax"]
__getattr__ = missing(__name__)
