"""The import paths of causal-conv1d 1.6, served by narrowgauge."""

from narrowgauge.compat._missing import missing

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
__version__ = "1.6.1"
__getattr__ = missing(__name__)
