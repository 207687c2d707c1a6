"""Attention as a stage: between the products of a native block, or as a pass of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowgauge import _attention, _specs
from narrowgauge.jax._quantized_call import QuantizedCall
from narrowgauge.jax.attention import AttnBiasType, AttnSoftmaxType, SequenceDescriptor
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
    quantizer_set: AttentionQuantizerSet | None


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
            query = apply_rotary_pos_emb(query, angles, self._layout, starts, interleaved)
            key = apply_rotary_pos_emb(key, angles, self._layout, starts if self.encoded is None else None, interleaved)
        call = QuantizedCall(op)
        slots = call.add("query", query), call.add("key", key), call.add("value", value)
        results = call(_specs.AttentionPass(*slots, self._describe_scores(call), None))
        if self.cache:
            self.cache.store(results)
        return results[0]

    def _describe_scores(self, call: QuantizedCall) -> _specs.Attention:
        scores, cache = self.scores, self.cache
        mask = _attention.mask_type(call.op, "attn_mask_type", scores.mask_type)
        queries = keys = None
        if scores.sequences is not None and not cache:
            queries, keys = describe_padded(call, scores.sequences, self.batch, self.lengths)
        hidden, bias = (
            cache.own_rows(each) if cache and each is not None else each for each in (scores.hidden, scores.bias)
        )
        offset = scores.softmax_offset
        return _specs.Attention(
            self._layout,
            _attention.describe_window(mask, scores.window, scores.bias_type.value),
            queries,
            keys,
            cached_step=cache.describe(call) if cache else None,
            mask_name=scores.mask_name,
            hidden=call.add_optional(scores.mask_name, hidden),
            bias=call.add_optional("bias", bias),
            bias_before_scale=scores.bias_type is AttnBiasType.PRE_SCALE_BIAS,
            deterministic=scores.repeatable,
            heads=scores.heads,
            scale=scores.scale,
            has_sink=scores.softmax_type is not AttnSoftmaxType.VANILLA_SOFTMAX,
            sink_logits=None if offset is None else call.add("softmax_offset", offset.ravel()),
            dropout=scores.dropout.describe(call) if scores.dropout else None,
            fp8=call.add_fp8_attention(scores.quantizer_set),
        )
