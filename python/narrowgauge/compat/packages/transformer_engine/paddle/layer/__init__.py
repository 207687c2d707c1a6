"""The layers."""

from narrowgauge.compat._missing import missing

from . import rmsnorm
from .attention import DotProductAttention, MultiHeadAttention, RotaryPositionEmbedding
from .layernorm import LayerNorm
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
from .softmax import FusedScaleMaskSoftmax
from .transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiHeadAttention",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "rmsnorm",
]
__getattr__ = missing(__name__)
