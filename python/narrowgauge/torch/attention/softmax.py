"""The scaled, masked softmax, for attention that keeps its matrix of scores."""

from collections.abc import Callable
from functools import partial

import torch

from narrowgauge import _arguments, _attention
from narrowgauge._specs.softmax import SoftmaxPass
from narrowgauge.torch._call import Call

__all__ = ["FusedScaleMaskSoftmax", "scaled_masked_softmax"]

MaskFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def scaled_masked_softmax(
    inp: torch.Tensor,
    mask: torch.Tensor | None = None,
    scale: float = 1.0,
    causal: str | None = None,
    softmax_offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """`softmax(scale * inp)` over the last axis of [batch, heads, queries, keys], computed in FP32.

    The result is zero where the boolean `mask`, which broadcasts, is True, and above the diagonal if `causal` is
    "top_left" or "bottom_right". A row that is all masked gives zeros and a zero gradient. `softmax_offset` has one
    value for each head, and adds its exponential to the denominator. Leading axes of `inp` may be left out.
    """
    op = "scaled_masked_softmax"
    _arguments.choose(op, "causal", causal, (None, "top_left", "bottom_right"))
    return _softmax(op, inp, mask, scale, causal, softmax_offset)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """`scaled_masked_softmax` under Transformer Engine's mask types.

    The kernel does the work of `mask_func`, which must therefore be None or the usual one: it leaves a score alone
    or, where the mask is True, lowers it to -10000 or less. One kernel serves both values of `softmax_in_fp32`.
    """

    def __init__(self, mask_func: MaskFunction | None = None, softmax_in_fp32: bool = True) -> None:
        super().__init__()
        op = "FusedScaleMaskSoftmax"
        _attention.check_mask_func(op, mask_func, partial(torch.tensor, device="cpu"), torch.float32)
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32

    def forward(
        self,
        inp: torch.Tensor,
        mask: torch.Tensor | None,
        attn_mask_type: str,
        scale: float | None = None,
        softmax_offset: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The causal types take `mask` if there is one, "no_mask" takes none, and the others need one.

        For "padding_causal_bottom_right" it is the whole [..., queries, keys] mask, diagonal included.
        """
        op = "FusedScaleMaskSoftmax"
        kind = _attention.mask_type(op, "attn_mask_type", attn_mask_type)
        needs_mask = kind.padding or kind.arbitrary
        if (needs_mask or not kind.causal) and (mask is None) == needs_mask:
            remedy = "Pass a boolean tensor." if mask is None else "Pass None, or the type 'arbitrary'."
            raise ValueError(f"{op}: mask is {_arguments.show(mask)} and attn_mask_type {attn_mask_type!r}. {remedy}")
        has_own_diagonals = kind.causal and kind.bottom_right and kind.padding
        if (
            has_own_diagonals
            and isinstance(mask, torch.Tensor)
            and isinstance(inp, torch.Tensor)
            and mask.shape[-2:] != inp.shape[-2:]
        ):
            raise ValueError(
                f"{op}: mask is {_arguments.show(mask)} and attn_mask_type {attn_mask_type!r}, whose diagonal differs "
                f"between sequences. Pass a mask that includes it, with the last dimensions {list(inp.shape[-2:])}."
            )
        corner = "bottom_right" if kind.bottom_right else "top_left"
        causal = corner if kind.causal and not has_own_diagonals else None
        return _softmax(op, inp, mask, 1.0 if scale is None else scale, causal, softmax_offset)


def _softmax(
    op: str, inp: torch.Tensor, mask: torch.Tensor | None, scale: float, causal: str | None, offset: torch.Tensor | None
) -> torch.Tensor:
    call = Call(op, "inp", inp)
    slots = call.add_optional("mask", mask), call.add_optional("softmax_offset", offset)
    return call(SoftmaxPass(0, _arguments.number(op, "scale", scale), causal, *slots))
