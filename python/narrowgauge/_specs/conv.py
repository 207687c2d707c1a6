"""Descriptions of the direct convolutions' passes."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class ConvPass(NamedTuple):
    x: Slot
    weight: Slot
    state: Slot | None
    correlation: bool
    return_state: bool
    bias: Slot | None = None
    seq_idx: Slot | None = None
    cu_seqlens: Slot | None = None
    silu: bool = False
    any_width: bool = False


class B2bConvPass(NamedTuple):
    x: Slot
    projection: Slot
    mixer: Slot
    skip: Slot | None
    state: Slot | None
    correlation: bool
    return_state: bool


class ConvUpdatePass(NamedTuple):
    x: Slot
    state: Slot
    weight: Slot
    bias: Slot | None
    positions: Slot | None
    rows: Slot | None
    correlation: bool
    silu: bool
