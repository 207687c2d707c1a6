"""The descriptions of src/layers/expert_passes.h."""

from typing import NamedTuple

from narrowgauge._specs import Linear, Recipe, RowCounts, Slot


class RegroupPass(NamedTuple):
    x: Slot
    source: RowCounts
    result: RowCounts
    rows: int


class ExpertLoopPass(NamedTuple):
    x: Slot
    linears: tuple[Linear, ...]
    row_counts: tuple[int, ...]
    recipe: Recipe | None
    dtype: str | None
    tf32: bool
