"""The scaled, masked softmax."""

import paddle

from narrowgauge import paddle as _native
from narrowgauge.compat._missing import missing

__all__ = ["FusedScaleMaskSoftmax"]
__getattr__ = missing(__name__)


class FusedScaleMaskSoftmax(_native.FusedScaleMaskSoftmax):
    def forward(self, inp: paddle.Tensor, mask: paddle.Tensor | None, scale: float | None = None) -> paddle.Tensor:
        return super().forward(inp, None if self.attn_mask_type == "causal" else mask, scale)
