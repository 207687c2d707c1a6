"""Descriptions of native passes, which src/bindings reads.

They are hashable values that hold no tensor, so each is also the key of its plan. A `Slot` is the position of a
tensor among the pass's arguments.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from narrowgauge._specs.inspection import Inspection
    from narrowgauge._specs.parallel import Context, Ranks, Sharding

Slot = int


class Quantizer(NamedTuple):
    scaling: str  # "none", "delayed", "current", "block", "mxfp8" or "nvfp4"
    format: str
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    square: bool = False
    hadamard: bool = False
    stochastic: bool = False
    custom: Callable[[Any, Any, Any], None] | None = None  # With "none": see src/bindings/tensor_specs.h.
    random_signs: bool = True  # Of the Hadamard transform. Only a StorePass can do without, by its `signs`.


UNQUANTIZED = Quantizer("none", "float32")
HADAMARD_SIGNS = 1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1  # As in src/ops/quantize/block_params.h.


class Recipe(NamedTuple):
    input: Quantizer
    weight: Quantizer
    grad_output: Quantizer
    fast_forward: bool
    fast_input_gradient: bool
    fast_weight_gradient: bool


class ScaleState(NamedTuple):
    scale: Slot
    amax_history: Slot


class Dropout(NamedTuple):
    probability: float
    random_state: Slot
    path_probability: float = 0.0  # That of dropping a whole sample,
    sequence_first: bool = False  # of which the second axis then counts, and otherwise the first.
    starts: Slot | None = None  # Of the samples, if they are packed sequences.
    part: int = 0  # The tensor is this one of so many equal parts, along its first axis, of what the masks cover.
    parts: int = 1
    context: "Context | None" = None  # Its ranks are the outer factor of `parts`, and drop the same samples.


class Norm(NamedTuple):
    rms: bool
    gamma: Slot
    beta: Slot | None
    epsilon: float
    zero_centered: bool
    rounds_factor: bool = False  # 1 + gamma is formed in gamma's type.


class StoredLines(NamedTuple):
    data: Slot
    scale_inv: Slot
    amax: Slot | None = None


class StoredMatrix(NamedTuple):
    op: str
    quantizer: Quantizer
    rows: int
    cols: int
    rowwise: StoredLines | None
    columnwise: StoredLines | None
    scale: Slot | None


class WeightPart(NamedTuple):
    tensor: Slot
    stored: StoredMatrix | None


class Weight(NamedTuple):
    parts: tuple[WeightPart, ...]
    transposed: bool
    fill_cache: bool
    cache: Slot | None


class RowCounts(NamedTuple):
    tensor: Slot | None
    values: tuple[int, ...] = ()  # In its place. They become part of the plan.


class Linear(NamedTuple):
    weight: Weight
    biases: tuple[Slot, ...]
    state: ScaleState | None
    product_index: int
    save_original_input: bool
    delay_weight_gradient: bool
    random_state: Slot | None
    recipe: Recipe | None  # Its own, in place of the pass's.
    row_counts: RowCounts | None = None  # If each part of the weight is an expert's.
    inspection: "Inspection | None" = None
    sharding: "Sharding | None" = None


class Activation(NamedTuple):
    name: str
    limit: float = 7.0
    alpha: float = 1.702


class Positions(NamedTuple):
    """See src/ops/rope/positions.h."""

    starts: Slot | None = None
    offsets: Slot | None = None
    cu_lengths: Slot | None = None
    cp_size: int = 1
    cp_rank: int = 0


class Rope(NamedTuple):
    query_angles: Slot | None
    key_angles: Slot | None
    interleaved: bool
    sequence_first: bool
    positions: Positions = Positions()


class QkNorm(NamedTuple):
    type: str  # "L2Normalization", "RMSNorm" or "LayerNorm"
    epsilon: float
    before_rope: bool
    zero_centered: bool = False
    query_gamma: Slot | None = None
    query_beta: Slot | None = None
    key_gamma: Slot | None = None
    key_beta: Slot | None = None


class Window(NamedTuple):
    left: int
    right: int
    bottom_right: bool


class Extents(NamedTuple):
    lengths: Slot | None = None
    cumulative: Slot | None = None
    padding: Slot | None = None  # [batch, 1, 1, length]
    starts: Slot | None = None
    longest: int = 0


class Heads(NamedTuple):
    queries: int
    keys: int
    key_size: int
    value_size: int


class KvCache(NamedTuple):
    keys: Slot
    values: Slot
    page_table: Slot | None


class CachedStep(NamedTuple):
    """See src/layers/cached_step.h."""

    cache: KvCache
    lengths: Slot
    most_sequences: int
    longest: int
    appends: bool


class Fp8Attention(NamedTuple):
    input: Quantizer  # Both are UNQUANTIZED under calibration.
    grad_output: Quantizer
    fuses: bool
    state: ScaleState | None = None
    state_index: int = -1  # In the backward pass's `attention_states`.


class Attention(NamedTuple):
    layout: str  # "sbhd", "bshd" or "thd"
    window: Window
    query_extents: Extents | None = None
    key_extents: Extents | None = None
    cached_step: CachedStep | None = None
    mask_name: str = "attention_mask"  # For messages.
    hidden: Slot | None = None
    bias: Slot | None = None
    bias_before_scale: bool = False
    alibi: bool = False
    alibi_slopes: Slot | None = None
    deterministic: bool = False
    splits: int = 0
    recompute: bool = False
    # A call decides those above, and the module these.
    heads: Heads | None = None
    scale: float = 1.0
    has_sink: bool = False
    sink_logits: Slot | None = None
    dropout: Dropout | None = None
    wants_max_logit: bool = False
    running_max_logit: Slot | None = None
    backend: str = "fastest"  # Or "cudnn" or "tiled".
    fp8: Fp8Attention | None = None
    context: "Context | None" = None


class MultiHeadAttention(NamedTuple):
    attention: Attention
    encoder_output: Slot | None = None
    rope: Rope | None = None
    # A call decides those above, and the module these.
    grouped: bool = False
    qk_norm: QkNorm | None = None


class HyenaMixer(NamedTuple):
    initial_state: tuple[Slot, ...]
    return_state: bool
    projection_weight: Slot
    weight: Slot | None = None
    decay: Slot | None = None
    log_rates: Slot | None = None
    residues: Slot | None = None
    skip: Slot | None = None
    sequence_first: bool = False
    ranks: "Ranks | None" = None  # Those that share each sequence.


class Block(NamedTuple):
    linears: tuple[Linear, ...]
    norm: Norm | None = None
    return_norm_output: bool = False
    activation: Activation | None = None
    attention: MultiHeadAttention | None = None
    dropout: Dropout | None = None
    residual: bool = False
    hyena_mixer: HyenaMixer | None = None
    residual_after_norm: bool = False
    parallel: bool = False
    forward_sm_margin: int = 0  # These two are the norm's.
    backward_sm_margin: int = 0
    recompute: bool = False
    gathers_norm_output: bool = False


class BlocksPass(NamedTuple):
    x: Slot
    blocks: tuple[Block, ...]
    recipe: Recipe | None
    dtype: str | None  # That of the framework's autocast, here and below.
    tf32: bool


class NormPass(NamedTuple):
    x: Slot
    norm: Norm
    dtype: str | None
    forward_sm_margin: int
    backward_sm_margin: int


class Fp8Codes(NamedTuple):
    bytes: Slot
    format: str
    scale_inv: Slot


class AttentionPass(NamedTuple):
    query: Slot
    key: Slot
    value: Slot
    attention: Attention
    dtype: str | None
    # See AttentionCodes in src/layers/dot_product_attention.h.
    query_codes: Fp8Codes | None = None
    key_codes: Fp8Codes | None = None
    value_codes: Fp8Codes | None = None
    quantizes_output: bool = False


class HyenaMixerPass(NamedTuple):
    x: Slot
    mixer: HyenaMixer


class RopePass(NamedTuple):
    x: Slot
    rope: Rope


class QkvRopePass(NamedTuple):
    qkv: Slot
    rope: Rope
    query_channels: int
    key_channels: int
    value_channels: int


class L2NormPass(NamedTuple):
    x: Slot
    epsilon: float


class BiasDropoutAddPass(NamedTuple):
    x: Slot
    bias: Slot | None
    dropout: Dropout | None
    residual: Slot | None


class CrossEntropyPass(NamedTuple):
    logits: Slot
    targets: Slot
    label_smoothing: float
    ignore_index: int
    mean: bool
    ranks: "Ranks | None" = None  # Those that share the classes.


class QuantizePass(NamedTuple):
    x: Slot
    quantizer: Quantizer
    scale: Slot | None
    amax: Slot | None


class ScaleUpdatePass(NamedTuple):
    states: tuple[ScaleState, ...]
    format: str
    margin: float
    most_recent: bool


class LinearBackward(NamedTuple):
    state: ScaleState | None
    accumulators: tuple[Slot | None, ...]
    overwrite: bool
    random_state: Slot | None = None
    logs: tuple[Slot, ...] = ()


class BackwardPass(NamedTuple):
    gradients: tuple[Slot, ...]
    linears: tuple[LinearBackward, ...]
    attention_states: tuple[ScaleState, ...] = ()
    update: ScaleUpdatePass | None = None  # With which it ends.


def as_fields(spec: Any) -> Any:
    """The description in the dictionaries and lists that cross to C++."""
    if hasattr(spec, "_fields"):
        return {"kind": type(spec).__name__} | {name: as_fields(value) for name, value in spec._asdict().items()}
    return [as_fields(item) for item in spec] if isinstance(spec, tuple) else spec
