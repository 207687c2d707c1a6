"""Faults surface while tracing, by name, and in PyTorch's words where both have the op."""

import dataclasses
import importlib
import re
import sys

import jax
import numpy as np
import pytest
import torch

import narrowgauge.jax as ng
import narrowgauge.torch as nt
from narrowgauge import recipe
from narrowgauge.jax.activation import activation
from narrowgauge.jax.attention import SequenceDescriptor, fused_attn
from narrowgauge.jax.dense import dense, grouped_dense
from narrowgauge.jax.layernorm import layernorm
from narrowgauge.jax.layernorm_dense import layernorm_dense
from narrowgauge.jax.layernorm_mlp import layernorm_mlp
from narrowgauge.jax.permutation import token_dispatch
from narrowgauge.jax.quantize import QuantizerFactory, QuantizerSet, ScalingMode, partial_amax
from narrowgauge.jax.softmax import softmax


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def set_of(chosen, **options):
    return QuantizerFactory.create_set(fp8_recipe=chosen, **options)


def attend(qkv=None, descriptor=None, mask="causal", layout="bs3hd", bias=None, seed=None, rate=0, **options):
    qkv = qkv or (ones(2, 4, 3, 2, 8),)
    return fused_attn(qkv, bias, descriptor, seed, "no_bias", mask, layout, "vanilla", 1.0, rate, True, **options)


def with_history(history):
    quantizers = set_of(recipe.DelayedScaling(amax_history_len=4))
    return quantizers.with_state(quantizers.state() | {"kernel_amax_history": history})


def stored(*shape):
    return set_of(recipe.Float8CurrentScaling()).kernel.quantize(ones(*shape))


X, W, IDS = ones(2, 4), ones(4, 3), np.int32([[1, 1, 2, 2]] * 2)
MXFP8 = set_of(recipe.MXFP8BlockScaling())
SEGMENTS = SequenceDescriptor((IDS[:, 0], None)), SequenceDescriptor(segment_ids=(IDS[:1], None))

