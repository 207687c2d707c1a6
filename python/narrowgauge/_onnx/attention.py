"""Attention, by the formula in docs/attention.md. Here heads are [batch, length, heads, head size] in every layout."""

from collections.abc import Sequence

from narrowgauge import _specs
from narrowgauge._onnx import sequences, stages
from narrowgauge._onnx.graph import FLOAT_MAX, DType, Graph, Value
from narrowgauge._onnx.rope import rotate
from narrowgauge._onnx.sequences import Tokens

_SWAMPED = -(2.0**24)  # A query whose scores a bias lowers under this sees no key.


def batch_first(g: Graph, layout: str, heads: Value) -> Value:
    """Packed sequences become a batch of one."""
    if layout == "thd":
        return g.Unsqueeze(heads, [0])
    return g.Transpose(heads, perm=[1, 0, 2, 3]) if layout == "sbhd" else heads


def in_layout(g: Graph, layout: str, heads: Value) -> Value:
    return g.Squeeze(heads, [0]) if layout == "thd" else batch_first(g, layout, heads)


def sort_heads(g: Graph, packed: Value, queries: int, keys: int, grouped: bool) -> list[Value]:
    """Any queries, the keys and the values. A group is a key head's queries, that key and its value."""
    kinds = [0] * (queries // keys) + [1, 2]
    order = kinds * keys if grouped else sorted(kinds * keys)
    return [g.take(packed, 2, [head for head, its in enumerate(order) if its == kind]) for kind in sorted({*kinds})]


def multi_head(g: Graph, spec: _specs.MultiHeadAttention, dtype: DType, projections: Sequence[Value]) -> Value:
    """From the products' outputs: one of all heads, or one of the queries and one of keys and values."""
    core = spec.attention
    assert core.heads is not None, "a module has described its heads"
    queries, keys, size, _ = core.heads
    if core.wants_max_logit:
        g.refuse("its core attention has return_max_logit", "Set that to False.")

    def heads_of(projection: Value, count: int) -> Value:
        return batch_first(g, core.layout, g.regrouped(projection, 1, [count, size]))

    if len(projections) == 1:
        query, key, value = sort_heads(g, heads_of(projections[0], queries + 2 * keys), queries, keys, spec.grouped)
    else:
        query = heads_of(projections[0], queries)
        key, value = sort_heads(g, heads_of(projections[1], 2 * keys), 0, keys, spec.grouped)
    query, key = (g.rounded(_prepared(g, spec, x, is_key, size), dtype) for is_key, x in enumerate((query, key)))
    return g.rounded(attend(g, core, query, key, value)[0], dtype)


def _prepared(g: Graph, spec: _specs.MultiHeadAttention, x: Value, is_key: int, size: int) -> Value:
    """Queries or keys, rotated and normalized."""
    rope, norm = spec.rope, spec.qk_norm
    if norm and norm.before_rope:
        x = _normalized(g, norm, x, is_key)
    if rope and rope.query_angles is not None:
        angles = rope.key_angles if is_key and rope.key_angles is not None else rope.query_angles
        extents = spec.attention.key_extents if is_key else spec.attention.query_extents
        if extents and extents.starts is not None:
            rope = rope._replace(positions=_specs.Positions(offsets=extents.starts, cu_lengths=extents.cumulative))
        x = rotate(g, rope, angles, x, size)
    return _normalized(g, norm, x, is_key) if norm and not norm.before_rope else x


def _normalized(g: Graph, norm: _specs.QkNorm, x: Value, is_key: int) -> Value:
    gamma, beta = (norm.key_gamma, norm.key_beta) if is_key else (norm.query_gamma, norm.query_beta)
    if gamma is None:
        return stages.l2_normalize(g, norm.epsilon, x)
    return stages.normalize(g, _specs.Norm(norm.type == "RMSNorm", gamma, beta, norm.epsilon, norm.zero_centered), x)


def attend(g: Graph, spec: _specs.Attention, query: Value, key: Value, value: Value) -> list[Value]:
    """The output, in the layout and with its heads merged, and then each head's largest score if that is wanted."""
    _check(g, spec)
    assert spec.heads is not None, "a module has described its heads"
    heads, key_heads, _, value_size = spec.heads
    queries, keys = sequences.locate(g, spec.query_extents, query, 1), sequences.locate(g, spec.key_extents, key, 1)
    if keys.is_padding is not None:  # Padding may hold NaN, which a weight of zero would not remove.
        value = g.Where(g.Unsqueeze(keys.is_padding, [2, 3]), 0.0, value)
    if key_heads != heads:
        shared = [head // (heads // key_heads) for head in range(heads)]
        key, value = g.Gather(key, shared, axis=2), g.Gather(value, shared, axis=2)

    scores = g.MatMul(g.Transpose(query, perm=[0, 2, 1, 3]), g.Transpose(key, perm=[0, 2, 3, 1]))
    if spec.bias is not None and spec.bias_before_scale:
        scores = g.Add(scores, g.floats(spec.bias))
    scores = g.Mul(scores, float(spec.scale))
    if spec.bias is not None and not spec.bias_before_scale:
        scores = g.Add(scores, g.floats(spec.bias))
    ahead = _past_diagonal(g, spec.window, queries, keys)
    if spec.alibi:
        scores = g.Sub(scores, g.Mul(_slopes(g, spec, heads, queries), g.Abs(g.cast(ahead, DType.FLOAT))))
    scores = stages.hide(g, scores, _masks(g, spec, ahead, queries, keys))

    sink = None
    if spec.has_sink:
        sink = g.constant(0.0) if spec.sink_logits is None else g.Reshape(g.floats(spec.sink_logits), [heads, 1, 1])
    out = g.MatMul(stages.softmax(g, scores, sink, _floor(spec)), g.Transpose(value, perm=[0, 2, 1, 3]))
    merged = g.regrouped(in_layout(g, spec.layout, g.Transpose(out, perm=[0, 2, 1, 3])), 2, [heads * value_size])
    return [merged, g.ReduceMax(scores, [0, 2, 3], keepdims=0)] if spec.wants_max_logit else [merged]


def _check(g: Graph, spec: _specs.Attention) -> None:
    stages.refuse_dropout(g, spec.dropout)
    if spec.context:
        g.refuse("cp_group is set", "Call set_context_parallel_group(None) first.")
    if spec.fp8 and spec.fp8.input.scaling != "none":
        g.refuse("the recipe has fp8_dpa or fp8_mha", "Export it under a recipe without them.")
    if spec.layout == "thd" and (spec.bias is not None or spec.hidden is not None):
        name = "core_attention_bias" if spec.bias is not None else spec.mask_name
        g.refuse(f"{name} is given with the format 'thd'", "Use 'bshd' or 'sbhd'.")


def _down(g: Graph, of_queries: Value) -> Value:
    return g.Unsqueeze(of_queries, [1, 3])


def _across(g: Graph, of_keys: Value) -> Value:
    return g.Unsqueeze(of_keys, [1, 2])


def _past_diagonal(g: Graph, window: _specs.Window, queries: Tokens, keys: Tokens) -> Value:
    """`j - (i + d)`, for query i and key j."""
    i, j = (g.Sub(side.position, side.length) if window.bottom_right else side.position for side in (queries, keys))
    return g.Sub(_across(g, j), _down(g, i))


def _masks(g: Graph, spec: _specs.Attention, ahead: Value, queries: Tokens, keys: Tokens) -> list[Value]:
    masks = [] if spec.hidden is None else [g.tensor(spec.hidden)]
    if spec.window.left >= 0:
        masks.append(g.Less(ahead, -spec.window.left))
    if spec.window.right >= 0:
        masks.append(g.Greater(ahead, spec.window.right))
    if queries.is_padding is not None:
        masks.append(_down(g, queries.is_padding))
    if keys.is_padding is not None:
        masks.append(_across(g, keys.is_padding))
    if queries.sequence is not None and keys.sequence is not None:
        masks.append(g.Not(g.Equal(_down(g, queries.sequence), _across(g, keys.sequence))))
    return masks


def _floor(spec: _specs.Attention) -> float | None:
    """For the softmax. Under no mask or the plain causal one, every query sees a key."""
    if spec.bias is not None:
        return _SWAMPED
    left, right, bottom_right = spec.window
    has_masks = spec.query_extents or spec.key_extents or spec.hidden is not None
    return -FLOAT_MAX if has_masks or left >= 0 or (right >= 0 and bottom_right) else None


def _slopes(g: Graph, spec: _specs.Attention, heads: int, queries: Tokens) -> Value:
    if spec.alibi_slopes is None:
        n = 1 << heads.bit_length() - 1
        exponents = [8 * k / n for k in range(1, n + 1)] + [4 * k / n for k in range(1, 2 * (heads - n), 2)]
        return g.constant([[[2.0**-exponent]] for exponent in exponents])
    slopes = g.floats(spec.alibi_slopes)
    if queries.sequence is None or len(g.shape(spec.alibi_slopes)) == 1:
        return g.Unsqueeze(slopes, [-2, -1])
    return g.Unsqueeze(g.Transpose(g.Gather(slopes, queries.sequence), perm=[0, 2, 1]), [3])
