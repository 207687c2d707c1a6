"""Where the served paths follow Transformer Engine, and `narrowgauge.jax` does not."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformer_engine.jax as te
from plain_attention import causal_attention
from transformer_engine.jax import checkpoint_policies
from transformer_engine.jax import cpp_extensions as tex
from transformer_engine.jax.attention import AttnBiasType, AttnMaskType, AttnSoftmaxType, QKVLayout
from transformer_engine.jax.quantize import QuantizerFactory, ScalingMode

import narrowgauge.jax as ng
from support.jax_arrays import assert_close, normal, requests

QKV = normal(0, *[(2, 6, 2, 8)] * 3)
(X,) = normal(1, (2, 6, 16))
MASK = np.broadcast_to(np.arange(6) >= 2, (2, 1, 6, 6))
KINDS = AttnBiasType.NO_BIAS, AttnMaskType.CAUSAL_MASK, QKVLayout.BSHD_BSHD_BSHD, AttnSoftmaxType.VANILLA_SOFTMAX
MODULES = {
    "DotProductAttention": ((8, 2), {}, QKV, [*QKV, MASK]),
    "MultiHeadAttention": ((8, 2), {}, [X, X], [X, X, MASK]),
    "TransformerLayer": ((16, 16, 2), {"enable_relative_embedding": False}, [X], [X, X, MASK, MASK]),
}


def passes(module, arrays):
    def run():
        return module.init_with_output(np.uint32([0, 0]), *arrays, deterministic=True)

    return requests(run)


def test_a_mask_is_not_read_under_causal(device):
    expected = jax.jit(causal_attention)(*QKV)
    with pytest.deprecated_call(match="mask is deprecated"):
        assert_close(te.flax.DotProductAttention(8, 2, scale_factor=1.0).apply({}, *QKV, mask=MASK), expected)
    with pytest.deprecated_call(match="Pass a SequenceDescriptor"):
        assert_close(te.attention.fused_attn(QKV, None, MASK, None, *KINDS, 1.0, 0.0, True), expected)
    weights = np.exp(np.float64(QKV[0]))
    assert_close(te.softmax.softmax(QKV[0], np.ones(8, bool)), weights / weights.sum(-1, keepdims=True))


@pytest.mark.parametrize("name", MODULES)
def test_modules_run_the_native_pass_without_what_the_original_does_not_read(name, monkeypatch):
    sizes, options, needed, given = MODULES[name]
    served, native = (functools.partial(getattr(flax, name), *sizes, **options) for flax in (te.flax, ng.flax))
    assert passes(served(), given) == passes(native(), needed)
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    type_name = "self_attn_mask_type" if name == "TransformerLayer" else "attn_mask_type"
    (request,) = passes(served(**{type_name: "causal_padding"}), given)
    assert '"backend":"tiled"' in request
    assert '"deterministic":true' in request
    assert '"hidden":null' not in request


def test_the_environment_reaches_fused_attn_and_a_bad_value_is_named(monkeypatch):
    def attend():
        sequences = te.attention.SequenceDescriptor.from_seqlens(np.int32([6, 6]))
        return te.attention.fused_attn(QKV, None, sequences, None, *KINDS, 1.0, 0.0, True)

    for value, backend in (("1", "fastest"), ("0", "tiled")):
        monkeypatch.setenv("NVTE_FUSED_ATTN", value)
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", value)
        options = json.loads(*requests(functools.partial(attend)))["spec"]["attention"]
        assert (options["backend"], options["deterministic"]) == (backend, value == "0")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "no")
    with pytest.raises(ValueError, match=r"NVTE_FUSED_ATTN is 'no'\. Set it to an integer"):
        attend()


def test_the_older_packed_attention_warns_and_works(device):
    lengths, offsets = np.int32([[2, 3], [6, -1]]), np.int32([[0, 2, 5], [0, 6, -1]])
    kinds = AttnBiasType.NO_BIAS, AttnMaskType.PADDING_CAUSAL_MASK, QKVLayout.THD_THD_THD

    @jax.jit
    def both(*qkv):
        found = te.attention.fused_attn_thd(
            qkv, None, lengths, lengths, offsets, offsets, None, *kinds, 0.5, 0, True, 2
        )
        return found, causal_attention(*qkv, ids=np.int32([[1, 1, 2, 2, 2, 0], [1] * 6]), scale=0.5)

    with pytest.deprecated_call(match="fused_attn_thd"):
        assert_close(*both(*QKV))


@pytest.mark.parametrize(
    "words", ["causal_padding_bottom_right", "bottom_right_causal_padding", "bottom_right_padding_causal"]
)
def test_a_mask_types_words_come_in_any_order(words):
    assert te.attention.canonicalize_attn_mask_type(words) is AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK


def test_activation_takes_the_originals_parameters(device):
    kind = "clamped_silu", "clamped_linear"
    x = X.reshape(12, 2, 8)
    found = te.activation.activation(x, kind, None, tex.ActivationParams.create(kind, limit=0.5, alpha=1.0))
    gate, linear = np.float64(x[:, 0]).clip(None, 0.5), x[:, 1].clip(-0.5, 0.5)
    assert_close(found, gate / (1 + np.exp(-gate)) * (linear + 1))


def test_a_quantizers_checkpoint_name_spares_the_second_forward_pass():
    mode = te.quantize.ScalingMode.CURRENT_TENSOR_SCALING
    named = te.quantize.QuantizerFactory.create(3, mode, jnp.float8_e4m3fn, checkpoint_name="codes")

    def passes(function, name):
        layer = jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names(name))
        step = jax.jit(jax.value_and_grad(lambda x: (layer(x) ** 2).sum()))
        return step.lower(X[0]).as_text().count("custom_call @narrowgauge_pass")

    def product(x):
        return te.dense.dense(x, X[0].T, quantizer_set=te.quantize.QuantizerSet(*named))

    def norm(x):
        return te.layernorm.layernorm(x, X[0, 0], None, "rmsnorm", quantizer=named[0])

    for function in (product, norm):
        assert (passes(function, "others"), passes(function, "codes")) == (3, 2)


def test_the_mlp_takes_only_the_collectives_that_it_has():
    def mlp(*ops):
        sets, kernels = [tex.CollectiveOpSet.create(op) for op in ops], normal(0, (16, 1, 8), (8, 16))
        return te.layernorm_mlp.layernorm_mlp(X, X[0, 0], None, kernels, [None] * 2, "rmsnorm", collective_op_sets=sets)

    with te.autocast(mesh_resource=te.MeshResource(tpsp_resource="model")):
        assert len(requests(lambda: mlp(tex.CollectiveOp.ALL_GATHER, tex.CollectiveOp.NONE))) == 1
        with pytest.raises(ValueError, match=r"collective_op_sets\[0\] is"):
            mlp(tex.CollectiveOp.REDUCE_SCATTER, tex.CollectiveOp.NONE)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_checkpoint_policy_keeps_products_and_not_norms(is_sharded):
    def count(policy):
        def loss(kernel, gamma):
            return jnp.sin(te.layernorm.layernorm(te.dense.dense(X[0], kernel), gamma, None, "rmsnorm")).sum()

        return len(requests(jax.grad(jax.checkpoint(loss, policy=policy)), *normal(0, (16, 8), (8,))))

    mesh = jax.sharding.Mesh(jax.devices("cpu")[: 1 + is_sharded], "data")
    with jax.set_mesh(mesh), te.autocast(mesh_resource=te.MeshResource("data")):
        # Each runs forward and backward, and once more unless it is kept.
        assert count(jax.checkpoint_policies.dots_saveable) == 6
        assert count(checkpoint_policies.checkpoint_dots_and_te_gemms) == 5


def test_all_mesh_axes_include_those_that_the_resource_does_not_name():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "other"))

    def largest(x):
        return jax.lax.pmax(x.max(), te.sharding.get_all_mesh_axes())

    assert te.sharding.get_all_mesh_axes() == ()
    with jax.set_mesh(mesh), te.sharding.global_shard_guard(te.MeshResource("data")):
        assert te.sharding.get_all_mesh_axes() == ("data", "other")
        assert (
            jax.shard_map(largest, in_specs=jax.P("data", "other"), out_specs=jax.P())(np.arange(4.0).reshape(2, 2))
            == 3
        )


def test_quantizers_take_positional_arguments():
    mode = ScalingMode.DELAYED_TENSOR_SCALING
    first, second = QuantizerFactory.create_set(2, mode, jnp.float8_e4m3fn, jnp.float8_e5m2, True, 3, "codes")
    assert (first.x.q_dtype, second.dgrad.q_dtype) == (jnp.float8_e4m3fn, jnp.float8_e5m2)
    assert (first.kernel.amax_history.shape, first.checkpoint_name) == ((1024, 3), "codes")


def test_grouped_dense_returns_the_preferred_type():
    x, kernel = (jnp.asarray(each, jnp.bfloat16) for each in normal(0, (6, 16), (2, 16, 8)))
    y = te.dense.grouped_dense(
        x, kernel, np.int32([2, 4]), preferred_element_type=jnp.float32, precision=jax.lax.Precision.HIGHEST
    )
    x, kernel = np.float64(x), np.float64(kernel)
    np.testing.assert_allclose(y, np.concatenate([x[:2] @ kernel[0], x[2:] @ kernel[1]]), atol=1e-5)


def test_grouped_dense_takes_its_kernels_scales_from_their_amaxes(device):
    """The first amax clips its kernel. The other operands are exact in FP8, and so are the sums."""
    (kernel,), amax = normal(0, (2, 16, 16)), np.float32([0.875, 7])
    x = upstream = np.eye(16, dtype=np.float32)
    quantizers = QuantizerFactory.create_set(
        scaling_mode=ScalingMode.CURRENT_TENSOR_SCALING,
        n_groups=2,
        fwd_dtype=jnp.float8_e4m3fn,
        bwd_dtype=jnp.float8_e5m2,
        is_2x2x=True,
    )
    product = functools.partial(te.dense.grouped_dense, kernel_amax=amax, quantizer_set=quantizers)
    y, pull = jax.vjp(lambda x: product(x, kernel, np.int32([6, 10])), x)
    scales = 448 / amax[:, None, None]
    rounded = (kernel * scales).clip(-448, 448).astype(jnp.float8_e4m3fn).astype(np.float32) / scales
    assert_close(y, np.concatenate([rounded[0, :6], rounded[1, 6:]]), 1e-3)
    assert_close(pull(upstream)[0], np.concatenate([rounded[0].T[:6], rounded[1].T[6:]]), 1e-3)


GROUPED = functools.partial(te.dense.grouped_dense, X[0], X.reshape(2, 16, 6), np.int32([2, 4]))
FAULTS = {
    "grouped_dense: kernel_amax is given, but only current": lambda: GROUPED(kernel_amax=np.ones(2)),
    "grouped_dense: group_offset is": lambda: GROUPED(group_offset=np.int32([1])),
    "grouped_dense: preferred_element_type is 'int32'": lambda: GROUPED(preferred_element_type=jnp.int32),
    "dense: collective_op_set is 'all'": lambda: te.dense.dense(X[0], X[0].T, collective_op_set="all"),
    "fwd_dtype is .*, but scaling_mode is None": lambda: QuantizerFactory.create_set(fwd_dtype=jnp.float8_e5m2),
    "attention_backend is 'flash'": lambda: te.flax.DotProductAttention(8, 2, attention_backend="flash").apply(
        {}, *QKV
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_served_is_refused_by_name(message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        FAULTS[message]()


def test_a_grouped_kernel_is_gathered_along_its_fsdp_axis():
    specs = jax.P("fsdp"), jax.P(None, "fsdp")

    @jax.jit
    @jax.shard_map(mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "fsdp"), in_specs=specs, out_specs=specs[0])
    def experts(x, kernel):
        return te.dense.grouped_dense(x, kernel, np.int32([1, 2]), kernel_fsdp_info=("fsdp", 1))

    kernel = X.reshape(2, 16, 6)
    assert_close(experts(X[0], kernel), np.einsum("ti,tio->to", np.float64(X[0]), kernel[[0, 1, 1] * 2]))
