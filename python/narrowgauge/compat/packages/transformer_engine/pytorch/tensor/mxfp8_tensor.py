"""FP8 with a power of two for each 32."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import MXFP8Tensor, MXFP8TensorStorage

from ._quantizers import MXFP8Quantizer

__all__ = ["MXFP8Quantizer", "MXFP8Tensor", "MXFP8TensorStorage"]
__getattr__ = missing(__name__)
