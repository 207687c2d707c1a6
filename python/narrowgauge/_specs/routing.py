"""The passes that choose experts and move tokens, which src/bindings/routing_specs.cpp reads."""

from typing import NamedTuple

from narrowgauge._specs import Quantizer, Slot


class Codes(NamedTuple):
    """Says that a pass's input is the rowwise codes of a matrix with `cols` columns."""

    quantizer: Quantizer
    cols: int
    scale_inv: Slot


class PermutePass(NamedTuple):
    x: Slot
    codes: Codes | None
    probs: Slot | None
    routing: str  # "mask", "index" or "chunks"
    choices: Slot
    order: Slot | None
    rows: int


class UnpermutePass(NamedTuple):
    x: Slot
    map: Slot
    weights: Slot | None
    tokens: int  # Or -1, for the map or the weights to say.


class CountRoutesPass(NamedTuple):
    mask: Slot


class CheckChunksPass(NamedTuple):
    sizes: Slot | None
    order: Slot | None
    rows: int


class RoutePass(NamedTuple):
    logits: Slot
    topk: int
    function: str  # "softmax" or "sigmoid"
    weighting: str  # "chosen_among_chosen", "chosen_among_all" or "all_among_all"
    scale: float = 1.0
    groups: int = 0
    group_topk: int = 0
    bias: Slot | None = None


class BalanceLossPass(NamedTuple):
    probs: Slot
    counts: Slot
    tokens: int
    experts: int
    topk: int
    coefficient: float
