"""The codes and scales of a `Float8BlockwiseQTensor`."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import Float8BlockwiseQTensorStorage

__all__ = ["Float8BlockwiseQTensorStorage"]
__getattr__ = missing(__name__)
