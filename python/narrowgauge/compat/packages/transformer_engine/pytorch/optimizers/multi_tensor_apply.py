"""The caller of an operation on lists of tensors."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.optimizers import multi_tensor_applier

__all__ = ["multi_tensor_applier"]
__getattr__ = missing(__name__)
