"""The attention modules and the layer.

They drop the arguments that Transformer Engine's do not read, and the environment chooses their kernels.
"""

from dataclasses import field

import jax
from flax import linen as nn

from narrowgauge._attention import MaskNames
from narrowgauge.compat import _kernel_choice
from narrowgauge.compat._missing import missing
from narrowgauge.jax import flax as _native
from narrowgauge.jax.attention import SequenceDescriptor
from narrowgauge.jax.attention._options import mask_type_of
from narrowgauge.jax.flax import RelativePositionBiases, TransformerLayerType, extend_logical_axis_rules
from narrowgauge.jax.flax._attention_stage import Scores
from narrowgauge.jax.flax._dot_product_attention import Mask
from narrowgauge.jax.flax._passes import Outputs

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]
__getattr__ = missing(__name__)


def _if_read(module: nn.Module, type_name: str, mask: Mask) -> Mask:
    """An array counts only under a padding type."""
    kind = mask_type_of(type(module).__name__, type_name, getattr(module, type_name))
    return mask if kind.is_padding() or isinstance(mask, SequenceDescriptor) else None


class DotProductAttention(_native.DotProductAttention):
    repeatable_gradients: bool = field(default_factory=_kernel_choice.is_repeatable)
    attention_backend: str = field(default_factory=_kernel_choice.backend)

    def _scores(self, mask: Mask, bias: jax.Array | None, deterministic: bool, names: MaskNames) -> Scores:
        return super()._scores(_if_read(self, "attn_mask_type", mask), bias, deterministic, names)


class MultiHeadAttention(_native.MultiHeadAttention):
    repeatable_gradients: bool = field(default_factory=_kernel_choice.is_repeatable)
    attention_backend: str = field(default_factory=_kernel_choice.backend)

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array | None = None,
        mask: Mask = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
    ) -> Outputs:
        mask = _if_read(self, "attn_mask_type", mask)
        return super().__call__(inputs_q, inputs_kv, mask, bias, decode=decode, deterministic=deterministic)


class TransformerLayer(_native.TransformerLayer):
    repeatable_gradients: bool = field(default_factory=_kernel_choice.is_repeatable)
    attention_backend: str = field(default_factory=_kernel_choice.backend)

    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Mask = None,
        encoder_decoder_mask: Mask = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> jax.Array:
        if self.layer_type is TransformerLayerType.ENCODER:
            encoded = encoder_decoder_mask = None
        mask = _if_read(self, "self_attn_mask_type", attention_mask)
        return super().__call__(inputs, encoded, mask, encoder_decoder_mask, deterministic, decode, max_decode_length)
