"""The Flax modules without attention, and the state that they keep."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax import flax as nf
from narrowgauge.jax.dense import dense
from narrowgauge.jax.flax.module import TransformerEngineBase
from support import flax_layers as plain
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, normal, requests

LORA = {"enable_low_rank_adaptation": True, "low_rank_adaptation_dim": 2, "low_rank_adaptation_alpha": 3}
(X,) = normal(0, (2, 5, 8))


def linear(x):
    return x


def with_norm(function, **options):
    return lambda params, x: (function(params, normed := plain.norm(params, x, **options)), normed)


CASES = {
    "LayerNorm": (
        nf.LayerNorm(0.1, zero_centered_gamma=True),
        functools.partial(plain.norm, epsilon=0.1, zero_centered=True),
    ),
    "DenseGeneral": (
        nf.DenseGeneral((3, 4), axis=(0, -1), **LORA),
        lambda params, x: plain.dense(params, x.swapaxes(0, 1), lora_factor=1.5, contracted=2),
    ),
    "LayerNormDenseGeneral": (
        nf.LayerNormDenseGeneral((3, 4), layernorm_type="RMS-norm", return_layernorm_output=True, depth_scaling=4),
        with_norm(lambda params, x: plain.dense(params, x) / 4),
    ),
    "native MLP": (
        nf.LayerNormMLP(6, activations=("linear", "SiLU"), use_bias=True, return_layernorm_output=True),
        with_norm(functools.partial(plain.mlp, functions=(jax.nn.silu, linear))),
    ),
    "MLP of other functions": (
        nf.LayerNormMLP(6, False, activations=("tanh", jnp.sin, "linear"), return_layernorm_output=True, **LORA),
        with_norm(functools.partial(plain.mlp, functions=(jnp.tanh, jnp.sin, linear), lora_factor=1.5)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, device):
    module, formula = CASES[name]
    params = plain.random_params(module, X)
    assert_matches_float64(lambda params, x: module.apply({"params": params}, x), formula, params, X)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nf.LayerNorm(), {"scale": ((8,), ("embed",)), "ln_bias": ((8,), ("embed",))}),
        (nf.DenseGeneral(3), {"kernel": ((8, 3), ()), "bias": ((3,), ())}),
        (
            nf.LayerNormDenseGeneral((3, 4), layernorm_type="rmsnorm", kernel_axes=("a", None, "b"), **LORA),
            {
                "scale": ((8,), ("embed",)),
                "kernel": ((8, 3, 4), ("a", None, "b")),
                "lora_a_kernel": ((8, 3, 2), (None,) * 3),
                "lora_b_kernel": ((3, 2, 4), (None,) * 3),
            },
        ),
        (
            nf.LayerNormMLP(enable_layernorm=False, use_bias=True),
            {
                "wi_kernel": ((8, 1, 2048), ("embed", "act", "mlp")),
                "wi_bias": ((1, 2048), ("act", "mlp")),
                "wo_kernel": ((2048, 8), ("mlp", "embed")),
                "wo_bias": ((8,), ("embed",)),
            },
        ),
    ],
)
def test_parameters_are_transformer_engines(module, expected):
    found = plain.shapes_of(module, X.astype(jnp.bfloat16))["params"]
    assert {name: (box.value.shape, box.names) for name, box in found.items()} == expected
    assert all(box.value.dtype == jnp.float32 for box in found.values())


def test_a_bfloat16_kernel_starts_without_a_mean():
    module = nf.DenseGeneral(512, use_bias=False, dtype=jnp.bfloat16)
    kernel = jax.jit(module.init)(jax.random.key(0, impl="rbg"), np.zeros((0, 512), np.float32))["params"][
        "kernel"
    ].value
    values = np.asarray(kernel, np.float64)
    assert kernel.dtype == jnp.bfloat16
    assert abs(values.mean()) < 4 * values.std() / np.sqrt(values.size)


def test_intermediate_dropout_scales_what_it_keeps_and_may_share_its_mask(device):
    identity = np.eye(64, dtype=np.float32)
    variables, x = {"params": {"wi_kernel": identity[:, None], "wo_kernel": identity}}, np.ones((4, 8, 64), np.float32)

    def run(x, dims, deterministic=False):
        mlp = nf.LayerNormMLP(
            64, False, activations=("relu",), intermediate_dropout_rate=0.25, intermediate_hidden_dropout_dims=dims
        )
        return mlp.apply(variables, x, deterministic, rngs={"dropout": np.uint32([1, 2])})[0]

    def cases():
        shared, gradient = jax.vjp(lambda x: run(x, (-2,)), x)
        return run(x, ()), shared, gradient(x)[0], run(x, (), True)

    own, shared, gradient, kept = map(np.asarray, jax.jit(cases)())
    for y in (own, shared):
        assert_close(np.unique(y), np.array([0, 4 / 3]))
        assert abs((y == 0).mean() - 0.25) < 0.1
    assert [bool(np.ptp(shared, axis).any()) for axis in range(3)] == [True, False, True]
    assert np.ptp(own, 1).any()
    assert_equal([gradient, kept], [shared, x])


def test_delayed_scalings_state_is_a_collection_whose_gradient_is_its_next_value(device):
    module = nf.LayerNormMLP(16, False, activations=("relu",))
    params = plain.random_params(module, X)
    with ng.autocast(True, recipe.DelayedScaling(amax_history_len=3)):
        state = jax.jit(lambda: module.init(jax.random.key(0), X)[ng.NVTE_FP8_COLLECTION_NAME])()
        step = jax.grad(lambda variables: 2 * module.apply(variables, X)[0].sum())
        after = jax.jit(step)({"params": params, "fp8_metas": state})["fp8_metas"]
        with pytest.raises(ValueError, match=r"LayerNormMLP: .* lack fp8_metas/x_0_scale\. Call init under the same"):
            module.apply({"params": params}, X)
    names = [f"{role}_{index}" for role in ("x", "kernel", "grad") for index in (0, 1)]
    first = {"scale": np.ones(1), "amax_history": np.zeros(3)}
    assert_equal(state, {f"{name}_{part}": value for name in names for part, value in first.items()})
    for name, amax, most in (
        ("x_0", np.abs(X).max(), 448),
        ("kernel_1", np.abs(params["wo_kernel"]).max(), 448),
        ("grad_1", 2, 57344),
    ):
        assert_close(after[f"{name}_scale"], np.array([most / amax]), 1e-6)
        assert_equal(after[f"{name}_amax_history"], np.array([0, 0, amax]))


def test_maxtexts_subclass_keeps_its_state_in_a_collection_of_its_own():
    class Wrapper(TransformerEngineBase):
        @nn.compact
        def __call__(self, x, kernel):
            quantizers = self.generate_quantizer_set(
                "_q",
                variable_collection="_overwrite_with_gradient",
                quantization_checkpoint_name="quantization",
                fp8_recipe=recipe.DelayedScaling(amax_history_len=5),
            )
            return dense(x, kernel, contracting_dims=((2,), (0,)), quantizer_set=quantizers)

    found = plain.shapes_of(Wrapper(), X, X[0].T)
    shapes = {
        f"{role}_q_{part}": (n,) for role in ("x", "kernel", "grad") for part, n in (("scale", 1), ("amax_history", 5))
    }
    assert jax.tree.map(jnp.shape, found) == {"_overwrite_with_gradient": shapes}


def test_flaxs_own_dense_is_quantized_through_its_dot_general(device):
    module = nn.Dense(4, use_bias=False, dot_general_cls=nf.make_dot_general_cls(recipe.Float8CurrentScaling()))
    params = plain.random_params(module, X)

    def rounded(values):
        scale = 448 / np.abs(values).max()
        return (values * scale).astype(jnp.float8_e4m3fn).astype(np.float64) / scale

    y = jax.jit(module.apply)({"params": params}, X)
    assert_close(y, rounded(X) @ rounded(params["kernel"]), 1e-5 if device == "cpu" else 1e-3)


def test_stochastic_rounding_draws_from_its_stream(device):
    module, (x, upstream) = nf.DenseGeneral(16), normal(0, (16, 16), (16, 16))
    variables = {"params": plain.random_params(module, x)}

    def gradient(rngs):
        return jax.vjp(lambda x: module.apply(variables, x, rngs=rngs), x)[1](upstream)[0]

    with ng.autocast(True, recipe.NVFP4BlockScaling()):
        first, again, other = map(jax.jit(gradient), [{"sr_rng": np.uint32([0, seed])} for seed in (1, 1, 2)])
        with pytest.raises(ValueError, match="sr_rng"):
            jax.eval_shape(gradient, {})
    assert_equal(first, again)
    assert np.any(first != other)


def test_the_norms_margins_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "3")
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", "5")
    for module in (nf.LayerNorm(), nf.LayerNormMLP(8)):
        (request,) = requests(module.apply, {"params": plain.random_params(module, X)}, X)
        assert '"forward_sm_margin":3' in request
        assert '"backward_sm_margin":5' in request


def test_a_policy_of_checkpoint_can_keep_what_the_mlp_saves():
    module = nf.LayerNormMLP(8, ffn1_ckpt_name="kept")
    variables = {"params": plain.random_params(module, X)}

    def kinds(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        loss = jax.checkpoint(lambda variables: module.apply(variables, X)[0].sum(), policy=policy)
        return [json.loads(request)["spec"]["kind"] for request in requests(jax.value_and_grad(loss), variables)]

    assert kinds() == ["BlocksPass", "BlocksPass", "BackwardPass"]
    assert kinds("kept") == ["BlocksPass", "BackwardPass"]


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (nf.LayerNorm(layernorm_type="batch"), ValueError, "LayerNorm: layernorm_type is 'batch'. Pass 'layernorm' or"),
        (nf.LayerNorm(-1), ValueError, "LayerNorm: epsilon is -1"),
        (nf.DenseGeneral(()), ValueError, r"DenseGeneral: features is \(\)"),
        (nf.DenseGeneral(3, axis=(2, -1)), ValueError, r"DenseGeneral: axis is \(2, -1\). Pass one or more different"),
        (nf.DenseGeneral(3, axis=3), ValueError, r"DenseGeneral: axis is \(3,\). Pass a tuple of axes, from -3 to 2"),
        (
            nf.DenseGeneral(3, kernel_axes=("a", "b", "c")),
            ValueError,
            r"kernel has shape \[8, 3\], but its logical axes",
        ),
        (nf.DenseGeneral(3, **LORA | {"low_rank_adaptation_dim": 0}), ValueError, "low_rank_adaptation_dim is 0"),
        (nf.LayerNormDenseGeneral(3, axis=1), NotImplementedError, "LayerNormDenseGeneral: axis is 1"),
        (nf.LayerNormDenseGeneral(3, depth_scaling=0), ValueError, "depth_scaling is 0"),
        (nf.LayerNormMLP(activations="gelu"), ValueError, "LayerNormMLP: activations is 'gelu'. Pass a tuple"),
        (nf.LayerNormMLP(activations=("gulu",)), ValueError, r"activations is \('gulu',\). Pass \('gelu',\) or"),
        (nf.LayerNormMLP(activation_params={"limit": 1}), ValueError, "activation_params is"),
        (nf.LayerNormMLP(intermediate_dropout_rate=2), ValueError, "intermediate_dropout_rate is 2"),
    ],
)
def test_bad_options(module, error, message):
    with pytest.raises(error, match=message):
        plain.shapes_of(module, X)
