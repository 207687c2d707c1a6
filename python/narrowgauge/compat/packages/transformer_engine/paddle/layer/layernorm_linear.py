"""LayerNormLinear."""

from narrowgauge import paddle as _native
from narrowgauge.compat._missing import missing

from .base import TransformerEngineBaseLayer

__all__ = ["LayerNormLinear"]
__getattr__ = missing(__name__)


class LayerNormLinear(TransformerEngineBaseLayer, _native.LayerNormLinear):
    pass
