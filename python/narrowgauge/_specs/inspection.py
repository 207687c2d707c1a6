"""What a debugger asks of a linear stage. See src/layers/inspection.h."""

from typing import NamedTuple

from narrowgauge._specs import Quantizer, Slot


class Probe(NamedTuple):
    tensor: str  # "activation", "weight", "gradient", "output", "dgrad" or "wgrad"
    coded: bool = False
    columnwise: bool = False
    trial: Quantizer | None = None
    block_rows: int = 0
    block_cols: int = 0


class PlacedProbe(NamedTuple):
    probe: Probe
    log: int
    row: int


class Override(NamedTuple):
    tensor: str
    columnwise: bool
    quantizer: Quantizer
    fake: bool = False


class Inspection(NamedTuple):
    probes: tuple[PlacedProbe, ...]
    overrides: tuple[Override, ...]
    logs: tuple[Slot, ...]
