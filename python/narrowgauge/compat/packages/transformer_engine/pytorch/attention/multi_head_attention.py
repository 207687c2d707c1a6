"""MultiheadAttention."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ..module import LayerNorm, LayerNormLinear, Linear, RMSNorm
from ..module._norm import L2Normalization
from ._base import LenientAttention
from .dot_product_attention import DotProductAttention

__all__ = ["MultiheadAttention"]
__getattr__ = missing(__name__)


class MultiheadAttention(ng.MultiheadAttention, LenientAttention, fuses=True):
    __doc__ = ng.MultiheadAttention.__doc__
    _child_classes = DotProductAttention, L2Normalization, LayerNorm, LayerNormLinear, Linear, RMSNorm
