"""The older path of `Float8Tensor`."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import Float8Tensor

__all__ = ["Float8Tensor"]
__getattr__ = missing(__name__)
