"""fused_attn, against a softmax over the whole matrix of scores in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from narrowgauge import recipe
from narrowgauge.jax.attention import AttnBiasType, AttnMaskType, QKVLayout, SequenceDescriptor, fused_attn
from narrowgauge.jax.quantize import QuantizerFactory
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, in_float64, normal, with_gradients

QUERY_IDS = np.int32([[1, 1, 1, 0, 2, 2, 3, 0], [0, 4, 4, 4, 4, 4, 4, 4]])
KEY_IDS = np.int32([[1, 1, 1, 1, 1, 0, 0, 3, 3, 0], [4, 4, 4, 4, 4, 4, 4, 4, 4, 0]])


@pytest.fixture
def precision(device):
    """cuDNN has only 16 bits."""
    return (np.float32, 1e-5) if device == "cpu" else (jnp.bfloat16, 2**-6)


def attend(qkv, descriptor=None, mask="no_mask", layout="bshd_bshd_bshd", bias=None, seed=None, rate=0.0, **options):
    bias_type, softmax = options.pop("bias_type", "no_bias"), options.pop("softmax", "vanilla")
    training = options.pop("training", True)
    return fused_attn(qkv, bias, descriptor, seed, bias_type, mask, layout, softmax, 0.25, rate, training, **options)


def plain(query, key, value, seen, bias=0, sink=-np.inf):
    key, value = (jnp.repeat(each, query.shape[2] // key.shape[2], 2) for each in (key, value))
    weights = jnp.exp(0.25 * jnp.einsum("bqhd,bkhd->bhqk", query, key) + bias) * seen[:, None]
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink)
    return jnp.einsum("bhqk,bkhd->bqhd", weights / jnp.where(total > 0, total, 1), value)


def seen_by(query_ids, key_ids, mask, left=99):
    """[batch, queries, keys], worked out for each segment."""
    seen = np.zeros((*query_ids.shape, key_ids.shape[1]), bool)
    for row, ids in enumerate(query_ids):
        for segment in set(ids) - {0}:
            queries, keys = np.flatnonzero(ids == segment), np.flatnonzero(key_ids[row] == segment)
            diagonal = len(keys) - len(queries) if mask.is_bottom_right() else 0
            behind = np.arange(len(queries))[:, None] + diagonal - np.arange(len(keys))
            seen[row][np.ix_(queries, keys)] = (behind >= 0) & (behind <= left) if mask.is_causal() else True
    return seen


def test_stacked_heads_with_a_bias_a_window_and_sinks(precision):
    mask, ones = AttnMaskType.CAUSAL_MASK, np.ones((2, 8), int)
    options = {"bias_type": AttnBiasType.PRE_SCALE_BIAS, "softmax": "learnable", "window_size": (3, 0)}
    assert_matches_float64(
        lambda qkv, bias, sink: attend((qkv,), None, mask, QKVLayout.BS3HD, bias, softmax_offset=sink, **options),
        lambda qkv, bias, sink: plain(*jnp.unstack(qkv, axis=2), seen_by(ones, ones, mask, 3), bias / 4, sink),
        *normal(0, (2, 8, 3, 2, 16), (1, 2, 8, 8), (1, 2, 1, 1), dtype=precision[0]),
        tolerance=precision[1],
    )


def test_a_window_over_more_keys_lies_where_jaxs_own_does(precision):
    qkv = normal(0, (2, 5, 2, 16), (2, 9, 2, 16), (2, 9, 2, 16), dtype=precision[0])
    own = functools.partial(jax.nn.dot_product_attention, scale=0.25, local_window_size=(2, 1))
    expected = in_float64(own, *qkv, gradients=False)
    assert_close(jax.jit(lambda: attend(qkv, window_size=(2, 1)))(), expected, precision[1])


def test_padding_by_lengths_by_ids_and_by_a_mask(precision):
    mask, lengths = AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK, (np.int32([8, 3]), np.int32([9, 6]))
    ids = [(np.arange(size) < each[:, None]).astype(np.int32) for size, each in zip((8, 10), lengths, strict=True)]
    descriptors = [
        SequenceDescriptor.from_seqlens(lengths),
        SequenceDescriptor.from_segment_ids_and_pos(ids),
        ~seen_by(*ids, AttnMaskType.PADDING_MASK)[:, None],
    ]
    assert_matches_float64(
        lambda *qkv: [attend(qkv, each, mask, QKVLayout.BSHD_BS2HD) for each in descriptors],
        lambda query, kv: [plain(query, *jnp.unstack(kv, axis=2), seen_by(*ids, mask))] * 3,
        *normal(0, (2, 8, 4, 16), (2, 10, 2, 2, 16), dtype=precision[0]),
        tolerance=precision[1],
    )


@pytest.mark.parametrize("mask", [kind for kind in AttnMaskType if kind.is_padding()])
def test_packed_sequences_whose_keys_are_more_or_missing(mask, precision):
    """The bottom-right diagonal is each segment's own."""
    lengths = np.int32([[3, 2, 1, -1], [7, -1, -1, -1]]), np.int32([[5, 0, 2, -1], [9, -1, -1, -1]])
    offsets = np.int32([[0, 4, 6, 7, -1], [1, 8, -1, -1, -1]]), np.int32([[0, 5, 7, 9, -1], [0, 9, -1, -1, -1]])
    descriptors = [
        SequenceDescriptor.from_segment_ids_and_pos((QUERY_IDS, KEY_IDS)),
        SequenceDescriptor.from_seqlens_and_offsets(lengths, offsets),
    ]
    assert_matches_float64(
        lambda *qkv: [attend(qkv, each, mask, QKVLayout.THD_THD_THD, max_segments_per_seq=4) for each in descriptors],
        lambda *qkv: [plain(*qkv, seen_by(QUERY_IDS, KEY_IDS, mask))] * 2,
        *normal(0, (2, 8, 4, 16), (2, 10, 2, 16), (2, 10, 2, 32), dtype=precision[0]),
        tolerance=precision[1],
    )


