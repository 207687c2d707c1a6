"""Attention on queries, keys and values."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from narrowgauge import _arguments, _attention, _specs
from narrowgauge._attention import MaskNames, WindowSize
from narrowgauge.jax import sharding
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.attention import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    SequenceDescriptor,
    fused_attn,
)
from narrowgauge.jax.attention._options import chosen, mask_type_of, spelled
from narrowgauge.jax.flax import _dropout
from narrowgauge.jax.flax._attention_stage import Scores
from narrowgauge.jax.flax._base import with_variables
from narrowgauge.jax.flax._parameters import parameter
from narrowgauge.jax.quantize import QuantizerFactory

_OP = "DotProductAttention"

Mask = SequenceDescriptor | jax.Array | None


def _as_hidden(name: str, mask: Any) -> jax.Array:
    hidden = as_array(_OP, name, mask)
    if hidden.ndim == 5:  # Its heads are in groups.
        hidden = hidden.reshape(len(hidden), hidden.shape[1] * hidden.shape[2], *hidden.shape[3:])
    return hidden if hidden.dtype in (bool, jnp.uint8) else hidden != 0


class DotProductAttention(nn.Module):
    """`softmax(scale_factor * query @ key.T + bias) @ value`, in memory that is linear in the length.

    Scores are always FP32, so `float32_logits` holds either way. With `repeatable_gradients`, those repeat bit for bit.
    `attention_backend` may force "cudnn" or "tiled".
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str | AttnMaskType = "causal"
    attn_bias_type: str | AttnBiasType | None = None  # By default, a bias is added after scaling.
    dtype: Any = jnp.float32
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str | QKVLayout = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = False
    window_size: WindowSize = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str | CPStrategy = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str | AttnSoftmaxType = "vanilla"
    repeatable_gradients: bool = False
    attention_backend: str = "fastest"

    @nn.compact
    def _scores(self, mask: Mask, bias: jax.Array | None, deterministic: bool, names: MaskNames) -> Scores:
        size = _arguments.count(_OP, "head_dim", self.head_dim, least=1)
        groups = _attention.kv_head_count(_OP, self.num_attention_heads, self.num_gqa_groups)
        kind = mask_type_of(_OP, names.type, self.attn_mask_type)
        sequences, hidden = mask, None
        if mask is not None and not isinstance(mask, SequenceDescriptor):
            if not kind.is_padding():
                raise ValueError(
                    f"{_OP}: {names.tensor} is {_arguments.show(mask)}, but {names.type} '{kind.value}' takes none. "
                    "Leave it out, or pass a 'padding' type."
                )
            hidden = _as_hidden(names.tensor, mask)
            sequences = hidden if kind.is_bottom_right() else None

        usual = AttnBiasType.NO_BIAS if bias is None else AttnBiasType.POST_SCALE_BIAS
        bias_type = chosen(_OP, "attn_bias_type", spelled(self.attn_bias_type or usual), AttnBiasType)
        if (bias is None) != (bias_type is AttnBiasType.NO_BIAS):
            raise ValueError(
                f"{_OP}: bias is {_arguments.show(bias)}, but attn_bias_type is '{bias_type.value}'. Leave the type "
                "out, and it follows the bias."
            )
        softmax, offset = chosen(_OP, "softmax_type", spelled(self.softmax_type), AttnSoftmaxType), None
        if softmax is AttnSoftmaxType.LEARNABLE_SOFTMAX:
            shape, axes = (1, self.num_attention_heads, 1, 1), (None, sharding.HEAD_AXES, None, None)
            offset = parameter(self, "softmax_offset", nn.initializers.zeros, shape, axes, self.dtype)

        rate = _arguments.probability(_OP, "attention_dropout", self.attention_dropout)
        scale = 1 / math.sqrt(size) if self.scale_factor is None else self.scale_factor
        quantizers = QuantizerFactory.create_attention_set()
        return Scores(
            heads=_specs.Heads(self.num_attention_heads, groups, size, size),
            scale=_arguments.number(_OP, "scale_factor", scale),
            sequence_first=bool(self.transpose_batch_sequence),
            mask_name=names.tensor,
            mask_type=kind.value,
            window=_attention.window_size(_OP, names, kind.value, self.window_size),
            sequences=sequences,
            hidden=hidden,
            bias=None if bias is None else as_array(_OP, "bias", bias),
            bias_type=bias_type,
            softmax_type=softmax,
            softmax_offset=offset,
            dropout=_dropout.draw(self, self.dropout_rng_name, deterministic, rate),
            repeatable=bool(self.repeatable_gradients),
            backend=_attention.checked_backend(_OP, "attention_backend", self.attention_backend),
            quantizer_set=with_variables(self, quantizers) if quantizers else None,
        )

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array | None = None,
        value: jax.Array | None = None,
        sequence_descriptor: Mask = None,
        bias: jax.Array | None = None,
        *,
        deterministic: bool = False,
        mask: Mask = None,
    ) -> jax.Array:
        """[batch, length, heads, the values' head size]. Arrays that `qkv_layout` stacks come in place of the first.

        `sequence_descriptor` may also be a mask, which is set where a query does not see a key. `mask` is its old name.
        """
        if mask is not None:
            if sequence_descriptor is not None:
                raise ValueError(f"{_OP}: both mask and sequence_descriptor are given. Pass the second alone.")
            warnings.warn(f"{_OP}: mask is deprecated. Pass sequence_descriptor.", DeprecationWarning, stacklevel=4)
            sequence_descriptor = mask
        scores = self._scores(sequence_descriptor, bias, deterministic, MaskNames("sequence_descriptor"))
        layout = chosen(_OP, "qkv_layout", spelled(self.qkv_layout), QKVLayout)
        qkv = _checked_heads(layout, scores.heads, query=query, key=key, value=value)
        strategy = self.context_parallel_strategy
        if not isinstance(strategy, CPStrategy):
            name = strategy.upper().replace("ALLGATHER", "ALL_GATHER") if isinstance(strategy, str) else strategy
            _arguments.choose(_OP, "context_parallel_strategy", name, CPStrategy.__members__)
            strategy = CPStrategy[name]
        kind = scores.mask_type
        if scores.sequences is None and not layout.is_thd():
            kind = kind.removeprefix("padding").lstrip("_") or "no_mask"

        with _arguments.on_behalf_of(_OP):
            y = fused_attn(
                [each.swapaxes(0, 1) if scores.sequence_first else each for each in qkv],
                scores.bias,
                scores.sequences,
                scores.dropout.key if scores.dropout else None,
                scores.bias_type,
                AttnMaskType(kind),
                layout,
                scores.softmax_type,
                scores.scale,
                scores.dropout.rate if scores.dropout else 0.0,
                is_training=True,
                max_segments_per_seq=1 if self.max_segments_per_seq is None else self.max_segments_per_seq,
                window_size=scores.window,
                context_parallel_strategy=strategy,
                context_parallel_causal_load_balanced=self.context_parallel_causal_load_balanced,
                context_parallel_axis=self.context_parallel_axis,
                context_checkpoint_name=self.context_checkpoint_name,
                softmax_offset=scores.softmax_offset,
                mask=scores.hidden,
                deterministic=scores.repeatable,
                attention_backend=scores.backend,
                quantizer_set=scores.quantizer_set,
            )
        return y.swapaxes(0, 1) if scores.sequence_first else y


def _checked_heads(layout: QKVLayout, heads: _specs.Heads, **given: Any) -> list[jax.Array]:
    """The arrays that `layout` has."""
    count = 1 if layout.is_qkvpacked() else 2 if layout.is_kvpacked() else 3
    if count == 1 and heads.keys != heads.queries:
        raise ValueError(
            f"{_OP}: num_gqa_groups is {heads.keys}, but {layout.name} stacks equally many heads. Pass another "
            "qkv_layout."
        )
    arrays = []
    for index, (name, value) in enumerate(given.items()):
        if index >= count:
            if value is not None:
                raise ValueError(f"{_OP}: {name} is {_arguments.show(value)}, but {layout.name} stacks it. Pass None.")
            continue
        array, wanted = as_array(_OP, name, value), heads.keys if index else heads.queries
        if array.ndim < 4 or array.shape[-2] != wanted or (name != "value" and array.shape[-1] != heads.key_size):
            raise ValueError(
                f"{_OP}: {name} has shape {list(array.shape)}. Pass one of [batch, length, ..., {wanted}, "
                f"{heads.key_size}], for the module's heads and head_dim."
            )
        arrays.append(array)
    return arrays
