"""The orientations of codes."""

import enum

from narrowgauge.compat._missing import missing

__all__ = ["QuantizeLayout"]
__getattr__ = missing(__name__)


class QuantizeLayout(enum.Enum):
    ROWWISE = 0
    COLWISE = 1
    ROWWISE_COLWISE = 2
