"""FakeQuant."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.debug._features import CLASSES

__all__ = ["FakeQuant"]
__getattr__ = missing(__name__)

FakeQuant = CLASSES["FakeQuant"]
