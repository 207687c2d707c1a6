"""Attention as a stage: between the products of a native block, or as a pass of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowgauge import _attention, _specs
from narrowgauge.jax._quantized_call import QuantizedCall
from narrowgauge.jax.attention import AttnBiasType, AttnMaskType, AttnSoftmaxType, SequenceDescriptor, _context
from narrowgauge.jax.attention._sequences import describe_padded
from narrowgauge.jax.flax._cache import Cache
from narrowgauge.jax.flax._dropout import Dropout
from narrowgauge.jax.quantize import AttentionQuantizerSet
from narrowgauge.jax.rope import apply_rotary_pos_emb


class Scores(NamedTuple):
    """All that DotProductAttention decides."""

    heads: _specs.Heads
    scale: float
    sequence_first: bool
    mask_name: str
    mask_type: str
    window: tuple[int, int]
    sequences: SequenceDescriptor | jax.Array | None  # What gives their lengths.
    hidden: jax.Array | None
    bias: jax.Array | None
    bias_type: AttnBiasType
    softmax_type: AttnSoftmaxType
    softmax_offset: jax.Array | None
    dropout: Dropout | None
    repeatable: bool
    backend: str
    quantizer_set: AttentionQuantizerSet | None

    def during(self, step: Cache, keys: int) -> "Scores":
        """Of cross-attention while a layer decodes. The kernels do not know the position, so a window is a mask."""
        hidden = None if self.hidden is None else step.own_rows(self.hidden)
        if self.window == _attention.UNBOUNDED:
            return self._replace(hidden=hidden)
        ahead = jnp.arange(keys) - (step.start + jnp.arange(step.tokens))[:, None]
        if isinstance(self.sequences, SequenceDescriptor) and (ids := self.sequences.segment_ids):
            # Positions count from the first real key.
            ahead -= (ids[0] if ids[1] is None else ids[1]).astype(bool).argmax(-1)[..., None, None, None]
        left, right = self.window
        outside = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
        if hidden is None:
            hidden = outside
        elif all(
            1 in sizes or len(set(sizes)) == 1 for sizes in zip(hidden.shape[::-1], outside.shape[::-1], strict=False)
        ):
            hidden = jnp.logical_or(hidden, outside)  # Otherwise the pass says what is wrong with its shape.
        return self._replace(hidden=hidden, window=_attention.UNBOUNDED)


class Rotation(NamedTuple):
    angles: jax.Array
    interleaved: bool
    starts: jax.Array | None  # The position of each sequence's first query, and in self-attention of its first key.


class Attention(NamedTuple):
    scores: Scores
    batch: int
    lengths: tuple[int, int]  # Of the queries and of the keys.
    encoded: jax.Array | None  # For cross-attention, what keys and values are projected from.
    rotation: Rotation | None
    cache: Cache | None
    context: _context.Context | None = None  # If devices share its sequences. It is then no part of a native block.

    @property
    def can_share_sequences(self) -> bool:
        scores = self.scores
        return all(
            each is None for each in (self.encoded, self.cache, scores.hidden, scores.bias, scores.quantizer_set)
        )

    @property
    def _layout(self) -> str:
        return "sbhd" if self.scores.sequence_first else "bshd"

    def describe(self, call: QuantizedCall) -> _specs.MultiHeadAttention:
        rope = None
        if rotation := self.rotation:
            angles = call.add_constant("the rotary embedding", rotation.angles)
            positions = _specs.Positions(call.add_optional("cache_index", rotation.starts))
            rope = _specs.Rope(angles, angles, rotation.interleaved, self.scores.sequence_first, positions)
        return _specs.MultiHeadAttention(self._describe_scores(call), call.add_optional("encoded", self.encoded), rope)

    def attend(self, op: str, projected: jax.Array, encoded: jax.Array | None) -> jax.Array:
        """From the products' outputs: all three kinds of heads, or the queries and then the others."""
        heads = self.scores.heads
        if encoded is None:
            projected, encoded = jnp.split(projected, [heads.queries * heads.key_size], -1)
        query, key, value = (
            each.reshape(*each.shape[:2], each.shape[2] // heads.key_size, heads.key_size)
            for each in (projected, *jnp.split(encoded, 2, -1))
        )
        if self.rotation:
            angles, interleaved, starts = self.rotation
            if self.context:
                length = query.shape[0 if self.scores.sequence_first else 1]
                starts = jnp.full(self.batch, jax.lax.axis_index(self.context.axis) * length)
            query = apply_rotary_pos_emb(query, angles, self._layout, starts, interleaved)
            key = apply_rotary_pos_emb(key, angles, self._layout, starts if self.encoded is None else None, interleaved)
        if self.context:
            return self._across(op, self.context, (query, key, value))
        call = QuantizedCall(op)
        slots = call.add("query", query), call.add("key", key), call.add("value", value)
        results = call(_specs.AttentionPass(*slots, self._describe_scores(call), None))
        if self.cache:
            self.cache.store(results)
        return results[0]

    def _across(self, op: str, context: _context.Context, qkv: Sequence[jax.Array]) -> jax.Array:
        scores, dropout = self.scores, self.scores.dropout
        options = _context.Options(op, self._options(), dropout.rate if dropout else 0, 1, "context")
        sinks = None if scores.softmax_offset is None else scores.softmax_offset.ravel()
        qkv = [each.swapaxes(0, 1) if scores.sequence_first else each for each in qkv]
        seed = dropout.own_key() if dropout and dropout.rate else None
        y = _context.attend(options, context, qkv, scores.sequences, sinks, seed)
        y = y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])
        return y.swapaxes(0, 1) if scores.sequence_first else y

    def _options(self) -> _specs.Attention:
        """Those that name no array."""
        scores = self.scores
        return _specs.Attention(
            self._layout,
            _attention.describe_window(AttnMaskType(scores.mask_type)._parts, scores.window, scores.bias_type.value),
            mask_name=scores.mask_name,
            bias_before_scale=scores.bias_type is AttnBiasType.PRE_SCALE_BIAS,
            deterministic=scores.repeatable,
            backend=scores.backend,
            heads=scores.heads,
            scale=scores.scale,
            has_sink=scores.softmax_type is not AttnSoftmaxType.VANILLA_SOFTMAX,
        )

    def _describe_scores(self, call: QuantizedCall) -> _specs.Attention:
        scores, cache = self.scores, self.cache
        queries = keys = None
        if scores.sequences is not None and not cache:
            queries, keys = describe_padded(call, scores.sequences, self.batch, self.lengths)
        hidden, bias = (
            cache.own_rows(each) if cache and each is not None else each for each in (scores.hidden, scores.bias)
        )
        offset = scores.softmax_offset
        return self._options()._replace(
            query_extents=queries,
            key_extents=keys,
            cached_step=cache.describe(call) if cache else None,
            hidden=call.add_optional(scores.mask_name, hidden),
            bias=call.add_optional("bias", bias),
            sink_logits=None if offset is None else call.add("softmax_offset", offset.ravel()),
            dropout=scores.dropout.describe(call) if scores.dropout else None,
            fp8=call.add_fp8_attention(scores.quantizer_set),
        )
