"""The functions on meshes of eight devices, against themselves on one."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import P

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax import conv
from narrowgauge.jax.activation import activation
from narrowgauge.jax.attention import SequenceDescriptor, fused_attn
from narrowgauge.jax.collectives import CollectiveOp, CollectiveOpSet
from narrowgauge.jax.dense import dense, grouped_dense
from narrowgauge.jax.layernorm import layernorm
from narrowgauge.jax.layernorm_dense import layernorm_dense
from narrowgauge.jax.layernorm_mlp import layernorm_mlp
from narrowgauge.jax.quantize import QuantizerFactory, ScalingMode
from narrowgauge.jax.rope import apply_rotary_pos_emb
from narrowgauge.jax.sharding import BATCH_AXES, HIDDEN_TP_AXES, W_FSDP_AXES, W_TP_AXES, global_shard_guard
from narrowgauge.jax.softmax import SoftmaxFusionType, softmax
from support.jax_arrays import assert_close, normal, step
from support.jax_meshes import collectives, mesh_of, on_mesh, shard

TENSOR = ng.MeshResource(dp_resource="data", tp_resource="model")
SEQUENCE = ng.MeshResource(fsdp_resource="data", tpsp_resource="model")
DELAYED = recipe.DelayedScaling(amax_history_len=2)


def compare(function, arrays, specs, resource, explicit=False):
    """The mesh has an axis that the resource does not name. Returns the collectives."""
    expected = jax.jit(step(function))(*arrays)
    with global_shard_guard(resource):
        found, sent = on_mesh(mesh_of(explicit, data=2, other=2, model=2), function, arrays, specs)
    assert_close(found, expected)
    return sent


def test_a_row_parallel_product_adds_its_bias_once():
    def product(x, kernel, bias, quantizers):
        axes = {"input_axes": (BATCH_AXES, None, HIDDEN_TP_AXES), "kernel_axes": (W_TP_AXES, W_FSDP_AXES)}
        return dense(x, kernel, bias, ((2,), (0,)), quantizer_set=quantizers, **axes)

    arrays = *normal(0, (4, 6, 16), (16, 10), (10,)), QuantizerFactory.create_set(fp8_recipe=DELAYED)
    sent = compare(product, arrays, (P("data", None, "model"), P("model"), P(), P()), TENSOR)
    assert sent.keys() == {"all-reduce"}


def test_a_collective_says_how_a_kernel_is_shared_out():
    gather, scatter = map(CollectiveOpSet.create, (CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER))

    def products(x, first, second):
        hidden = dense(x, first, None, ((2,), (0,)), collective_op_set=gather)
        return dense(hidden, second, None, ((2,), (0,)), collective_op_set=scatter)

    x, first, second = normal(0, (2, 4, 8), (8, 12), (12, 8))
    with pytest.raises(ValueError, match="dense: collective_op_set is ALL_GATHER, but the MeshResource has no tpsp"):
        products(x, first, second)
    with global_shard_guard(SEQUENCE), jax.set_mesh(mesh_of(data=2, model=2)):
        compiled = jax.jit(products).lower(x, first, second).compile()
        assert_close(compiled(x, first, second), np.float64(x) @ first @ second)
        # The hidden features stay shared out, and a device gets back only its own tokens.
        assert collectives(compiled.as_text())["reduce-scatter"] == [2 * 8]
        for named, axes in [(gather, (W_TP_AXES, None)), (scatter, (None, W_TP_AXES))]:
            with pytest.raises(ValueError, match=f"dense: collective_op_set is {named.forward.name}, but kernel_axes"):
                dense(x, first, None, ((2,), (0,)), kernel_axes=axes, collective_op_set=named)

        def mlp(*sets):
            return layernorm_mlp(
                x, x[0, 0], None, [first[:, None], second], [None] * 2, "rmsnorm", collective_op_sets=sets
            )

        program = str(jax.make_jaxpr(lambda: mlp(gather, scatter))())
        assert "all_gather" in program
        assert "reduce_scatter" in program
        with pytest.raises(ValueError, match=r"layernorm_mlp: collective_op_sets\[0\] is"):
            mlp(scatter, gather)


def test_explicit_axes_need_no_resource():
    """Rows lie on one axis, the contraction on another and the features on the third. Scales are the whole arrays'."""
    quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling())

    def product(x, kernel, bias):
        return dense(x, kernel, bias, ((0,), (2,)), quantizer_set=quantizers)

    specs = P("other", "data"), P(None, "model", "other"), P(None, "model")
    sent = compare(product, normal(0, (16, 12), (3, 4, 16), (3, 4)), specs, ng.MeshResource(), explicit=True)
    assert sent.keys() == {"all-reduce"}


