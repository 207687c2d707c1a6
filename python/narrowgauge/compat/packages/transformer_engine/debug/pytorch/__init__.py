"""The state of debugging under PyTorch."""

from narrowgauge.compat._missing import missing

from . import debug_state

__all__ = ["debug_state"]
__getattr__ = missing(__name__)
