"""Paddle layers with the names and defaults of Transformer Engine 1.13. The public surface is `__all__`."""

try:
    import paddle as _paddle  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "narrowgauge.paddle needs Paddle, which is not installed. Run `pip install 'narrowgauge[paddle]'`.",
        name=error.name,
    ) from error

from narrowgauge import recipe
from narrowgauge.paddle._autocast import fp8_autocast
from narrowgauge.paddle._recompute import recompute
from narrowgauge.paddle.dot_product_attention import DotProductAttention
from narrowgauge.paddle.layernorm_mlp import LayerNormMLP
from narrowgauge.paddle.linear import LayerNormLinear, Linear
from narrowgauge.paddle.multi_head_attention import MultiHeadAttention
from narrowgauge.paddle.norm import LayerNorm, RMSNorm
from narrowgauge.paddle.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from narrowgauge.paddle.softmax import FusedScaleMaskSoftmax
from narrowgauge.paddle.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiHeadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "fp8_autocast",
    "recipe",
    "recompute",
]
