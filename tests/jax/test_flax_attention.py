"""DotProductAttention, MultiHeadAttention and RelativePositionBiases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from narrowgauge.jax import flax as nf
from narrowgauge.jax.attention import SequenceDescriptor
from support import flax_layers as plain
from support.jax_arrays import assert_close, assert_matches_float64, normal

Q, K, V, X = normal(0, (2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (2, 6, 16))
SEGMENTS = np.int32([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 2, 2]])
APART = ((SEGMENTS[:, :, None] != SEGMENTS[:, None]) | (SEGMENTS[:, None] == 0))[:, None]


@pytest.mark.parametrize("layout", ["THD_THD_THD", "BSHD_BSHD_BSHD"])
def test_as_maxtext_calls_it(layout, device):
    """With packed sequences, or with a mask of five axes that tells them apart."""
    module = nf.transformer.DotProductAttention(
        head_dim=8,
        num_attention_heads=4,
        num_gqa_groups=2,
        attn_mask_type="padding_causal",
        attn_bias_type="NO_BIAS",
        dropout_rng_name="aqt",
        dtype=jnp.bfloat16,
        qkv_layout=layout,
        scale_factor=1.0,
        transpose_batch_sequence=False,
        window_size=[2, 0],
        context_parallel_strategy="all_gather",
        max_segments_per_seq=2,
    )
    given = SequenceDescriptor.from_segment_ids_and_pos(SEGMENTS) if "T" in layout else np.uint8(APART[:, None])
    assert_matches_float64(
        lambda *qkv: module.apply({}, *qkv, sequence_descriptor=given),
        lambda *qkv: plain.attend(*qkv, 1.0, APART | plain.band(6, 2)),
        *(Q, K, V),
    )


def test_stacked_heads_with_the_sequence_first_a_bias_and_a_learnt_offset(device):
    module = nf.DotProductAttention(
        8,
        4,
        2,
        attn_mask_type="causal_bottom_right_padding",
        qkv_layout="bshd_bs2hd",
        transpose_batch_sequence=True,
        softmax_type="learnable",
    )
    bias, offset = normal(1, (1, 4, 3, 6), (1, 4, 1, 1))
    padding = np.arange(6) >= np.array([6, 4])[:, None, None, None]
    ahead = np.arange(6) - np.arange(3)[:, None] > np.array([3, 1])[:, None, None, None]

    def ours(query, key, value, bias, offset):
        stacked = jnp.stack([key, value], 2).swapaxes(0, 1)
        variables = {"params": {"softmax_offset": offset}}
        with pytest.warns(DeprecationWarning, match="mask is deprecated. Pass sequence_descriptor"):
            y = module.apply(variables, query.swapaxes(0, 1), stacked, None, bias=bias, mask=padding.astype(np.float32))
        return y.swapaxes(0, 1)

    def formula(query, key, value, bias, offset):
        return plain.attend(query, key, value, 8**-0.5, padding | ahead, bias, offset)

    assert_matches_float64(ours, formula, Q[:, :3], K, V, bias, offset)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_position_biases_are_t5s(bidirectional):
    module = nf.RelativePositionBiases(32, 128, 2)
    assert_matches_float64(
        lambda table: module.apply({"params": {"rel_embedding": table}}, 140, 70, bidirectional),
        lambda table: plain.t5_bias(table, 140, 70, bidirectional),
        *normal(0, (2, 32)),
    )


def test_initial_kernels_have_the_variance_of_their_fan_in():
    module = nf.MultiHeadAttention(16, 4, low_rank_adaptation_scope="qkv_proj", zero_centered_gamma=True)
    params = nn.unbox(jax.jit(module.init)(jax.random.key(0, impl="rbg"), np.zeros((1, 1, 64), np.float32)))["params"]
    qkv = jax.tree.map(np.asarray, params["qkv"])
    assert_close(qkv["kernel"].std((0, 2)) * 8, np.array([1 / 4, 1, 1]), 0.05)
    assert abs(np.corrcoef(qkv["kernel"][:, 1].ravel(), qkv["kernel"][:, 2].ravel())[0, 1]) < 0.1
    assert not qkv["scale"].any()
    assert not qkv["lora_b_kernel"].any()


def test_returns_the_norms_output_beside_cross_attention(device):
    module = nf.MultiHeadAttention(8, 2, attn_mask_type="padding", return_layernorm_output=True)
    (encoded,) = normal(1, (2, 5, 12))
    lengths = np.int32([6, 4]), np.int32([2, 5])
    hidden = (np.arange(6)[:, None] >= lengths[0][:, None, None, None]) | (
        np.arange(5) >= lengths[1][:, None, None, None]
    )

    def formula(params, x, encoded):
        normed = plain.norm(params["query"], x)
        key, value = jnp.unstack(plain.dense(params["kv"], encoded).reshape(2, 5, 2, 2, 8), axis=2)
        heads = plain.attend(plain.dense(params["query"], normed).reshape(2, 6, 2, 8), key, value, 1, hidden)
        return plain.dense(params["out"], heads.reshape(2, 6, 16)), normed

    def ours(params, x, encoded):
        return module.apply({"params": params}, x, encoded, SequenceDescriptor.from_seqlens(lengths))

    assert_matches_float64(ours, formula, plain.random_params(module, X, encoded), X, encoded)


@pytest.mark.parametrize(
    ("old", "value", "new", "meaning"),
    [
        ("num_heads", 4, "num_attention_heads", 4),
        ("dropout_rate", 0.5, "attention_dropout", 0.5),
        ("output_layernorm", True, "input_layernorm", False),
        ("apply_residual_connection_post_layernorm", True, "return_layernorm_output", True),
        ("fuse_qkv", False, "fuse_qkv_params", False),
    ],
)
def test_a_deprecated_argument_warns_once_and_takes_effect(old, value, new, meaning, recwarn):
    heads = {} if old == "num_heads" else {"num_attention_heads": 2}
    module = nf.MultiHeadAttention(8, **heads, **{old: value}).clone()
    (warning,) = (each for each in recwarn if "MultiHeadAttention" in str(each.message))
    assert (warning.category, warning.filename) == (DeprecationWarning, __file__)
    assert str(warning.message) == f"MultiHeadAttention: {old} is deprecated. Pass {new}={meaning}."
    assert module == nf.MultiHeadAttention(8, **heads, **{new: meaning})


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"attn_mask_type": "banded"}, (Q, K, V), "attn_mask_type is 'banded'. Pass 'no_mask' or"),
        ({}, (Q, K, V, APART), r"sequence_descriptor is a tensor of shape \[2, 1, 6, 6\], but attn_mask_type 'causal'"),
        ({"attn_bias_type": "pre_scale_bias"}, (Q, K, V), "bias is None, but attn_bias_type is 'pre_scale_bias'"),
        ({}, (Q, Q, V), r"key has shape \[2, 6, 4, 8\]. Pass one of \[batch, length, ..., 2, 8\]"),
        ({"qkv_layout": "bshd_bs2hd"}, (Q, K, V), "value is a tensor of shape .*, but BSHD_BS2HD stacks it"),
        ({"qkv_layout": "bs3hd"}, (Q,), "num_gqa_groups is 2, but BS3HD stacks equally many heads"),
        ({"qkv_layout": "thd_thd_thd"}, (Q, K, V), "sequence_descriptor is None, but the layout is packed"),
        ({"context_parallel_strategy": "star"}, (Q, K, V), "context_parallel_strategy is 'STAR'"),
        ({"attention_dropout": 0.1}, (Q, K, V), "the dropout rate is 0.1, but rngs has no 'dropout'"),
    ],
)
def test_bad_dot_product_attention(options, arguments, message):
    with pytest.raises(ValueError, match=f"DotProductAttention: {message}"):
        nf.DotProductAttention(8, 4, 2, **options).apply({}, *arguments)


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (nf.DotProductAttention(8, 4, 2), (Q, K, V)),
        (nf.MultiHeadAttention(8, 2, transpose_batch_sequence=True), (X.swapaxes(0, 1), None)),
    ],
)
def test_a_packed_row_in_a_layout_that_is_not_packed_is_nan_under_jit(module, inputs, device):
    ids = np.int32([[1, 1, 2, 2, 2, 0], [0, 3, 3, 3, 3, 0]])
    variables = {"params": plain.random_params(module, *inputs)} if len(inputs) == 2 else {}
    y = jax.tree.leaves(jax.jit(module.apply)(variables, *inputs, SequenceDescriptor.from_segment_ids_and_pos(ids)))[0]
    packed, single = np.moveaxis(y, int(module.transpose_batch_sequence), 0)
    assert np.isnan(packed).all()
    assert np.isfinite(single).all()


def test_self_attention_that_has_lost_its_identity_says_so():
    module = nf.MultiHeadAttention(8, 2)
    with pytest.raises(ValueError, match=r"MultiHeadAttention: inputs_kv is another array than .* Pass None"):
        jax.eval_shape(module.apply, {"params": plain.random_params(module, X, X)}, X, X)
