"""The whole layer. It drops the arguments that Transformer Engine's does not read."""

import functools
from typing import Any

import paddle

from narrowgauge import paddle as _native
from narrowgauge.compat._missing import missing

from .attention import follow_environment, mask_if_read

__all__ = ["TransformerLayer"]
__getattr__ = missing(__name__)


class TransformerLayer(_native.TransformerLayer):
    @functools.wraps(_native.TransformerLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn_mask_type = self.self_attention.core_attention.attn_mask_type
        follow_environment(self)

    @functools.wraps(_native.TransformerLayer.forward)
    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        encoder_output: paddle.Tensor | None = None,
        enc_dec_attn_mask: paddle.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> paddle.Tensor:
        if self.layer_type == "encoder":
            encoder_output = enc_dec_attn_mask = None
        mask = mask_if_read(self.self_attn_mask_type, attention_mask)
        return super().forward(hidden_states, mask, encoder_output, enc_dec_attn_mask, *args, **kwargs)
