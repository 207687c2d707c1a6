"""The layers, each a subclass of narrowgauge's with the same `forward`."""

from narrowgauge.compat._missing import missing

from .base import UserBufferQuantizationMode, destroy_ub, initialize_ub
from .fp8_padding import Fp8Padding
from .fp8_unpadding import Fp8Unpadding
from .grouped_linear import GroupedLinear
from .layernorm import LayerNorm
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
from .rmsnorm import RMSNorm

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "initialize_ub",
]
__getattr__ = missing(__name__)
