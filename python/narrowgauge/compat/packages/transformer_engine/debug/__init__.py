"""Debugging through nvdlfw-inspect. See docs/debugging.md."""

from narrowgauge.compat._missing import missing

from . import features, pytorch

__all__ = ["features", "pytorch"]
__getattr__ = missing(__name__)
