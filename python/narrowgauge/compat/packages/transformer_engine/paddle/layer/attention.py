"""The attention layers.

They drop the arguments that Transformer Engine's do not read, and the environment chooses their kernels.
"""

import functools
from typing import Any

import paddle

from narrowgauge import paddle as _native
from narrowgauge.compat import _kernel_choice
from narrowgauge.compat._missing import missing
from narrowgauge.paddle import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["DotProductAttention", "MultiHeadAttention", "RotaryPositionEmbedding", "apply_rotary_pos_emb"]
__getattr__ = missing(__name__)


def follow_environment(layer: paddle.nn.Layer) -> None:
    for child in layer.sublayers(include_self=True):
        if isinstance(child, _native.DotProductAttention):
            child.repeatable_gradients = _kernel_choice.is_repeatable()
            child.attention_backend = _kernel_choice.backend()


def mask_if_read(mask_type: str, mask: paddle.Tensor | None) -> paddle.Tensor | None:
    return None if mask_type == "causal" else mask


class DotProductAttention(_native.DotProductAttention):
    @functools.wraps(_native.DotProductAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        follow_environment(self)

    @functools.wraps(_native.DotProductAttention.forward)
    def forward(
        self,
        query_layer: paddle.Tensor,
        key_layer: paddle.Tensor,
        value_layer: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> paddle.Tensor:
        mask = mask_if_read(self.attn_mask_type, attention_mask)
        return super().forward(query_layer, key_layer, value_layer, mask, *args, **kwargs)


class MultiHeadAttention(_native.MultiHeadAttention):
    @functools.wraps(_native.MultiHeadAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.attn_mask_type = self.core_attention.attn_mask_type
        follow_environment(self)

    @functools.wraps(_native.MultiHeadAttention.forward)
    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        encoder_output: paddle.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = mask_if_read(self.attn_mask_type, attention_mask)
        encoded = encoder_output if self.attention_type == "cross" else None
        return super().forward(hidden_states, mask, encoded, *args, **kwargs)
