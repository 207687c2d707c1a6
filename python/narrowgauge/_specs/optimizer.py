"""The passes over lists of tensors, which src/bindings/optimizer_specs.cpp reads."""

from typing import NamedTuple

from narrowgauge._specs import Slot


class Scaled(NamedTuple):
    values: Slot
    scales: Slot | None = None


class ScaleTensorsPass(NamedTuple):
    inputs: tuple[Scaled, ...]
    outputs: tuple[Scaled, ...]
    factor: Slot | None = None
    not_finite: Slot | None = None


class ListedCast(NamedTuple):
    values: Slot
    codes: Slot
    scale: Slot
    amax: Slot
    scale_inv: Slot
    format: str


class CastTensorsPass(NamedTuple):
    casts: tuple[ListedCast, ...]


class NormTensorsPass(NamedTuple):
    inputs: tuple[Slot, ...]
    per_tensor: bool
    factor: Slot | None
    not_finite: Slot | None


class StepNumbers(NamedTuple):
    """One row of a step's FP64 tensor `numbers`. They are no part of its description, so they may change freely."""

    lr: float
    weight_decay: float
    beta1: float
    beta2: float = 0.0
    eps: float = 0.0
    dampening: float = 0.0
    step: float = 0.0
    gradient_factor: float = 1.0
    max_grad_norm: float = 0.0


class NewtonSchulz(NamedTuple):
    a: float
    b: float
    c: float
    steps: int
    eps: float
    rate: str  # "original" or "match_rms_adamw"


class Rule(NamedTuple):
    method: str  # "adam", "sgd" or "muon"
    states: tuple[str, ...]  # The names of its first and second moments, as far as it has them.
    decoupled_decay: bool
    bias_correction: bool = False
    nesterov: bool = False
    iteration: NewtonSchulz | None = None


class Weights(NamedTuple):
    name: str
    gradient: Slot
    parameter: Slot | None
    first: Scaled | None = None
    second: Scaled | None = None
    master: Scaled | None = None
    remainder: Slot | None = None


class MatrixShard(NamedTuple):
    """A rank's part of a matrix of `rows` and `cols` that Muon trains."""

    weights: Weights
    direction: Slot
    rows: int
    cols: int


class OrthogonalizePass(NamedTuple):
    matrix: Slot
    iteration: NewtonSchulz


class Group(NamedTuple):
    rule: Rule
    weights: tuple[Weights, ...]
    row: int = 0
    lr: Slot | None = None
    step: Slot | None = None
    advances_step: bool = False
    first_run: bool = False
    shards: tuple[MatrixShard, ...] = ()


class HeadRows(NamedTuple):
    name: str
    tensor: Slot
    max_logit: Slot
    kv_heads: int
    head_size: int
    first_row: int
    group_rows: int
    keys: bool


class QkClip(NamedTuple):
    threshold: float
    alpha: float
    parts: tuple[HeadRows, ...]


class OptimizerStepPass(NamedTuple):
    numbers: Slot
    groups: tuple[Group, ...]
    skip: Slot | None = None
    inverse_loss_scale: Slot | None = None
    loss_scale: Slot | None = None
    gradient_norm: Slot | None = None  # Clips the gradients. It is written first, unless `knows_norm`.
    qk_clip: QkClip | None = None
    knows_norm: bool = False
    only_momenta: bool = False  # Of the shards. Otherwise the pass takes their directions as orthogonal, and descends.
