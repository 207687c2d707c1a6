"""Options that the convolutions share."""

from typing import Literal

from narrowgauge import _arguments

TapOrder = Literal["fir", "correlation"]


def is_correlation(op: str, tap_order: TapOrder) -> bool:
    """Whether the last tap, and not the first, multiplies the current sample."""
    _arguments.choose(op, "tap_order", tap_order, ("fir", "correlation"))
    return tap_order == "correlation"
