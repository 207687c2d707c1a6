"""Attention and rotary embeddings."""

from narrowgauge.torch.attention import inference, rope
from narrowgauge.torch.attention.backends import AttentionBackends, record_attention_backends, set_attention_backend
from narrowgauge.torch.attention.dot_product_attention import DotProductAttention
from narrowgauge.torch.attention.inference import InferenceParams
from narrowgauge.torch.attention.max_logit import track_max_logit
from narrowgauge.torch.attention.multi_head_attention import MultiheadAttention
from narrowgauge.torch.attention.rope import (
    RotaryPositionEmbedding,
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)
from narrowgauge.torch.attention.softmax import FusedScaleMaskSoftmax, scaled_masked_softmax

__all__ = [
    "AttentionBackends",
    "DotProductAttention",
    "FusedScaleMaskSoftmax",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_fused_qkv_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "inference",
    "record_attention_backends",
    "rope",
    "scaled_masked_softmax",
    "set_attention_backend",
    "track_max_logit",
]
