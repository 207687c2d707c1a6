"""The calls that MaxText 0.2.7 makes, against float64."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import transformer_engine.jax as te
import transformer_engine.jax.cpp_extensions as tex
from flax import linen as nn
from plain_attention import causal_attention
from transformer_engine.common import recipe
from transformer_engine.jax.attention import ReorderStrategy, SequenceDescriptor, reorder_causal_load_balancing
from transformer_engine.jax.flax.transformer import DotProductAttention
from transformer_engine.jax.quantize import QuantizerFactory, QuantizerSet, ScalingMode
from transformer_engine.jax.sharding import MeshResource, global_shard_guard

from support.jax_arrays import assert_close, assert_matches_float64, normal

pytestmark = pytest.mark.filterwarnings("ignore:`with mesh:DeprecationWarning")

STATE = "_overwrite_with_gradient"
RESOURCE = {
    "dp_resource": "data",
    "tp_resource": "tensor",
    "tpsp_resource": "tensor_sequence",
    "fsdp_resource": "fsdp",
    "pp_resource": None,
    "cp_resource": "context",
    "ep_resource": "expert",
}
IDS = np.int32([[1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 0, 0], [1] * 7 + [2] * 5])
POSITIONS = np.int32([[0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 0, 0], [*range(7), *range(5)]])
QKV = normal(0, (2, 12, 4, 8), (2, 12, 2, 8), (2, 12, 2, 8))


def mesh_of(**sizes):
    """It has every axis, mostly of size 1."""
    names = tuple(filter(None, RESOURCE.values()))
    shape = [sizes.get(name, 1) for name in names]
    return jax.sharding.Mesh(np.reshape(jax.devices("cpu")[: np.prod(shape)], shape), names)


def collectives(function, *arrays):
    return set(re.findall(r"\b(all_gather|reduce_scatter|psum)\w*\[", str(jax.make_jaxpr(function)(*arrays))))


class Product(te.flax.module.TransformerEngineBase):
    chosen: recipe.Recipe | None
    collective: tex.CollectiveOpSet = tex.noop_collective_op_set

    @nn.compact
    def __call__(self, x, kernel):
        quantizers = super().generate_quantizer_set(
            postfix="",
            variable_collection=STATE,
            quantization_checkpoint_name="quantization",
            fp8_recipe=self.chosen,
            n_groups=None,
        )
        return te.dense.dense(
            x, kernel, contracting_dims=((2,), (0,)), quantizer_set=quantizers, collective_op_set=self.collective
        )


def rounded(values, scale, dtype=ml_dtypes.float8_e4m3fn):
    return (values * np.float32(scale)).astype(dtype).astype(np.float64) / scale


def products(x, kernel, upstream):
    """The output, and the gradients of the input and the kernel."""
    return (
        np.tensordot(x, kernel, 1),
        np.tensordot(upstream, kernel, ((2, 3), (1, 2))),
        np.tensordot(x.T, upstream.swapaxes(0, 1)),
    )


@functools.partial(jax.jit, static_argnums=0)
def step(module, variables, x, kernel, upstream):
    # Its bridge from NNX passes a stream "params", and none for rounding.
    y, pull = jax.vjp(functools.partial(module.apply, rngs={"params": np.uint32([0, 1])}), variables, x, kernel)
    after, *gradients = pull(upstream)
    return (y, *gradients), after


def test_delayed_scales_are_overwritten_with_their_gradient(device):
    module = Product(recipe.DelayedScaling())
    arrays = normal(0, (2, 16, 32), (32, 2, 16), (2, 16, 2, 16))
    variables = jax.jit(module.init)(np.uint32([0, 0]), *arrays[:2])
    assert list(variables) == [STATE]
    _, variables = step(module, variables, *arrays)
    found, _ = step(module, variables, *arrays)

    dtypes = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    scales = [
        np.float32(ml_dtypes.finfo(dtype).max) / np.abs(each).max() for dtype, each in zip(dtypes, arrays, strict=True)
    ]
    assert_close([variables[STATE][f"{name}_scale"][0] for name in ("x", "kernel", "grad")], scales, 1e-6)
    assert variables[STATE]["x_amax_history"].shape == (1024,)
    assert_close(found, products(*map(rounded, arrays, scales, dtypes)), 1e-3)


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("Float8CurrentScaling", 0.02, 0.08), ("MXFP8BlockScaling", 0.02, 0.08), ("NVFP4BlockScaling", 0.08, 0.25)],
)
def test_recipes_without_state_have_their_formats_error(device, name, least, most):
    """E4M3 rounds a normal value by 2.7% of its size, E5M2 by 5.3% and NVFP4 by 10%. A product has two operands."""
    arrays = normal(0, (2, 16, 32), (32, 2, 16), (2, 16, 2, 16))
    found, after = step(Product(getattr(recipe, name)()), {}, *arrays)
    assert after == {}
    for ours, exact in zip(found, products(*map(np.float64, arrays)), strict=True):
        assert least < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < most


def test_collective_products_gather_and_scatter_the_sequence():
    up, down = (Product(None, tex.CollectiveOpSet.create(op)) for op in list(tex.CollectiveOp)[1:])

    def mlp(x, first, second):
        return down.apply({}, up.apply({}, x, first), second)

    arrays = normal(0, (2, 4, 8), (8, 12), (12, 8))
    with pytest.raises(ValueError, match="collective_op_set is ALL_GATHER, but the MeshResource has no tpsp_resource"):
        mlp(*arrays)
    tex.collective_gemm_bootstrap(jax.device_count(), jax.local_device_count(), jax.process_index(), 1)
    with pytest.raises(ValueError, match="collective_gemm_bootstrap: num_total_devices is 99"):
        tex.collective_gemm_bootstrap(99, 1, 0, 1)
    with global_shard_guard(MeshResource(**RESOURCE)), jax.set_mesh(mesh_of(expert=2, tensor_sequence=2)):
        assert collectives(functools.partial(up.apply, {}), *arrays[:2]) == {"all_gather"}
        assert collectives(mlp, *arrays) == {"all_gather", "reduce_scatter"}
        found = jax.jit(mlp)(*arrays)
    assert found.sharding.spec[:2] == ("expert", "tensor_sequence")
    assert_close(found, np.float64(arrays[0]) @ arrays[1] @ arrays[2])


def test_experts_take_a_set_that_is_made_by_scaling_mode(device):
    assert QuantizerFactory.create_set(scaling_mode=ScalingMode.NO_SCALING, is_2x2x=False) == QuantizerSet()
    e4m3 = dict.fromkeys(("fwd_dtype", "bwd_dtype"), jnp.float8_e4m3fn)
    made = QuantizerFactory.create_set(scaling_mode=ScalingMode.MXFP8_1D_SCALING, is_2x2x=True, n_groups=2, **e4m3)
    quantizers = QuantizerSet(x=made.x, kernel=made.kernel, dgrad=made.dgrad)
    # E4M3 holds these integers, and rounds the hundredths away.
    x, kernel = (np.round(2 * each).clip(-5, 5) + np.float32(8) for each in normal(0, (8, 32), (2, 32, 16)))
    options = {"preferred_element_type": jnp.float32, "quantizer_set": quantizers}
    found = te.dense.grouped_dense(x + 0.01, kernel, np.int32([3, 5]), contracting_dims=((1,), (1,)), **options)
    assert_close(found, np.concatenate([x[:3] @ kernel[0], x[3:] @ kernel[1]]))


def attention(mesh, **changes):
    options = {
        "head_dim": 8,
        "num_attention_heads": 4,
        "num_gqa_groups": 2,
        "attn_mask_type": "padding_causal",
        "attn_bias_type": "no_bias",
        "attention_dropout": 0.0,
        "dropout_rng_name": "aqt",
        "dtype": jnp.bfloat16,
        "float32_logits": False,
        "qkv_layout": "BSHD_BSHD_BSHD",
        "scale_factor": 1.0,
        "transpose_batch_sequence": False,
        "window_size": None,
        "context_parallel_causal_load_balanced": True,
        "context_parallel_axis": "context",
        "context_parallel_strategy": "all_gather",
        "max_segments_per_seq": 1,
        "softmax_type": "vanilla",
    }

    def attend(query, key, value, sequences, sinks=None):
        variables = {} if sinks is None else {"params": {"softmax_offset": sinks}}
        with mesh, global_shard_guard(MeshResource(**RESOURCE)):
            return DotProductAttention(**options | changes).apply(
                variables, query, key, value, sequence_descriptor=sequences
            )

    return attend


def descriptor(ids, positions):
    """It tries the keywords of 2.12 first."""
    with pytest.raises(TypeError):
        SequenceDescriptor.from_segment_ids_and_pos(
            segment_ids=ids, segment_pos=positions, is_thd=True, is_segment_ids_reordered=False
        )
    return SequenceDescriptor.from_segment_ids_and_pos(segment_ids=ids, segment_pos=positions)


def test_packed_attention_with_a_window_and_sinks(device):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(device)[:1], [1] * 6), mesh_of().axis_names)
    attend = attention(
        mesh, qkv_layout="THD_THD_THD", max_segments_per_seq=4, window_size=[2, 0], softmax_type="learnable"
    )
    assert_matches_float64(
        lambda query, key, value, sinks: attend(query, key, value, descriptor(IDS, POSITIONS), sinks),
        functools.partial(causal_attention, ids=IDS, left=2),
        *QKV,
        *normal(1, (1, 4, 1, 1)),
    )


def test_a_mask_of_five_axes_with_heads_on_the_tensor_axis():
    ids, mesh = IDS.clip(0, 1), mesh_of(tensor=2)
    mask = np.uint8(ids[:, :, None] != ids[:, None])[:, None, None]
    found = jax.jit(attention(mesh))(*QKV, mask)
    assert found.sharding.spec[2] == "tensor"
    assert_close(
        np.asarray(found)[ids != 0], np.asarray(jax.jit(functools.partial(causal_attention, ids=ids))(*QKV))[ids != 0]
    )


@pytest.mark.parametrize("is_packed", [False, True])
def test_context_parallelism_on_a_reordered_batch(is_packed):
    strategy = ReorderStrategy.Striped if is_packed else ReorderStrategy.DualChunkSwap
    packed = {"qkv_layout": "THD_THD_THD", "max_segments_per_seq": 4, "context_parallel_strategy": "ring"}
    attend = attention(mesh_of(context=2), **packed if is_packed else {"attn_mask_type": "causal"})

    @jax.jit
    def both(*arrays):
        reorder = functools.partial(reorder_causal_load_balancing, strategy=strategy, cp_size=2, seq_dim=1)
        sequences = descriptor(reorder(IDS), reorder(POSITIONS)) if is_packed else None
        plain = causal_attention(*arrays, ids=IDS if is_packed else None)
        return attend(*map(reorder, arrays), sequences), reorder(plain)

    assert_close(*both(*QKV))
