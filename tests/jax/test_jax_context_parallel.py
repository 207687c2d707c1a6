"""Context parallelism, against attention in float64 on whole sequences."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import narrowgauge.jax as ng
from narrowgauge import _specs
from narrowgauge.jax.attention import (
    CPStrategy,
    ReorderStrategy,
    SequenceDescriptor,
    _context,
    fused_attn,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from narrowgauge.jax.attention._parts import Geometry, Order, Share
from narrowgauge.jax.attention._sequences import Segments
from support.jax_arrays import assert_close, normal
from support.jax_meshes import collectives, mesh_of, shard

RING, GATHER = CPStrategy.RING, CPStrategy.ALL_GATHER
DUAL, STRIPED = ReorderStrategy.DualChunkSwap, ReorderStrategy.Striped
PACKED = np.array([[1] * 5 + [2] * 26 + [0] * 3 + [3] + [4] * 9 + [0] * 4, [0] * 2 + [7] * 46], np.int32)
PADDED = np.array([[1] * 29 + [0] * 19, [1] * 48], np.int32)


def seen(ids, left, right):
    ahead = np.arange(ids.shape[1]) - np.arange(ids.shape[1])[:, None]
    window = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return window & (ids[:, :, None] == ids[:, None]) & (ids != 0)[:, None]


def exact(query, key, value, upstream, visible, scale, sinks=None):
    """The output, and the gradients of query, key, value and the sinks."""
    groups = query.shape[2] // key.shape[2]
    q, k, v, dy = (np.asarray(each, np.float64).swapaxes(1, 2) for each in (query, key, value, upstream))
    k, v = k.repeat(groups, 1), v.repeat(groups, 1)
    weights = np.exp(scale * q @ k.mT) * visible[:, None]
    sink = 1e-300 if sinks is None else np.exp(np.float64(sinks))[:, None, None]
    total = weights.sum(-1, keepdims=True) + sink
    out = (p := weights / total) @ v
    delta = (out * dy).sum(-1, keepdims=True)
    ds = scale * p * (dy @ v.mT - delta)
    of_keys = [each.reshape(len(q), -1, groups, *each.shape[2:]).sum(2) for each in (ds.mT @ q, p.mT @ dy)]
    heads = [each.swapaxes(1, 2) for each in (out, ds @ k, *of_keys)]
    return *heads, None if sinks is None else -(delta * sink / total).sum((0, 2, 3))


def dealt(length, count, balancing, stripe):
    """The positions of the tokens as the devices hold them."""
    if balancing is DUAL:
        chunks = np.arange(length).reshape(2 * count, -1)
        return np.concatenate([[*chunks[rank], *chunks[-1 - rank]] for rank in range(count)])
    return np.argsort(np.arange(length) // (stripe or 1) % count, kind="stable") if balancing else np.arange(length)


@pytest.mark.parametrize(("strategy", "stripe"), [(DUAL, None), (STRIPED, None), (STRIPED, 3)])
def test_reordering(strategy, stripe):
    x = np.arange(2 * 24 * 3).reshape(2, 24, 3)
    moved = reorder_causal_load_balancing(x, strategy, 4, 1, stripe)
    np.testing.assert_array_equal(moved, x[:, dealt(24, 4, strategy, stripe)])
    np.testing.assert_array_equal(inverse_reorder_causal_load_balancing(moved, strategy, 4, -2, stripe), x)


@pytest.mark.parametrize("is_ring", [True, False])
@pytest.mark.parametrize(("order", "balancing"), list(zip(Order, (None, DUAL, STRIPED), strict=True)))
def test_the_parts_hold_each_score_once(order, balancing, is_ring):
    count, length = 3, 18
    ids = np.array([[1] * 2 + [2] * 9 + [0, 3] + [4] * 5])
    segments = [Segments(jnp.array([[0, 2, 12, 13]]), jnp.array([[2, 9, 1, 5]]))] * 2
    positions = dealt(length, count, balancing, None).reshape(count, -1)
    share = Share(order, count, length // count)
    is_whole = not is_ring and order is not Order.STRIPED
    for left, right in itertools.product((-1, 0, 1, 4), (-1, 0, 1, 5)):
        geometry = Geometry(share, Share(Order.CONTIGUOUS, 1, length) if is_whole else share, left, right)
        times, firsts = np.zeros((length, length), int), np.zeros(length, int)
        for rank, step in itertools.product(range(count), range(geometry.keys.devices)):
            of_keys = np.arange(length) if is_whole else positions[(rank - step) % count]
            for part in geometry.parts(step):
                *spans, shifts = jax.tree.map(np.ravel, geometry.place(part, rank, step, segments)[:3])
                for index, (i, rows, j, columns) in enumerate(zip(*spans[0], *spans[1], strict=True)):
                    shift = (0 if shifts is None else shifts[index]) + part.window.bottom_right * (columns - rows)
                    ahead = np.arange(columns) - np.arange(rows)[:, None] - shift
                    low, high = part.window[:2]
                    visible = ((ahead >= -low) | (low < 0)) & ((ahead <= high) | (high < 0))
                    assert not columns or visible.any(1).all()
                    times[np.ix_(positions[rank, i : i + rows], of_keys[j : j + columns])] += visible
                    firsts[positions[rank, i : i + rows]] += part.is_first
        np.testing.assert_array_equal(times, seen(ids, left, right)[0], f"window {left, right}")
        np.testing.assert_array_equal(firsts, ids[0] != 0)


def run(mesh, spec, attend, order, arrays, sinks, ids):
    """As `exact`, from arrays in their own order. Also what the program sends."""

    def both_ways(query, key, value, upstream, sinks, ids):
        out, pull = jax.vjp(lambda *given: attend(*given, ids), query, key, value, sinks)
        return out, *pull(upstream)

    *heads, ids = shard(mesh, [each[:, order] for each in (*arrays, ids)], [spec] * 4 + [P(*spec[:2])])
    with jax.set_mesh(mesh):
        compiled = jax.jit(both_ways).lower(*heads, sinks, ids).compile()
        *found, of_sinks = compiled(*heads, sinks, ids)
    assert all(each.sharding.is_equivalent_to(heads[0].sharding, 4) for each in found)
    return (*[np.asarray(each)[:, np.argsort(order)] for each in found], of_sinks), collectives(compiled.as_text())


@pytest.mark.parametrize(
    ("strategy", "balancing", "stripe", "ids", "window", "has_sinks"),
    [
        (RING, DUAL, None, None, (-1, 0), False),
        (RING, None, None, PADDED, (7, 0), True),
        (RING, STRIPED, 3, PACKED, (9, 2), True),
        (GATHER, DUAL, None, PADDED, (13, 0), True),
        (GATHER, STRIPED, 6, PACKED, (5, 0), False),
    ],
    ids=["ring", "ring-window", "ring-stripes", "gather-window", "gather-stripes"],
)
def test_context_parallelism_matches_float64(strategy, balancing, stripe, ids, window, has_sinks):
    mesh, spec = mesh_of(model=2, context=4), P(None, "context", "model")
    arrays = normal(0, (2, 48, 4, 8), (2, 48, 2, 8), (2, 48, 2, 6), (2, 48, 4, 6))
    sinks, is_dense = normal(1, (4,))[0] if has_sinks else None, ids is None
    ids = np.ones((2, 48), np.int32) if is_dense else ids
    expected = exact(*arrays, seen(ids, *window), 0.4, sinks)
    arrays = [np.where((ids == 0)[..., None, None], np.float32("nan"), each) for each in arrays]

    def attend(query, key, value, sinks, own_ids):
        return fused_attn(
            (query, key, value),
            None,
            None if is_dense else SequenceDescriptor.from_segment_ids_and_pos(own_ids),
            None,
            "no_bias",
            "no_mask" if window[1] else "causal",
            "thd_thd_thd" if ids is PACKED else "bshd_bshd_bshd",
            "learnable" if has_sinks else "vanilla",
            0.4,
            0.0,
            True,
            4,
            window,
            strategy,
            balancing is not None,
            "context",
            softmax_offset=sinks,
            stripe_size=stripe,
        )

    with ng.autocast(mesh_resource=ng.MeshResource(tp_resource="model", cp_resource="context")):
        found, sent = run(mesh, spec, attend, dealt(48, 4, balancing, stripe), arrays, sinks, ids)
    assert_close(found, expected)
    # Only the segment ids are gathered, and without a ring one head's keys and values.
    gathered = set() if is_dense else {2 * 48}
    assert set(sent.get("all-gather", [])) == gathered | ({2 * 48 * 6, 2 * 48 * 8} if strategy is GATHER else set())
    assert ("all-to-all" in sent) == (stripe is not None)
    if strategy is RING and balancing is None:  # The window reaches one device back.
        assert len(sent["collective-permute"]) <= 2 + 4 + 2


def exact_with_scores(query, key, value, upstream, bias, visible):
    """The output, and the gradients of query, key, value and the bias. The scale is 0.4."""
    q, k, v, dy = (np.float64(each).swapaxes(1, 2) for each in (query, key, value, upstream))
    weights = np.exp(0.4 * q @ k.mT + bias) * visible
    out = (p := weights / (weights.sum(-1, keepdims=True) + 1e-300)) @ v
    ds = p * (dy @ v.mT - (out * dy).sum(-1, keepdims=True))
    of_bias = ds.sum(tuple(axis for axis, size in enumerate(bias.shape) if size == 1), keepdims=True)
    return *[each.swapaxes(1, 2) for each in (out, 0.4 * ds @ k, 0.4 * ds.mT @ q, p.mT @ dy)], of_bias


def scores_for(shape, ids, window):
    """A bias that hides whole chunks and all of one query's keys, a mask, and what is visible."""
    bias, hidden = normal(1, shape, (2, 1, 48, 48))
    bias[..., 6:24], bias[..., 30:31, :] = -1e9, -1e9
    return bias, hidden > 0.5, seen(ids, *window)[:, None] & (hidden <= 0.5)


