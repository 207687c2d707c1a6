"""The description of a change of layout."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class RearrangePass(NamedTuple):
    x: Slot
    bhl_to_lbh: bool
