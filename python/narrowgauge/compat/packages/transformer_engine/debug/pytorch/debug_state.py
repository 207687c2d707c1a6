"""What those who rebuild Transformer Engine's layers ask about debugging."""

import itertools

from narrowgauge.compat._missing import missing
from narrowgauge.torch import _inspection

__all__ = ["TEDebugState"]
__getattr__ = missing(__name__)


class _State:
    def __init__(self) -> None:
        self._layers = itertools.count(1)

    @property
    def debug_enabled(self) -> bool:
        return bool(_inspection.debuggers)

    def initialize(self) -> None:
        """`debug_enabled` is always current, so there is nothing to look up."""

    def get_layer_count(self) -> int:
        """A new number, for a layer that has no name."""
        return next(self._layers)


TEDebugState = _State()
