"""GroupedLinear."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseModule

__all__ = ["GroupedLinear"]
__getattr__ = missing(__name__)


class GroupedLinear(TransformerEngineBaseModule, ng.GroupedLinear):
    __doc__ = ng.GroupedLinear.__doc__
