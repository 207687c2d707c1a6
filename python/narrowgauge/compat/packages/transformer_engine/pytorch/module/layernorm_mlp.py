"""LayerNormMLP."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseModule

__all__ = ["LayerNormMLP"]
__getattr__ = missing(__name__)


class LayerNormMLP(TransformerEngineBaseModule, ng.LayerNormMLP, fuses=True):
    __doc__ = ng.LayerNormMLP.__doc__