@pytest.mark.parametrize(
    ("strategy", "balancing", "stripe", "window", "shape"),
    [
        (RING, DUAL, None, (-1, 0), (1, 2, 48, 48)),
        (RING, STRIPED, 3, (9, 2), (2, 1, 48, 48)),
        (GATHER, DUAL, None, (13, 0), (1, 2, 1, 48)),
    ],
    ids=["ring", "ring-stripes", "gather"],
)
def test_a_bias_and_a_mask_match_float64(strategy, balancing, stripe, window, shape):
    ids, order, arrays = PADDED[:, ::-1], dealt(48, 2, balancing, stripe), normal(0, *[(2, 48, 2, 8)] * 4)
    bias, hidden, visible = scores_for(shape, ids, window)
    *expected, of_bias = exact_with_scores(*arrays, bias, visible)
    rows = order if shape[2] > 1 else [0]

    def attend(query, key, value, bias, own_ids):
        descriptor = SequenceDescriptor.from_segment_ids_and_pos(own_ids)
        kinds = "post_scale_bias", "no_mask" if window[1] else "causal", "bshd_bshd_bshd", "vanilla"
        options = 0.4, 0.0, True, 1, window, strategy, True, "context"
        return fused_attn(
            (query, key, value), bias, descriptor, None, *kinds, *options, stripe_size=stripe, mask=hidden[:, :, order]
        )

    with ng.autocast(mesh_resource=ng.MeshResource(tp_resource="model", cp_resource="context")):
        found, _ = run(
            mesh_of(model=2, context=2), P(None, "context", "model"), attend, order, arrays, bias[:, :, rows], ids
        )
    assert_close(found, (*expected, of_bias[:, :, rows]))


