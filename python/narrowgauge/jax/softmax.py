"""The scaled, masked softmax, for attention that keeps its matrix of scores."""

import enum

import jax

from narrowgauge import _arguments
from narrowgauge._specs.softmax import SoftmaxPass
from narrowgauge.jax._call import Call

__all__ = ["SoftmaxFusionType", "softmax"]


class SoftmaxFusionType(enum.Enum):
    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


def softmax(
    logits: jax.Array,
    mask: jax.Array | None = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
    *,
    softmax_offset: jax.Array | None = None,
) -> jax.Array:
    """`softmax(scale_factor * logits)` over the last axis of [batch, heads, queries, keys], computed in FP32.

    The result is zero where `mask`, which broadcasts, is set, and above the diagonal for the triangular type. A row
    that is all masked gives zeros. `softmax_offset` has one value a head, and adds its exponential to the denominator.
    """
    op, kind = "softmax", softmax_fusion_type
    _arguments.choose(op, "softmax_fusion_type", kind, tuple(SoftmaxFusionType))
    is_causal = kind is SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED
    if not is_causal and (mask is None) == (kind is SoftmaxFusionType.SCALED_MASKED):
        remedy = "Pass a boolean array." if mask is None else "Pass None, or the type SCALED_MASKED."
        raise ValueError(f"{op}: mask is {_arguments.show(mask)} and softmax_fusion_type {kind.name}. {remedy}")
    call = Call(op)
    spec = SoftmaxPass(
        call.add("logits", logits),
        _arguments.number(op, "scale_factor", scale_factor),
        "top_left" if is_causal else None,
        call.add_optional("mask", mask),
        call.add_optional("softmax_offset", softmax_offset),
    )
    return call(spec)[0]
