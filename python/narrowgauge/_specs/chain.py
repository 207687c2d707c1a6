"""Stages in any order, as one pass. See src/layers/chain.h."""

from typing import NamedTuple

from narrowgauge._specs import Activation, Dropout, Linear, Norm, Quantizer, Recipe, ScaleState, Slot
from narrowgauge._specs.parallel import Ranks


class Normalize(NamedTuple):
    norm: Norm
    forward_sm_margin: int
    backward_sm_margin: int


class L2Normalize(NamedTuple):
    epsilon: float


class AddBias(NamedTuple):
    bias: Slot


class Activate(NamedTuple):
    activation: Activation
    keeps_codes: bool


class Scale(NamedTuple):
    factor: float


class Reshape(NamedTuple):
    shape: tuple[int, ...]


class Quantize(NamedTuple):
    forward: Quantizer
    backward: Quantizer
    state: ScaleState | None
    random_state: Slot | None


class Add(NamedTuple):
    addend: Slot


class Output(NamedTuple):
    hollow: bool


class Communicate(NamedTuple):
    collective: str  # "all_gather", "reduce_scatter" or "sum"
    ranks: Ranks


Options = (
    Linear
    | Normalize
    | L2Normalize
    | AddBias
    | Activate
    | Scale
    | Dropout
    | Reshape
    | Quantize
    | Add
    | Output
    | Communicate
)


class Stage(NamedTuple):
    op: str  # For messages.
    of: str  # The class of `options`. Tuples of different classes may be equal, and their plans must not be.
    options: Options


def stage(op: str, options: Options) -> Stage:
    return Stage(op, type(options).__name__, options)


class ChainPass(NamedTuple):
    x: Slot
    stages: tuple[Stage, ...]
    recipe: Recipe | None
    dtype: str | None  # That of the framework's autocast.
    tf32: bool
