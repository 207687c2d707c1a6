"""The scaled, masked softmax, for attention that keeps its matrix of scores."""

from collections.abc import Callable

import paddle

from narrowgauge import _arguments, _attention
from narrowgauge._specs.softmax import SoftmaxPass
from narrowgauge.paddle import _masks
from narrowgauge.paddle._call import Call
from narrowgauge.paddle._layer import NATIVE, Layer

__all__ = ["FusedScaleMaskSoftmax"]

MaskFunction = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]


class FusedScaleMaskSoftmax(Layer):
    """`softmax(scale * inp)` over the last axis of [batch, heads, queries, keys], computed in FP32.

    The result is zero where the boolean `mask`, which broadcasts, is True, and above the diagonal if the type is
    causal. The kernel does the work of `mask_func`, which must therefore be None or the usual one: it leaves a score
    alone or, where the mask is True, lowers it to -10000 or less. One kernel serves both values of `softmax_in_fp32`.
    """

    def __init__(
        self,
        attn_mask_type: str,
        mask_func: MaskFunction | None = None,
        softmax_in_fp32: bool = True,
        backend: str = NATIVE,
    ) -> None:
        super().__init__(backend, "float32")
        op = self._op
        _masks.mask_type(op, "attn_mask_type", attn_mask_type)
        _attention.check_mask_func(op, mask_func, paddle.to_tensor, paddle.float32)
        self.attn_mask_type = attn_mask_type
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32

    def forward(self, inp: paddle.Tensor, mask: paddle.Tensor | None, scale: float | None = None) -> paddle.Tensor:
        op = self._op
        call = Call(op, "inp", inp)
        causal = "top_left" if _masks.mask_type(op, "attn_mask_type", self.attn_mask_type).causal else None
        hidden = None if mask is None else _masks.add_mask(call, "mask", mask)
        factor = 1.0 if scale is None else _arguments.number(op, "scale", scale)
        return call(SoftmaxPass(0, factor, causal, hidden, None))[0]