def test_a_descriptor_is_an_argument_of_jit_and_checkify_finds_its_faults(device):
    mask, (qkv,) = AttnMaskType.PADDING_CAUSAL_MASK, normal(0, (2, 8, 3, 2, 16))
    packed = functools.partial(attend, (qkv,), mask=mask, layout=QKVLayout.T3HD, max_segments_per_seq=3)
    checked = jax.jit(checkify.checkify(packed))
    positions = np.broadcast_to(np.arange(8, dtype=np.int32), (2, 8))
    fault, out = checked(SequenceDescriptor.from_segment_ids_and_pos(QUERY_IDS, positions))
    assert fault.get() is None
    assert_close(out, plain(*np.moveaxis(qkv, 2, 0), seen_by(QUERY_IDS, QUERY_IDS, mask)))
    for ids, order, message in (
        (positions, positions, "max_segments_per_seq is 3, but segment_ids has more"),
        (QUERY_IDS, 7 - positions, "segment_pos does not rise by 1"),
    ):
        assert message in checked(SequenceDescriptor.from_segment_ids_and_pos(ids, order))[0].get()


def test_packed_lengths_without_gaps_under_64_bit_types():
    mask, (qkv,) = AttnMaskType.PADDING_MASK, normal(0, (2, 4, 3, 2, 16))
    ids = np.int32([[1, 2, 2, 0], [1, 1, 1, 1]])
    with jax.enable_x64(True):
        descriptor = SequenceDescriptor.from_seqlens(np.int64([[1, 2], [4, -1]]))
        out = jax.jit(lambda qkv: attend((qkv,), descriptor, mask, QKVLayout.T3HD))(qkv)
    exact = in_float64(lambda *qkv: plain(*qkv, seen_by(ids, ids, mask)), *np.moveaxis(qkv, 2, 0), gradients=False)
    assert_close(out, exact)


def test_dropout_follows_its_seed_and_backward_drops_the_same(precision):
    query, key = normal(0, (1, 16, 1, 16), (1, 16, 1, 16), dtype=precision[0])
    identity = np.eye(16, dtype=precision[0]).reshape(query.shape)

    @jax.jit
    def weights(seed):
        out, pull = jax.vjp(lambda value: attend((query, key, value), seed=seed, rate=0.25), identity)
        return out[0, :, 0], pull(identity)[0][0, :, 0].T, attend((query, key, identity), rate=0.25, training=False)

    (first, backward, whole), again, other = (weights(jax.random.key(seed)) for seed in (0, 0, 1))
    kept = np.asarray(first) != 0
    assert 0.6 < kept.mean() < 0.9
    assert_close([first, backward], [np.asarray(whole, np.float32)[0, :, 0] * kept / 0.75] * 2, precision[1])
    assert_equal(again[0], first)
    assert (kept != (np.asarray(other[0]) != 0)).any()


def test_fp8_attention_and_its_state(device):
    qkv = normal(0, (1, 32, 2, 64), (1, 32, 2, 64), (1, 32, 2, 64), dtype=jnp.bfloat16)
    quantizers = QuantizerFactory.create_attention_set(recipe.DelayedScaling(amax_history_len=2, fp8_dpa=True))
    out, (gradients, after) = with_gradients(lambda qkv, own: attend(qkv, quantizer_set=own), qkv, quantizers)
    rounded = [each.astype(jnp.float8_e4m3fn) for each in qkv]
    exact, (exact_gradients,) = in_float64(lambda qkv: plain(*qkv, np.ones((1, 32, 32))), rounded)
    assert_close(out, exact, 2**-4)
    assert_close(gradients, exact_gradients, 2**-2)
    amaxes = [after.state()[f"{name}_amax_history"][1] for name in ("query", "key", "value", "out_grad")]
    assert_equal(amaxes, [*(np.abs(each).max() for each in qkv), 2])
