"""The passes on quantized tensors, which src/bindings/tensor_specs.cpp reads."""

from typing import NamedTuple

from narrowgauge._specs import Quantizer, Slot, StoredMatrix


class StorePass(NamedTuple):
    x: Slot
    quantizer: Quantizer
    scale: Slot | None
    amax: Slot | None
    random_state: Slot | None
    rowwise: bool
    columnwise: bool


class StoreAgainPass(NamedTuple):
    matrix: StoredMatrix
    rowwise: bool
    columnwise: bool


class DequantizePass(NamedTuple):
    matrix: StoredMatrix
    dtype: str


class Shard(NamedTuple):
    values: Slot
    start: int
    rows: int
    cols: int
    dtype: str
    quantizer: Quantizer
    scale: Slot | None
    amax: Slot


class PartialAmaxPass(NamedTuple):
    shard: Shard


class PartialCastPass(NamedTuple):
    shard: Shard
    codes: Slot
    scale_inv: Slot
    scale: Slot | None
