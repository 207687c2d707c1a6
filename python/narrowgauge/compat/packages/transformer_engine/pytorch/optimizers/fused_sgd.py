"""FusedSGD."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.optimizers import FusedSGD

__all__ = ["FusedSGD"]
__getattr__ = missing(__name__)