FAULTS = {
    "dense: the input is of type list. Pass a jax.Array": lambda: dense([1.0], W),
    "dense: the input has shape [2, 4], but kernel has shape [3, 4]": lambda: dense(X, W.T),
    "dense: contracting_dims is ((2,), (0,))": lambda: dense(X, W, None, ((2,), (0,))),
    "dense: bias has shape [4]": lambda: dense(X, W, ones(4)),
    "dense: the input has dtype int32": lambda: dense(X.astype(np.int32), W),
    "dense: kernel has dtype int8. Convert it": lambda: dense(X, W.astype(np.int8)),
    "dense: quantizer_set is None": lambda: dense(X, W, quantizer_set=None),
    "scalings ['mxfp8', None, None]": lambda: dense(X, W, quantizer_set=QuantizerSet(MXFP8.x)),
    "amax_history [5], but [1] and [4] are needed": lambda: dense(X, W, quantizer_set=with_history(ones(5))),
    "amax_history float16. Keep both": lambda: dense(X, W, quantizer_set=with_history(ones(4, dtype=np.float16))),
    "but the quantizer has no key": lambda: jax.grad(
        lambda x: dense(x, W, quantizer_set=set_of(recipe.NVFP4BlockScaling())).sum()
    )(X),
    "kernel was quantized with flatten_axis -1": lambda: dense(X, stored(4, 2, 3)),
    "standing_for: array has shape [2, 4]": lambda: stored(4, 3).standing_for(X),
    "grouped_dense: group_sizes has shape [3]": lambda: grouped_dense(X, ones(2, 4, 3), ones(3, dtype=np.int32)),
    "this recipe, and n_groups=2": lambda: grouped_dense(
        X, ones(2, 4, 3), IDS[:, 0], quantizer_set=set_of(recipe.DelayedScaling())
    ),
    "layernorm: norm_type is 'batchnorm'": lambda: layernorm(X, ones(4), None, "batchnorm"),
    "layernorm: beta is a tensor of shape [4], but RMSNorm": lambda: layernorm(X, ones(4), ones(4), "rmsnorm"),
    "layernorm: quantizer is of type QuantizerSet": lambda: layernorm(X, ones(4), None, "rmsnorm", quantizer=MXFP8),
    "layernorm: a key of sm_margin is 'both'": lambda: layernorm(X, ones(4), None, "rmsnorm", sm_margin={"both": 1}),
    "layernorm_dense: the input has shape [2, 4], but": lambda: layernorm_dense(X, W.T, ones(4), ones(4)),
    "Pass [width, 1, hidden] and": lambda: layernorm_mlp(X, ones(4), None, (W, W.T), (None, None), "rmsnorm"),
    "layernorm_mlp: biases is None": lambda: layernorm_mlp(X, ones(4), None, (W, W.T), None, "rmsnorm"),
    "activation: activation_type is 'gelu'": lambda: activation(X, "gelu"),
    "Pass one of [..., 1, width]": lambda: activation(X, ("gelu",)),
    "but 'swiglu' has none": lambda: activation(X, ("silu", "linear"), act_params={"limit": 1}),
    "softmax: mask is a tensor of shape [2, 4] and": lambda: softmax(X, X > 0),
    "token_dispatch: routing_map has shape [3, 2], but inp has 2": lambda: token_dispatch(X, W.T[:, :2] > 0, 4),
    "qkv is 2 arrays, but qkv_layout is BS3HD": lambda: attend((X, X)),
    "qkv[0] has shape [2, 4, 2, 8]": lambda: attend((ones(2, 4, 2, 8),)),
    "the keys have 2 heads": lambda: attend((ones(2, 4, 3, 8), ones(2, 4, 2, 2, 8)), layout="bshd_bs2hd"),
    "fused_attn: attn_mask_type is 'upper'": lambda: attend(mask="upper"),
    "bias is a tensor of shape [2, 4], but attn_bias_type is NO_BIAS": lambda: attend(bias=X),
    "sequence_descriptor is None, but attn_mask_type is PADDING_MASK": lambda: attend(mask="padding"),
    "sequence_descriptor is None, but the layout is packed": lambda: attend(layout="t3hd"),
    "seqlens of the queries has shape [2]. Pass one of [2, segments]": lambda: attend(None, SEGMENTS[0], layout="t3hd"),
    "segment_ids of the queries has shape [1, 4]": lambda: attend(None, SEGMENTS[1]),
    "fused_attn: seed is None. Pass one key": lambda: attend(rate=0.1),
    "SequenceDescriptor: seqlens has dtypes float32": lambda: SequenceDescriptor.from_seqlens(X),
    "autocast: enabled is a recipe": lambda: ng.autocast(recipe.DelayedScaling()).__enter__(),
    "qfactory('linear_input') returned <built-in function abs>": lambda: set_of(recipe.CustomRecipe(lambda _: abs)),
    "q_dtype is 'float16'": lambda: QuantizerFactory.create(scaling_mode=ScalingMode.MXFP8_1D_SCALING, q_dtype="f2"),
    "and lacks ['x_scale'": lambda: set_of(recipe.DelayedScaling()).with_state({}),
    "the shard has 4 elements from offset 5": lambda: partial_amax(ones(4), 5, (2, 4), MXFP8.kernel),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named_while_tracing(message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=re.escape(message)):
        jax.eval_shape(FAULTS[message])


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("causal_conv1d", (ones(1, 4, 5), ones(3, 2)), {"tap_order": "fir"}),
        ("causal_conv1d", (ones(1, 4, 5), ones(4, 2)), {"tap_order": "reversed"}),
        ("fft_conv2d", (ones(1, 4, 5), ones(4, 2)), {}),
        ("b2b_causal_conv1d", (ones(1, 4, 5), ones(4, 2), ones(1, 2)), {"tap_order": "fir"}),
        ("implicit_filter", (ones(2, 2, dtype=np.int16), ones(2, 2)), {"length": 3}),
        ("apply_rotary_pos_emb", (ones(3, 1, 2, 4), ones(2, 1, 1, 4)), {}),
        ("apply_rotary_pos_emb", (ones(3, 2, 4), ones(3, 1, 1, 4)), {"tensor_format": "thd"}),
    ],
)
def test_in_the_same_words_as_under_pytorch(name, arrays, options):
    with pytest.raises(ValueError, match=name) as theirs:
        getattr(nt, name)(*map(torch.tensor, arrays), **options)
    ours = getattr(ng.conv, name, None) or getattr(ng.rope, name)
    with pytest.raises(ValueError, match=re.escape(str(theirs.value))):
        jax.eval_shape(lambda *arrays: ours(*arrays, **options), *arrays)


def test_segments_whose_values_are_known_are_checked_at_once():
    descriptor = SequenceDescriptor.from_segment_ids_and_pos(IDS)
    with pytest.raises(ValueError, match="max_segments_per_seq is 1, but segment_ids has more"):
        attend(None, descriptor, layout="t3hd")
    with pytest.raises(ValueError, match="several segments in a row, but the layout is not packed"):
        attend(None, descriptor)


def test_a_symbolic_shape_is_refused():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    with pytest.raises(NotImplementedError, match="dense: the input has the symbolic shape"):
        jax.eval_shape(dense, rows, W)


def test_without_jax_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, "narrowgauge.jax")
    with pytest.raises(ModuleNotFoundError, match=re.escape("pip install 'narrowgauge[jax]'")):
        importlib.import_module("narrowgauge.jax")


def test_the_older_autocast_warns_and_works():
    chosen, resource = recipe.Float8CurrentScaling(), ng.MeshResource(dp_resource="data")
    with pytest.deprecated_call(), ng.fp8_autocast(True, chosen, resource):
        assert QuantizerFactory.create_set().x.scaling_mode is ScalingMode.CURRENT_TENSOR_SCALING
        assert ng.sharding.global_mesh_resource() is resource
    assert QuantizerFactory.create_set().x is None
    assert not any(dataclasses.astuple(ng.sharding.global_mesh_resource()))
    assert ng.update_collections({"fp8_metas": 2}, {"params": 0, "fp8_metas": 1}) == {"params": 0, "fp8_metas": 2}
