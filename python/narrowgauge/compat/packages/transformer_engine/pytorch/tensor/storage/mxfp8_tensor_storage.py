"""The codes and scales of a `MXFP8Tensor`."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import MXFP8TensorStorage

__all__ = ["MXFP8TensorStorage"]
__getattr__ = missing(__name__)
