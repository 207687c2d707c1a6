"""Context parallelism: attention on one device's share of the sequence, inside `shard_map`.

The keys go round a ring or are gathered. The kernels attend to each part of them, and merge its results into the
total. Backward moves the keys again, so a device keeps only its own.
"""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from narrowgauge import _specs
from narrowgauge._specs import partial_attention
from narrowgauge.jax import _manual, _mesh
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Role
from narrowgauge.jax.attention import _balancing, _sequences
from narrowgauge.jax.attention._balancing import ReorderStrategy
from narrowgauge.jax.attention._parts import Geometry, Order, Part, Place, Share
from narrowgauge.jax.attention._sequences import Segments, SequenceDescriptor

_SCAN_VARIABLE = "NVTE_FUSED_RING_ATTENTION_USE_SCAN"


class Context(NamedTuple):
    axis: Hashable
    is_ring: bool
    balancing: ReorderStrategy | None
    stripe_size: int | None

    def in_order(self, share: jax.Array) -> jax.Array:
        """All devices' shares of [batch, length, ...], as they were before balancing."""
        whole: jax.Array = jax.lax.all_gather(share, self.axis, axis=1, tiled=True)
        if self.balancing is None:
            return whole
        count = jax.lax.axis_size(self.axis)
        return _balancing.inverse_reorder_causal_load_balancing(whole, self.balancing, count, 1, self.stripe_size)


class Options(NamedTuple):
    op: str
    attention: _specs.Attention  # Without its slots and its heads.
    dropout: float
    most_segments: int
    checkpoint_name: str


class _Inputs(NamedTuple):
    query: jax.Array
    keys: tuple[jax.Array, jax.Array]  # And values.
    sinks: jax.Array | None
    segments: Sequence[Segments]
    seed: jax.Array | None
    bias: jax.Array | None  # These two have four axes.
    mask: jax.Array | None


class _Plan(NamedTuple):
    options: Options
    context: Context
    geometry: Geometry
    loops: bool

    @property
    def devices(self) -> int:
        return self.geometry.queries.devices

    def gather(self, share: jax.Array) -> jax.Array:
        """[steps, batch, length, ...]. Stripes take a step for each device, and other orders have only one."""
        whole, steps = self.context.in_order(share), self.geometry.keys.devices
        return jnp.moveaxis(whole.reshape(len(whole), self.geometry.keys.rows, steps, *whole.shape[2:]), 2, 0)

    def source(self, step: Any) -> jax.Array:
        source: jax.Array = (jax.lax.axis_index(self.context.axis) - step) % self.geometry.keys.devices
        return source

    def pass_on(self, arrays: Any, places: int) -> Any:
        pairs = [(rank, (rank + places) % self.devices) for rank in range(self.devices)]
        return jax.lax.ppermute(arrays, self.context.axis, pairs) if places else arrays

    def steps(self) -> list[int]:
        """Those that a window leaves."""
        return [step for step in range(self.geometry.keys.devices) if self.geometry.parts(step)]

    def fold(self, visit: Callable[[Any, Any, int, Sequence[Part]], Any], state: Any) -> Any:
        """`visit(state, step, places, parts)` for each step, where `places` is how far it is from the one before."""
        steps = self.steps()
        forms = {step: (step - last, self.geometry.parts(step)) for last, step in itertools.pairwise([0, *steps])}
        for form, group in itertools.groupby(steps, forms.__getitem__):
            alike = list(group)
            if self.loops and len(alike) > 1:
                body = functools.partial(lambda form, state, step: (visit(state, step, *form), None), form)
                state = jax.lax.scan(body, state, jnp.asarray(alike, jnp.int32))[0]
            else:
                for step in alike:
                    state = visit(state, step, *form)
        return state

    def describe(
        self, inputs: _Inputs, keys: Sequence[jax.Array], step: Any, index: int, part: Part, sinks: bool = False
    ) -> tuple[Call, partial_attention.Part, Place]:
        call, geometry = Call(self.options.op), self.geometry
        place = geometry.place(part, jax.lax.axis_index(self.context.axis), step, inputs.segments)
        query, key, value = map(call.add, ("query", "key", "value"), map(_packed, (inputs.query, *keys)))
        dropout = None
        if inputs.seed is not None:
            seed = jax.random.fold_in(jax.random.fold_in(_mesh.own_key(inputs.seed, (self.context.axis,)), step), index)
            dropout = _specs.Dropout(self.options.dropout, call.add_random_state("seed", seed))
        attention = self.options.attention._replace(
            window=part.window,
            heads=_specs.Heads(inputs.query.shape[2], keys[0].shape[2], keys[0].shape[3], keys[1].shape[3]),
            query_extents=_sequences.extents_of(call, place.queries, geometry.queries.rows),
            key_extents=_sequences.extents_of(call, place.keys, geometry.keys.rows),
            has_sink=sinks,
            sink_logits=call.add("softmax_offset", inputs.sinks) if sinks else None,
            dropout=dropout,
            bias=None if inputs.bias is None else call.add("bias", place.of_scores(inputs.bias)),
            hidden=None if inputs.mask is None else call.add("mask", place.of_scores(inputs.mask)),
        )
        shifts = None if place.shifts is None else call.add("the diagonals", place.shifts.ravel())
        return call, partial_attention.Part(query, key, value, attention, shifts), place


