"""FP8 with a scale for each 1x128 or 128x128."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import Float8BlockwiseQTensor, Float8BlockwiseQTensorStorage

from ._quantizers import Float8BlockQuantizer

__all__ = ["Float8BlockQuantizer", "Float8BlockwiseQTensor", "Float8BlockwiseQTensorStorage"]
__getattr__ = missing(__name__)
