"""Fused attention."""

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from narrowgauge.compat import _kernel_choice
from narrowgauge.compat._missing import missing
from narrowgauge.jax import attention as _native
from narrowgauge.jax.attention import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    ReorderStrategy,
    SequenceDescriptor,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from narrowgauge.jax.attention._options import mask_type_of

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "fused_attn_thd",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]
__getattr__ = missing(__name__)

_SIGNATURE = inspect.signature(_native.fused_attn)


def canonicalize_attn_mask_type(attn_mask_type: str | AttnMaskType) -> AttnMaskType:
    return mask_type_of("canonicalize_attn_mask_type", "attn_mask_type", attn_mask_type)


@functools.wraps(_native.fused_attn)
def fused_attn(*args: Any, **kwargs: Any) -> jax.Array:
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    if not isinstance(given["sequence_descriptor"], SequenceDescriptor):
        message = "fused_attn: a mask or None as sequence_descriptor is deprecated. Pass a SequenceDescriptor."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        if not mask_type_of("fused_attn", "attn_mask_type", given["attn_mask_type"]).is_padding():
            given["sequence_descriptor"] = None
    chosen: dict[str, Any] = {
        "deterministic": _kernel_choice.is_repeatable(),
        "attention_backend": _kernel_choice.backend(),
    }
    return _native.fused_attn(**chosen | given)


def fused_attn_thd(
    qkv: Sequence[jax.Array],
    bias: jax.Array | None,
    q_seq_lens: jax.Array,
    kv_seq_lens: jax.Array,
    q_seq_offsets: jax.Array,
    kv_seq_offsets: jax.Array,
    seed: jax.Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    softmax_offset: jax.Array | None = None,
) -> jax.Array:
    """The older form of `fused_attn` for packed sequences."""
    warnings.warn("fused_attn_thd is deprecated. Use fused_attn.", DeprecationWarning, stacklevel=2)
    sequences = SequenceDescriptor.from_seqlens_and_offsets((q_seq_lens, kv_seq_lens), (q_seq_offsets, kv_seq_offsets))
    softmax = AttnSoftmaxType.VANILLA_SOFTMAX if softmax_offset is None else AttnSoftmaxType.LEARNABLE_SOFTMAX
    kinds = attn_bias_type, attn_mask_type, qkv_layout, softmax
    options = scaling_factor, dropout_probability, is_training, max_segments_per_seq, window_size
    context = context_parallel_strategy, context_parallel_causal_load_balanced, context_parallel_axis
    return fused_attn(qkv, bias, sequences, seed, *kinds, *options, *context, softmax_offset=softmax_offset)
