"""The passes of the FFT convolutions."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class CausalFftConvPass(NamedTuple):
    x: Slot
    weight: Slot
    correlation: bool


class CentredFftConvPass(NamedTuple):
    x: Slot
    weight: Slot
    axes: int


class PackedFftConvPass(NamedTuple):
    x: Slot
    weight: Slot
    offsets: Slot
    most_length: int | None
    correlation: bool
