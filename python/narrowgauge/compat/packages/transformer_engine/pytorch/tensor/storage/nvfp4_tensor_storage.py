"""The codes and scales of a `NVFP4Tensor`."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import NVFP4TensorStorage

__all__ = ["NVFP4TensorStorage"]
__getattr__ = missing(__name__)
