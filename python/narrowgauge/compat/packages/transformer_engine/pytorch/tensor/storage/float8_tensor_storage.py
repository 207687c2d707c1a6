"""The codes and scales of a `Float8Tensor`."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import Float8TensorStorage

__all__ = ["Float8TensorStorage"]
__getattr__ = missing(__name__)
