"""FP8 with one scale."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import Float8Tensor, Float8TensorStorage

from ._quantizers import Float8CurrentScalingQuantizer, Float8Quantizer

__all__ = ["Float8CurrentScalingQuantizer", "Float8Quantizer", "Float8Tensor", "Float8TensorStorage"]
__getattr__ = missing(__name__)