@pytest.mark.parametrize("chosen", [DELAYED, recipe.Float8CurrentScaling()], ids=["delayed", "current"])
def test_an_mlp_with_fsdp_and_sequence_parallelism(chosen):
    def mlp(x, gamma, kernels, biases, quantizers):
        options = {"activation_type": ("silu", "linear"), "quantizer_sets": quantizers}
        return layernorm_mlp(x, gamma, None, kernels, biases, "rmsnorm", **options)

    x, gamma, *weights = normal(0, (2, 6, 16), (16,), (16, 2, 20), (20, 16), (2, 20), (16,))
    arrays = x, gamma, weights[:2], weights[2:], QuantizerFactory.create_set(2, fp8_recipe=chosen)
    specs = P("data", "model"), P(), [P("data", None, "model"), P("model", "data")], [P(None, "model"), P()], P()
    sent = compare(mlp, arrays, specs, SEQUENCE)
    # The norm's output, the result's gradient, and a share of each kernel.
    assert sent["all-gather"] == [6 * 16, 6 * 16, 10 * 16, 16 * 2 * 10]
    assert sent.keys() == {"all-gather", "reduce-scatter", "all-reduce"}


def test_a_whole_attention_of_functions_gathers_nothing():
    freqs, mask = normal(1, (6, 1, 1, 8))[0], np.arange(6).reshape(1, 1, 1, 6) == 2
    rounding = QuantizerFactory.create(scaling_mode=ScalingMode.CURRENT_TENSOR_SCALING)

    def layer(x, gamma, kernel, bias, offsets):
        heads = layernorm_dense(
            layernorm(x, gamma, None, "rmsnorm", quantizer=rounding),
            kernel,
            gamma,
            None,
            kernel_axes=(None, None, W_TP_AXES, None),
        )
        query = apply_rotary_pos_emb(heads[:, :, 0], freqs, "bshd", np.arange(4) * 0)
        descriptor = SequenceDescriptor.from_seqlens(np.array([6, 2, 5, 1]))
        kinds = "post_scale_bias", "padding_causal", "bshd_bs2hd", "learnable"
        out = fused_attn(
            (query, heads[:, :, 1:]), bias, descriptor, None, *kinds, 0.01, 0, True, softmax_offset=offsets
        )
        weights = softmax(
            out.swapaxes(1, 2)[..., :6], mask, 0.1, SoftmaxFusionType.SCALED_MASKED, softmax_offset=offsets
        )
        return weights, activation(heads[:, :, :2, :, 0], ("gelu", "linear"))

    arrays = normal(0, (4, 6, 16), (16,), (16, 3, 4, 8), (1, 4, 6, 6), (4,))
    specs = P("data"), P(), P(None, None, "model"), P(None, "model"), P("model")
    assert compare(layer, arrays, specs, TENSOR).keys() == {"all-reduce"}


def test_rope_on_a_share_of_the_sequence():
    t, freqs = normal(0, (8, 2, 2, 4), (12, 1, 1, 4))
    resource = ng.MeshResource(dp_resource="data", cp_resource="other", tp_resource="model")

    def rotate(t):
        return apply_rotary_pos_emb(t, freqs, start_positions=np.array([3, 1]))

    assert not compare(rotate, [t], [P("other", "data", "model")], resource)


