"""LayerNorm."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._norm import Norm

__all__ = ["LayerNorm"]
__getattr__ = missing(__name__)


class LayerNorm(Norm, ng.LayerNorm, fuses=True):
    __doc__ = ng.LayerNorm.__doc__
