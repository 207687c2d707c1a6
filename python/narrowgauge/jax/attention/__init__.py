"""Fused attention, with dense, padded or packed sequences."""

from narrowgauge.jax.attention._balancing import (
    ReorderStrategy,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from narrowgauge.jax.attention._fused import fused_attn
from narrowgauge.jax.attention._options import AttnBiasType, AttnMaskType, AttnSoftmaxType, CPStrategy, QKVLayout
from narrowgauge.jax.attention._sequences import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]
