"""The pass that checks the offsets of packed sequences on the host."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class MeasureSequencesPass(NamedTuple):
    offsets: Slot
    tokens: int
    most_length: int
