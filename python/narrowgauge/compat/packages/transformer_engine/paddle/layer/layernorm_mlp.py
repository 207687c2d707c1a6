"""LayerNormMLP."""

from narrowgauge import paddle as _native
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseLayer

__all__ = ["LayerNormMLP"]
__getattr__ = missing(__name__)


class LayerNormMLP(TransformerEngineBaseLayer, _native.LayerNormMLP):
    pass
