"""Linear."""

from narrowgauge import paddle as _native
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseLayer

__all__ = ["Linear"]
__getattr__ = missing(__name__)


class Linear(TransformerEngineBaseLayer, _native.Linear):
    pass
