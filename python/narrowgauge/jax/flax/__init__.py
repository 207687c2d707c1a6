"""Flax Linen modules with Transformer Engine's names, defaults and parameters. The public surface is `__all__`."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "narrowgauge.jax.flax needs Flax, which is not installed. Run `pip install 'narrowgauge[jax]'`.",
        name=error.name,
    ) from error

from narrowgauge.jax.flax._axes import extend_logical_axis_rules
from narrowgauge.jax.flax._base import make_dot_general_cls
from narrowgauge.jax.flax.module import DenseGeneral, LayerNorm, LayerNormDenseGeneral, LayerNormMLP
from narrowgauge.jax.flax.transformer import (
    DotProductAttention,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayer,
    TransformerLayerType,
)

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
]
