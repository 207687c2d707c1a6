"""The Flax modules on meshes of eight devices, against themselves on one."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax import P

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax import flax as nf
from narrowgauge.jax.attention import SequenceDescriptor
from support.flax_layers import first_state, random_params, shapes_of
from support.jax_arrays import assert_close, normal, requests, step
from support.jax_meshes import mesh_of, on_mesh, shard

DATA = ng.MeshResource(dp_resource="data", fsdp_resource="model")
TENSOR = ng.MeshResource(dp_resource="data", tp_resource="model")
SEQUENCE = ng.MeshResource(fsdp_resource="data", tpsp_resource="model")
DELAYED = recipe.DelayedScaling(amax_history_len=2)
(X,) = normal(0, (4, 6, 32))


def layer_of(**options):
    usual = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_bias": True, "scale_attn_logits": True}
    return nf.TransformerLayer(32, 40, 4, **usual | options)


def specs_of(module, *inputs, rules=(), **options):
    names = nn.get_partition_spec(shapes_of(module, *inputs, **options))["params"]
    return nn.logical_to_mesh(names, nf.extend_logical_axis_rules(rules))


def compare(module, inputs, specs, resource, chosen=None, rules=(), explicit=False, **options):
    """The mesh has an axis that the resource does not name. Returns the collectives."""

    def apply(params, state, *inputs):
        return module.apply({"params": params, "fp8_metas": state}, *inputs, **options)

    with ng.autocast(chosen is not None, chosen):
        arrays = random_params(module, *inputs), first_state(module, *inputs), *inputs
        expected = jax.jit(step(apply))(*arrays)
        with ng.sharding.global_shard_guard(resource):
            specs = specs_of(module, *inputs, rules=rules), P(), *specs
            with nn.logical_axis_rules(rules):
                found, sent = on_mesh(mesh_of(explicit, data=2, other=2, model=2), apply, arrays, specs)
    assert_close(found, expected, 2e-5)
    return sent


def test_a_layer_with_fsdp_is_one_pass_that_gathers_only_kernels():
    layer = layer_of(self_attn_mask_type="padding_causal", enable_rotary_pos_emb=True)
    lengths = SequenceDescriptor.from_seqlens(np.array([6, 2, 5, 3]))
    sent = compare(layer, [X], [P(("data", "model"))], DATA, DELAYED, attention_mask=lengths)
    assert sent["all-gather"] == [32 * 32, 32 * 40, 32 * 40, 32 * 3 * 32]
    assert sent["reduce-scatter"] == [size // 2 for size in sent["all-gather"]]
    params = random_params(layer, X)
    with jax.set_mesh(mesh_of(data=2, model=2)), ng.autocast(mesh_resource=DATA):
        assert len(requests(lambda x: layer.apply({"params": params}, x), X)) == 1


def test_a_tensor_parallel_decoder_gathers_nothing():
    options = {"num_gqa_groups": 2, "softmax_type": "learnable", "apply_residual_connection_post_layernorm": True}
    layer = layer_of(layer_type=nf.TransformerLayerType.DECODER, **options)
    hidden = np.arange(4 * 5).reshape(4, 1, 1, 5) % 3 == 0
    inputs, rules = [X, *normal(1, (4, 5, 32))], [("heads", "model")]
    sent = compare(layer, inputs, [P("data")] * 2, TENSOR, DELAYED, rules, encoder_decoder_mask=hidden)
    assert sent.keys() == {"all-reduce"}


@pytest.mark.parametrize(
    ("chosen", "explicit"), [(None, True), (recipe.Float8CurrentScaling(), False)], ids=["unquantized", "current"]
)
def test_a_layer_with_fsdp_and_sequence_parallelism(chosen, explicit):
    options = {"enable_sequence_parallel": True, "transpose_batch_sequence": True, "enable_relative_embedding": False}
    layer = layer_of(mlp_activations=("silu", "linear"), enable_rotary_pos_emb=True, **options)
    # An explicit axis counts even if the resource does not name it.
    batch = ("data", "other") if explicit else "data"
    sent = compare(layer, [X.swapaxes(0, 1)], [P("model", batch)], SEQUENCE, chosen, explicit=explicit)
    tokens = 6 * (1 if explicit else 2)
    assert sent["all-gather"] == sorted([tokens * 32] * 4 + [16 * 32, 20 * 32, 32 * 2 * 20, 32 * 3 * 16])
    assert sent.keys() == {"all-gather", "reduce-scatter", "all-reduce"}


def test_a_layer_sends_its_keys_round_the_context():
    options = {"enable_sequence_parallel": True, "enable_relative_embedding": False, "window_size": (5, 0)}
    layer, (x,) = layer_of(enable_rotary_pos_emb=True, **options), normal(0, (2, 8, 32))
    resource = ng.MeshResource(cp_resource="data", tpsp_resource="model")
    sent = compare(layer, [x], [P(None, ("data", "model"))], resource)
    assert sent["all-gather"] == [2 * 4 * 32] * 4
    assert set(sent["collective-permute"]) == {2 * 4 * 2 * 8}


class Products(nn.Module):
    @nn.compact
    def __call__(self, x):
        lora = {"enable_low_rank_adaptation": True, "low_rank_adaptation_dim": 2}
        axes = {"kernel_axes": (None, None, "mlp"), "bias_axes": (None, "mlp")}
        first = nf.LayerNormDenseGeneral(
            (3, 8), use_bias=True, return_layernorm_output=True, depth_scaling=2, **axes, **lora
        )
        y, normed = first(x)
        y = nf.DenseGeneral(32, axis=(-1, -2), kernel_axes=("mlp", None, None), **lora)(y)
        return nf.LayerNormMLP(12, activations=("tanh",), use_bias=True, **lora)(nf.LayerNorm()(y))[0], normed


def test_flax_rules_shard_the_other_modules_and_their_adapters():
    sent = compare(Products(), [X], [P("data")], TENSOR, rules=[("mlp", "model")])
    # An adapter is whole on every device, so the gradient of its half that meets a share is gathered.
    assert sent["all-gather"] == [12 * 2, 2 * 12, 24 * 2, 3 * 2 * 8]
    assert sent.keys() == {"all-gather", "all-reduce"}


def test_decoding_keeps_its_cache_in_shares():
    layer, mesh = layer_of(enable_rotary_pos_emb=True), mesh_of(data=4, model=2)
    params = random_params(layer, X)
    cache = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes_of(layer, X, decode=True)["cache"])

    @jax.jit
    def decode(cache, x):
        y, changed = layer.apply({"params": params, "cache": cache}, x, decode=True, mutable=["cache"])
        return y, changed["cache"]

    with jax.set_mesh(mesh), ng.autocast(mesh_resource=TENSOR):
        cache = shard(mesh, cache, jax.tree.map(lambda each: P("data", None, "model") if each.ndim else P(), cache))
        first, cache = decode(cache, X[:, :3])
        second, cache = decode(cache, X[:, 3:])
    assert_close(np.concatenate([first, second], 1), jax.jit(layer.apply)({"params": params}, X))
    assert cache["attention"]["cached_key"].sharding.shard_shape((4, 6, 4, 8)) == (1, 6, 2, 8)


@pytest.mark.parametrize("shared", [(), (1,)])
def test_dropout_is_drawn_for_each_share_and_drop_path_for_each_sample(shared):
    """Without kernels and with one bias of ones, what the layer adds to its input is the mask."""
    options = {"enable_sequence_parallel": True, "enable_relative_embedding": False, "hidden_dropout_dims": shared}
    layer, x = layer_of(hidden_dropout=0.5, drop_path=0.5, **options), np.zeros((64, 4, 32), np.float32)
    params = jax.tree.map(np.zeros_like, random_params(layer, x))
    params["mlp"]["wo_bias"] += 1
    with jax.set_mesh(mesh_of(data=2, model=2)), ng.autocast(mesh_resource=SEQUENCE):
        y = np.asarray(jax.jit(layer.apply)({"params": params}, x, rngs={"dropout": jax.random.key(0)}))
    assert set(y.ravel()) == {0, 4}
    kept = y.reshape(2, 32, 2, -1).any(-1)
    np.testing.assert_array_equal(kept[..., 0], kept[..., 1])
    assert 0.25 < kept.mean() < 0.75
    assert (kept[0] != kept[1]).any()
    masks = y[y.any((1, 2))].reshape(-1, 2, 2 * 32)
    assert len(np.unique(masks.reshape(-1, 2 * 32), axis=0)) == len(masks) * (1 if shared else 2)
