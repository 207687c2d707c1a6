"""RMSNorm."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._norm import Norm

__all__ = ["RMSNorm"]
__getattr__ = missing(__name__)


class RMSNorm(Norm, ng.RMSNorm, fuses=True):
    __doc__ = ng.RMSNorm.__doc__
