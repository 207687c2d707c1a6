"""LayerNormLinear."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseModule

__all__ = ["LayerNormLinear"]
__getattr__ = missing(__name__)


class LayerNormLinear(TransformerEngineBaseModule, ng.LayerNormLinear, fuses=True):
    __doc__ = ng.LayerNormLinear.__doc__
