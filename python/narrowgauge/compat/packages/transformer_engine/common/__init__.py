"""What Transformer Engine's frameworks have in common."""

from narrowgauge.compat._missing import missing

from . import recipe

__all__ = ["recipe"]
__getattr__ = missing(__name__)