def test_the_ring_is_a_loop_only_if_asked(monkeypatch):
    """As MaxText calls it: a Flax module, with stacked heads, on a mesh whose axes are explicit."""
    mesh = mesh_of(True, data=2, context=4)
    module = ng.flax.DotProductAttention(
        8,
        2,
        attn_mask_type="padding_causal",
        qkv_layout="t3hd",
        scale_factor=0.4,
        max_segments_per_seq=4,
        context_parallel_causal_load_balanced=True,
        context_parallel_axis="context",
        context_parallel_strategy="ring",
    )
    arrays = normal(0, *[(2, 48, 2, 8)] * 4)

    def attend(query, key, value, _, ids):
        descriptor = SequenceDescriptor.from_segment_ids_and_pos(ids)
        return module.apply({}, jnp.stack([query, key, value], 2), sequence_descriptor=descriptor)

    def permutations():
        with jax.set_mesh(mesh):
            return str(jax.make_jaxpr(lambda: attend(*arrays, PACKED))()).count("ppermute")

    assert permutations() == 3 * 2
    monkeypatch.setenv("NVTE_FUSED_RING_ATTENTION_USE_SCAN", "1")
    assert permutations() == 2
    found, _ = run(mesh, P("data", "context"), attend, dealt(48, 4, STRIPED, 1), arrays, None, PACKED)
    assert_close(found, exact(*arrays, seen(PACKED, -1, 0), 0.4))


