"""Descriptions of the passes on modal filters."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class ModalMixerPass(NamedTuple):
    x: Slot
    projection_weight: Slot
    log_poles: Slot
    residues: Slot
    skip: Slot | None
    initial_history: Slot | None
    initial_modes: Slot | None
    correlation: bool
    return_state: bool


class ImplicitFilterPass(NamedTuple):
    log_poles: Slot
    residues: Slot
    length: int
