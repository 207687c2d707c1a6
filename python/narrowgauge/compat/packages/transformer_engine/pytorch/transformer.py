"""TransformerLayer."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from .attention import MultiheadAttention
from .attention._base import LenientAttention
from .module import LayerNorm, LayerNormMLP, RMSNorm

__all__ = ["TransformerLayer"]
__getattr__ = missing(__name__)


class TransformerLayer(ng.TransformerLayer, LenientAttention):
    __doc__ = ng.TransformerLayer.__doc__
    _child_classes = LayerNorm, LayerNormMLP, MultiheadAttention, RMSNorm
