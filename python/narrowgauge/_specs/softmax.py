"""The description of a scaled, masked softmax."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class SoftmaxPass(NamedTuple):
    x: Slot
    scale: float
    causal: str | None  # "top_left" or "bottom_right"
    mask: Slot | None
    offsets: Slot | None
