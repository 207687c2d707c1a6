"""The scaled, masked softmax, for attention that keeps its matrix of scores."""

import enum

import jax

from narrowgauge import _arguments
from narrowgauge._specs.softmax import SoftmaxPass
from narrowgauge.jax import _mesh, sharding
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.attention._placement import placed_scores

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

    def normalize(logits: jax.Array, mask: jax.Array | None, offset: jax.Array | None) -> list[jax.Array]:
        call = Call(op)
        spec = SoftmaxPass(
            call.add("logits", logits),
            _arguments.number(op, "scale_factor", scale_factor),
            "top_left" if is_causal else None,
            call.add_optional("mask", mask),
            call.add_optional("softmax_offset", offset),
        )
        return call(spec)

    logits = as_array(op, "logits", logits)
    if (mesh := _mesh.Mesh.of(op, logits)) is None or logits.ndim != 4:
        return normalize(logits, mask, softmax_offset)[0]
    batch, heads, *_ = mesh.split(logits, None, _mesh.usual_tokens(4, channels=(sharding.HEAD_AXES, None, None)))
    offset = (
        None
        if softmax_offset is None
        else _mesh.Placed(as_array(op, "softmax_offset", softmax_offset).ravel(), (heads,))
    )
    arguments = _mesh.Placed(logits, (batch, heads)), placed_scores(mask, batch, heads), offset
    return mesh.run(normalize, arguments, [(batch, heads)])[0]
