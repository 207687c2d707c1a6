"""Rotary position embeddings."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing
from narrowgauge.torch import apply_fused_qkv_rotary_pos_emb, apply_rotary_pos_emb

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]
__getattr__ = missing(__name__)


class RotaryPositionEmbedding(ng.RotaryPositionEmbedding):
    __doc__ = ng.RotaryPositionEmbedding.__doc__
