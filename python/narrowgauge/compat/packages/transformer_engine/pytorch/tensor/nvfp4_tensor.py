"""Four bits an element."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import NVFP4Tensor, NVFP4TensorStorage

from ._quantizers import NVFP4Quantizer

__all__ = ["NVFP4Quantizer", "NVFP4Tensor", "NVFP4TensorStorage"]
__getattr__ = missing(__name__)
