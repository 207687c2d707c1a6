"""FusedAdam."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.optimizers import FusedAdam

__all__ = ["FusedAdam"]
__getattr__ = missing(__name__)