def test_convolutions_share_out_their_batch_and_their_channels():
    def mixers(x, short, shared, grouped, skip, poles, state):
        fir = {"tap_order": "fir"}
        y, last = conv.causal_conv1d(x.mT, short, initial_state=state, return_state=True, channels_last=True, **fir)
        gated = conv.b2b_causal_conv1d(y.mT, short, shared, skip, **fir)
        long, modes = conv.modal_mixer(x, short, -(poles**2), poles, skip, return_state=True, **fir)
        filtered = conv.fft_causal_conv1d(long, conv.implicit_filter(-(poles**2), poles, 9), **fir)
        stepped = conv.causal_conv1d_update(x[..., 0], state, short, **fir)
        return last, modes, conv.rearrange(conv.fft_conv1d(gated, grouped), True), filtered, stepped

    arrays = normal(0, (2, 12, 9), (12, 3), (1, 4), (2, 2, 5), (4,), (2, 3), (2, 12, 2))
    signal, channels = P("data", "model"), P("model")
    specs = signal, channels, P(), signal, channels, channels, signal
    assert compare(mixers, arrays, specs, TENSOR).keys() == {"all-reduce"}


def test_stages_of_a_pipeline_are_a_mapped_axis():
    arrays = normal(0, (2, 4, 16), (2, 16, 8))
    quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling())
    product = jax.checkpoint(
        lambda x, kernel: dense(x, kernel, kernel_axes=(None, W_TP_AXES), quantizer_set=quantizers)
    )
    mesh, specs = mesh_of(stage=2, data=2, model=2), (P("stage", "data"), P("stage", None, "model"))
    with global_shard_guard(TENSOR):
        found, sent = on_mesh(mesh, jax.vmap(product, spmd_axis_name="stage"), arrays, specs)
    assert_close(found, jax.jit(step(jax.vmap(product)))(*arrays))
    assert sent.keys() == {"all-reduce"}


@pytest.mark.parametrize("over", ["vmap", "an unchecked shard_map"])
def test_amax_axes_join_shares_whose_types_do_not_say_that_they_differ(over):
    quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling())

    def product(x, kernel, axes=("data",)):
        return dense(x, kernel, None, ((-1,), (0,)), quantizer_set=dataclasses.replace(quantizers, amax_axes=axes))

    mapped = jax.vmap(product, (0, None), axis_name="data")
    if over != "vmap":
        specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
        mapped = jax.shard_map(product, mesh=mesh_of(data=2), check_vma=False, **specs)
    arrays = normal(0, (2, 3, 16), (16, 8))
    assert_close(jax.jit(step(mapped))(*arrays), jax.jit(step(lambda *own: product(*own, ())))(*arrays))
    with pytest.raises(ValueError, match=r"dense: quantizer_set\.amax_axes has 'data', but no enclosing"):
        jax.eval_shape(product, *arrays)


def test_a_function_that_is_not_shared_out_gathers_its_arrays():
    def experts(x, kernel):
        return grouped_dense(x, kernel, np.array([3, 5]))

    compare(experts, normal(0, (8, 16), (2, 16, 4)), (P("data"), P("model")), TENSOR, explicit=True)


def test_arrays_bring_their_mesh_to_an_eager_call():
    """Neither a layout that was not expected nor rows that do not divide change the result."""
    x, kernel = normal(0, (6, 16), (16, 8))
    mesh = mesh_of(data=2, other=4)
    with global_shard_guard(ng.MeshResource(dp_resource=("data", "other"))):
        y = dense(*shard(mesh, [x, kernel], [P(None, "other"), P()]))
    assert_close(y, np.float64(x) @ kernel)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("data")), 2)


def test_bad_shardings():
    x, kernel = normal(0, (4, 16), (16, 8))
    with pytest.raises(ValueError, match=r"dense: kernel has shape \[16, 8\], but its logical axes are \('a',\)"):
        dense(x, kernel, kernel_axes=("a",))
    with pytest.raises(TypeError, match="MeshResource: tp_resource is 2"):
        ng.MeshResource(tp_resource=2)
    shared = dataclasses.replace(
        QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling()), amax_axes=("a",)
    )
    with pytest.raises(NotImplementedError, match=r"layernorm_dense: quantizer_set has amax_axes \('a',\)"):
        layernorm_dense(x, kernel, x[0], None, quantizer_set=shared)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        with (
            global_shard_guard(ng.MeshResource("batch")),
            pytest.raises(ValueError, match="names the mesh axis 'batch'"),
        ):
            dense(x, kernel)
        with (
            global_shard_guard(TENSOR),
            pytest.raises(ValueError, match=r"bias has shape \[4\]\. Pass one of shape \[8\]"),
        ):
            dense(x, kernel, x[0, :4], kernel_axes=(None, W_TP_AXES))