def simple(query, key, value, descriptor=None, mask="causal", rate=0.0, bias=None, **options):
    options = {"context_parallel_axis": "context", "context_parallel_strategy": RING} | options
    kinds = "no_bias" if bias is None else "post_scale_bias", mask, "bshd_bshd_bshd", "vanilla"
    return fused_attn(
        (query, key, value), bias, descriptor, np.arange(4, dtype=np.uint32), *kinds, 1.0, rate, True, **options
    )


def test_dropout_differs_between_parts_and_backward_draws_the_same():
    """Inside the caller's own shard_map. With these values, the output is the matrix of probabilities."""
    zeros, identity = np.zeros((1, 64, 1, 8), np.float32), np.eye(64, dtype=np.float32).reshape(1, 64, 1, 64)

    @jax.jit
    @jax.shard_map(mesh=mesh_of(context=2), in_specs=P(None, "context"), out_specs=P(None, "context"))
    def both_ways(zeros, identity):
        out, pull = jax.vjp(lambda value: simple(zeros, zeros, value, mask="no_mask", rate=0.5), identity)
        return out, *pull(identity)

    out, of_value = (np.asarray(each)[0, :, 0] for each in both_ways(zeros, identity))
    assert_close(out, (out > 0) / 32)
    assert_close(of_value, out.T)
    parts = (out > 0).reshape(2, 32, 2, 32).swapaxes(1, 2).reshape(4, -1)
    assert np.abs(np.corrcoef(parts) - np.eye(4)).max() < 0.15
    assert abs(parts.mean() - 0.5) < 0.05


def test_unequal_lengths_serve_only_without_a_diagonal():
    arrays = normal(0, (2, 4, 1, 8), (2, 10, 1, 8), (2, 10, 1, 8))
    lengths = np.array([3, 4]), np.array([0, 7])
    descriptor = SequenceDescriptor.from_seqlens(lengths)
    visible = (np.arange(4)[:, None] < lengths[0][:, None, None]) & (np.arange(10) < lengths[1][:, None, None])
    with jax.set_mesh(mesh_of(context=2)):
        assert_close(simple(*arrays, descriptor, "padding"), exact(*arrays, arrays[0], visible, 1)[0])
        with pytest.raises(ValueError, match="a causal mask or a window needs self-attention"):
            simple(*arrays)
        out = np.asarray(simple(*[arrays[1]] * 3, SequenceDescriptor.from_seqlens((lengths[0], np.array([3, 7])))))
    assert np.isnan(out).any((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"context_parallel_axis": "ring"}, ValueError, r"is 'ring', but the mesh has \['context'\]"),
        ({"context_parallel_causal_load_balanced": True}, ValueError, "has length 12, .* multiple of 8"),
        ({"stripe_size": 3}, ValueError, "stripe_size is 3, but context_parallel_causal_load_balanced is False"),
        ({"bias": np.zeros((12, 3), np.float32)}, ValueError, r"bias has shape \[12, 3\].* \[1, 1, 12, 12\]"),
        ({"descriptor": np.zeros((1, 1, 12, 12), bool)}, NotImplementedError, "sequence_descriptor is .* mask array"),
    ],
)
def test_bad_context_options(options, error, message):
    with jax.set_mesh(mesh_of(context=4)), pytest.raises(error, match=f"fused_attn: .*{message}"):
        simple(*[np.zeros((1, 12, 1, 8), np.float32)] * 3, **options)


