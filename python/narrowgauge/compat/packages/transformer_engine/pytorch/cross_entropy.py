"""Cross-entropy, of classes that ranks may share."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.cross_entropy import parallel_cross_entropy

__all__ = ["parallel_cross_entropy"]
__getattr__ = missing(__name__)
