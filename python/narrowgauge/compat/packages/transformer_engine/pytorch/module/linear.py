"""Linear."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseModule

__all__ = ["Linear"]
__getattr__ = missing(__name__)


class Linear(TransformerEngineBaseModule, ng.Linear, fuses=True):
    __doc__ = ng.Linear.__doc__