def _packed(heads: jax.Array) -> jax.Array:
    return heads.reshape(1, heads.shape[0] * heads.shape[1], *heads.shape[2:])


def _unseeing(place: Place, length: int) -> jax.Array:
    """The queries that see none of a part's keys, as [1, tokens]."""
    rows = jnp.arange(length) - place.queries.offsets[..., None]
    counts = jnp.where(place.keys.lengths > 0, place.queries.lengths, 0)[..., None]
    return ~((rows >= 0) & (rows < counts)).any(1).reshape(1, -1)


def _forward(plan: _Plan, inputs: _Inputs) -> tuple[jax.Array, tuple[_Inputs, jax.Array, jax.Array]]:
    batch, length, heads, _ = inputs.query.shape
    shape = batch, length, heads, inputs.keys[1].shape[-1]
    gathered = None if plan.context.is_ring else list(map(plan.gather, inputs.keys))

    def visit(state: Any, step: Any, places: int, parts: Sequence[Part]) -> Any:
        keys, total = state
        keys = [each[plan.source(step)] for each in gathered] if gathered else plan.pass_on(keys, places)
        for index, part in enumerate(parts):
            call, described, place = plan.describe(inputs, keys, step, index, part)
            out, statistics = (call.add("the total", each, role=Role.STATE) for each in total)
            skipped = call.add("the queries that see no key", _unseeing(place, length))
            total = call(partial_attention.PartialAttentionPass(described, out, statistics, skipped))
        return keys, total

    # A sink is a key whose value is zero.
    sinks = -jnp.inf if inputs.sinks is None else inputs.sinks[:, None]
    total = [_packed(jnp.zeros(shape, jnp.float32)), jnp.full((1, heads, batch * length), sinks, jnp.float32)]
    out, statistics = plan.fold(visit, (list(inputs.keys), total))[1]
    if inputs.bias is not None:  # Where it has hidden all of a query's keys, backward must find no probability either.
        statistics = jnp.where(statistics == -jnp.inf, 0, statistics)
    name = plan.options.checkpoint_name
    out, statistics = checkpoint_name((out.astype(inputs.query.dtype).reshape(shape), statistics), name)
    return out, (inputs, out, statistics)


def _backward(plan: _Plan, residuals: tuple[_Inputs, jax.Array, jax.Array], upstream: jax.Array) -> tuple[_Inputs]:
    inputs, out, statistics = residuals
    is_ring = plan.context.is_ring
    # Without the barrier, XLA would keep what forward gathered or received in place of moving it again.
    own, upstream = jax.lax.optimization_barrier((list(inputs.keys), upstream))
    held, scatter = (own, None) if is_ring else jax.vjp(lambda own: list(map(plan.gather, own)), own)

    def visit(state: Any, step: Any, places: int, parts: Sequence[Part]) -> Any:
        held, of_keys, of_query, of_sinks, of_bias = state
        if is_ring:
            held, of_keys = plan.pass_on((held, of_keys), places)
        keys = held if is_ring else [each[plan.source(step)] for each in held]

        def add(total: jax.Array, share: jax.Array) -> jax.Array:
            # Not `at[...]` for the ring: its empty indices crash the partitioner of JAX 0.11.
            if is_ring:
                return total + share.reshape(total.shape)
            return total.at[plan.source(step)].add(share.reshape(total.shape[1:]).astype(total.dtype))

        for index, part in enumerate(parts):
            sinks = part.is_first and inputs.sinks is not None
            call, described, place = plan.describe(inputs, keys, step, index, part, sinks)
            slots = (call.add("the total", each) for each in (_packed(out), statistics, _packed(upstream)))
            found = call(partial_attention.PartialAttentionGradientsPass(described, *slots))
            of_query += found[0].reshape(of_query.shape)
            of_keys = list(map(add, of_keys, found[1:3]))
            of_sinks = of_sinks + found[-1] if sinks else of_sinks
            if of_bias is not None:
                of_bias += jax.vjp(place.of_scores, of_bias)[1](found[3].astype(of_bias.dtype))[0]
        return held, of_keys, of_query, of_sinks, of_bias

    likes = held, inputs.query, inputs.sinks, inputs.bias
    sums = plan.fold(visit, (held, *jax.tree.map(lambda each: jnp.zeros_like(each, jnp.float32), likes)))[1:]
    of_keys, of_query, of_sinks, of_bias = jax.tree.map(
        lambda total, like: total.astype(like.dtype), tuple(sums), likes
    )
    of_keys = scatter(of_keys)[0] if scatter else plan.pass_on(of_keys, -plan.steps()[-1])
    nothing: Any = jax.tree.map(lambda _: None, inputs.segments)
    return (_Inputs(of_query, tuple(of_keys), of_sinks, nothing, None, of_bias, None),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, inputs: _Inputs) -> jax.Array:
    return _forward(plan, inputs)[0]


