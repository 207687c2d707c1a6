"""The scaled, masked softmax."""

import jax

from narrowgauge.compat._missing import missing
from narrowgauge.jax import softmax as _native
from narrowgauge.jax.softmax import SoftmaxFusionType

__all__ = ["SoftmaxFusionType", "softmax"]
__getattr__ = missing(__name__)


def softmax(
    logits: jax.Array,
    mask: jax.Array | None = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
) -> jax.Array:
    """Only the type SCALED_MASKED reads `mask`."""
    is_masked = softmax_fusion_type is SoftmaxFusionType.SCALED_MASKED
    return _native.softmax(logits, mask if is_masked else None, scale_factor, softmax_fusion_type)