def test_bad_orders():
    x = np.zeros((1, 12, 1, 8), np.float32)
    with pytest.raises(ValueError, match="context_parallel_axis is 'context', but there is no mesh"):
        simple(x, x, x, context_parallel_causal_load_balanced=True)
    with pytest.raises(ValueError, match=r"tensor has length 12 along seq_dim 1\. Pad it to a multiple of 8"):
        reorder_causal_load_balancing(x, DUAL, 4, 1)
    with pytest.raises(ValueError, match="stripe_size is 2, but DualChunkSwap has no stripes"):
        reorder_causal_load_balancing(x, DUAL, 2, 1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("is_ring", "balancing", "stripe", "window", "has_sinks"),
    [
        (True, DUAL, None, (-1, 0), False),
        (True, DUAL, None, (150, 20), True),
        (True, STRIPED, 4, (101, 0), True),
        (True, None, None, (-1, -1), False),
        (False, DUAL, None, (150, 0), False),
        (False, STRIPED, 1, (-1, 0), False),
    ],
)
def test_a_context_on_one_gpu(is_ring, balancing, stripe, window, has_sinks):
    """The examples of a vmap stand in for four devices, so the GPU's kernels meet every kind of part."""
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    ids, order = PACKED.repeat(16, 1)[:, 7:-25], dealt(736, 4, balancing, stripe)
    arrays = normal(0, (2, 736, 4, 64), (2, 736, 2, 64), (2, 736, 2, 64), (2, 736, 4, 64), dtype=np.float16)
    sinks = normal(1, (4,))[0] if has_sinks else None
    attention = _specs.Attention("thd", _specs.Window(*window, False), scale=0.125, has_sink=has_sinks)
    described = (
        _context.Options("fused_attn", attention, 0, 4, "context"),
        _context.Context("i", is_ring, balancing, stripe),
    )

    def both_ways(query, key, value, upstream, ids):
        descriptor = SequenceDescriptor.from_segment_ids_and_pos(ids)
        out, pull = jax.vjp(
            lambda qkv, own: _context.attend(*described, qkv, descriptor, own, None), (query, key, value), sinks
        )
        of_heads, of_sinks = pull(upstream)
        return (out, *of_heads), of_sinks

    shares = [each[:, order].reshape(2, 4, -1, *each.shape[2:]) for each in (*arrays, ids)]
    found, of_sinks = jax.jit(jax.vmap(both_ways, 1, (1, 0), axis_name="i"))(*shares)
    found = [np.asarray(each).reshape(2, 736, -1, 64)[:, np.argsort(order)] for each in found]
    expected = exact(*arrays, seen(ids, *window), 0.125, sinks)
    assert_close((*found, of_sinks.sum(0) if has_sinks else None), expected, 2**-8)


@pytest.mark.gpu
def test_a_bias_and_a_mask_in_a_context_on_one_gpu():
    """The examples of a vmap stand in for two devices."""
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    ids, order = np.ones((2, 48), np.int32), dealt(48, 2, DUAL, None)
    arrays = normal(0, *[(2, 48, 2, 8)] * 4)
    bias, hidden, visible = scores_for((1, 2, 48, 48), ids, (-1, 0))
    attention = _specs.Attention("bshd", _specs.Window(-1, 0, False), scale=0.4)
    described = _context.Options("fused_attn", attention, 0, 1, "context"), _context.Context("i", True, DUAL, None)

    def both_ways(query, key, value, upstream, bias, hidden):
        def attend(qkv, bias):
            return _context.attend(*described, qkv, None, None, None, bias.swapaxes(1, 2), hidden.swapaxes(1, 2))

        out, pull = jax.vjp(attend, (query, key, value), bias)
        of_heads, of_bias = pull(upstream)
        return out, *of_heads, of_bias

    by_queries = *arrays, bias.swapaxes(1, 2), hidden.swapaxes(1, 2)
    shares = [each[:, order].reshape(len(each), 2, 24, *each.shape[2:]) for each in by_queries]
    found = jax.jit(jax.vmap(both_ways, 1, 1, axis_name="i"))(*shares)
    found = [np.asarray(each).reshape(len(each), 48, *each.shape[3:])[:, np.argsort(order)] for each in found]
    *expected, of_bias = exact_with_scores(*arrays, bias, visible)
    assert_close(tuple(found), (*expected, of_bias.swapaxes(1, 2)), 2**-8)