_attend.defvjp(_forward, _backward)


def _segments(
    options: Options, context: Context, given: Any, batch: int, lengths: tuple[int, int]
) -> tuple[list[Segments], bool]:
    """Those of the whole rows, in order, and whether queries and keys are known to have the same."""
    if isinstance(given, SequenceDescriptor) and given.segment_ids is not None:
        given = jax.tree.map(context.in_order, given)
    if options.attention.layout == "thd":
        return _sequences.packed_segments(options.op, given, batch, lengths, options.most_segments)
    return _sequences.padded_segments(options.op, given, batch, lengths)


def attend(
    options: Options,
    context: Context,
    qkv: Sequence[jax.Array],
    sequences: Any,
    sinks: Any,
    seed: jax.Array | None,
    bias: Any = None,
    mask: Any = None,
) -> jax.Array:
    """From this device's share of `fused_attn`'s arrays."""
    query, key, value = itertools.chain(*[jnp.unstack(each, axis=2) if each.ndim == 5 else [each] for each in qkv])
    if options.attention.has_sink:
        sinks = jnp.zeros(query.shape[2], jnp.float32) if sinks is None else sinks
        if sinks.shape != query.shape[2:3]:
            raise ValueError(f"{options.op}: softmax_offset has shape {list(sinks.shape)}. Pass one for each head.")
    count, stripe = jax.lax.axis_size(context.axis), context.stripe_size or 1
    orders = {None: Order.CONTIGUOUS, ReorderStrategy.DualChunkSwap: Order.DUAL_CHUNKS}
    order = orders.get(context.balancing, Order.STRIPED)
    keys = Share(order, count, key.shape[1])
    if not context.is_ring and order is not Order.STRIPED:
        keys = Share(Order.CONTIGUOUS, 1, count * key.shape[1])
    left, right = (min(side, count * key.shape[1]) for side in options.attention.window[:2])
    geometry = Geometry(Share(order, count, query.shape[1]), keys, left, right)
    plan = _Plan(options, context, geometry, os.environ.get(_SCAN_VARIABLE, "").strip() not in ("", "0"))

    # Among wider stripes a window's edge is a staircase, which the kernels do not have.
    def restriped(x: jax.Array, back: bool = False) -> jax.Array:
        moved: jax.Array = _balancing.restripe(x, context.axis, stripe, back) if stripe > 1 else x
        return moved

    def in_own_stripes(scores: jax.Array) -> jax.Array:
        scores = jnp.expand_dims(scores, range(4 - jnp.ndim(scores)))
        return scores if scores.shape[2] == 1 else restriped(scores.swapaxes(1, 2)).swapaxes(1, 2)

    if context.is_ring:
        key, value = restriped(key), restriped(value)
    bias, mask = jax.tree.map(in_own_stripes, (bias, mask))
    axes = _manual.varying_axes(*jax.tree.leaves((query, key, value, bias, mask)))
    query, key, value, sinks, bias = jax.tree.map(
        lambda each: _manual.vary(each, axes), (query, key, value, sinks, bias)
    )
    lengths = count * query.shape[1], count * key.shape[1]
    segments, is_self = _segments(options, context, sequences, len(query), lengths)
    fault = (
        f"{options.op}: queries and keys have different lengths or segments, but under context parallelism a causal "
        "mask or a window needs self-attention. Describe both alike, or use 'no_mask' or 'padding'."
    )
    if geometry.is_bounded and lengths[0] != lengths[1]:
        raise ValueError(fault)
    query = restriped(query)
    if geometry.is_bounded and not is_self:
        of_queries, of_keys = segments
        is_same = (of_queries.lengths == of_keys.lengths) & (
            (of_queries.offsets == of_keys.offsets) | (of_keys.lengths == 0)
        )
        _sequences.require(is_same.all(), fault)
        query = jnp.where(is_same.all(1)[:, None, None, None], query, jnp.nan)
    return restriped(_attend(plan, _Inputs(query, (key, value), sinks, tuple(segments), seed, bias, mask)), True)
