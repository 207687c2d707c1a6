"""The passes on quantized tensors, which src/bindings/tensor_specs.cpp reads."""

from typing import NamedTuple

from narrowgauge._specs import Quantizer, Slot, StoredMatrix
from narrowgauge._specs.parallel import Ranks


class StorePass(NamedTuple):
    x: Slot
    quantizer: Quantizer
    scale: Slot | None
    amax: Slot | None
    random_state: Slot | None
    rowwise: bool
    columnwise: bool
    ranks: Ranks | None = None  # Those across which a measured amax is reduced.
    signs: Slot | None = None  # The Hadamard transform's own, in the type of x. They are applied first, and so cancel.


class StoreAgainPass(NamedTuple):
    matrix: StoredMatrix
    rowwise: bool
    columnwise: bool


class DequantizePass(NamedTuple):
    matrix: StoredMatrix
    dtype: str


class Factor(NamedTuple):
    plain: Slot | None
    stored: StoredMatrix | None
    transposed: bool


class GemmPass(NamedTuple):
    a: Factor
    b: Factor
    out: Slot
    bias: Slot | None
    alpha: float
    beta: float
    gelu_input: Slot | None
    gradient: bool
    column_sums: Slot | None
    fast_accumulation: bool
    tf32: bool


class Shard(NamedTuple):
    values: Slot
    start: int
    rows: int
    cols: int
    dtype: str
    quantizer: Quantizer
    scale: Slot | None
    amax: Slot
    columnwise: bool = False  # Blocks run down the columns. The codes keep the shard's order.


def block_length(quantizer: Quantizer) -> int:
    """0 if it has one scale for a tensor."""
    return {"block": 128, "mxfp8": 32, "nvfp4": 16}.get(quantizer.scaling, 0)


def amax_count(quantizer: Quantizer, lines: int, length: int) -> int:
    """The size of a shard's `amax`: one for the tensor, and one for each block of its lines."""
    block = block_length(quantizer)
    return 1 if not block else 1 + -(-lines // (block if quantizer.square else 1)) * -(-length // block)


class PartialAmaxPass(NamedTuple):
    shard: Shard


class PartialCastPass(NamedTuple):
    shard: Shard
    codes: Slot
    scale_inv: Slot
    scale: Slot | None
