"""Delayed scaling's state where JAX would add its next values, or make them zero, as it does with gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import P

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax.dense import dense
from narrowgauge.jax.layernorm_mlp import layernorm_mlp
from narrowgauge.jax.quantize import QuantizerFactory
from support.jax_arrays import assert_close, assert_equal, normal
from support.jax_meshes import mesh_of

DELAYED = recipe.DelayedScaling(amax_history_len=2)
X, KERNEL = normal(0, (8, 4), (4, 4))


def product(x, kernel, quantizers):
    return dense(x, kernel, quantizer_set=quantizers)


def twice(x, *rest):
    return product(product(x, *rest), *rest)


def twice_on_a_mesh(*arguments):
    mesh, resource = mesh_of(False, data=8).abstract_mesh, ng.MeshResource(dp_resource="data")
    with jax.sharding.use_abstract_mesh(mesh), ng.autocast(mesh_resource=resource):
        return twice(*arguments)


def both_halves(x, kernel, quantizers):
    return layernorm_mlp(
        x, x[0], None, (kernel[:, None], kernel), [None] * 2, "rmsnorm", quantizer_sets=[quantizers] * 2
    )


def scanned(x, *rest):
    return jax.lax.scan(lambda x, _: (product(x, *rest), None), x, length=2)[0]


def unchecked(*arguments):
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}
    return jax.shard_map(product, mesh=mesh_of(False, data=8), check_vma=False, **specs)(*arguments)


def gradient(function, wanted):
    return jax.grad(lambda *own: function(X, *own).sum(), wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (twice, "is shared with another product"),
        (jax.jit(twice), "is shared with another product"),
        (twice_on_a_mesh, "is shared with another product"),
        (both_halves, "is shared with another product"),
        (scanned, "is shared by the steps of a scan"),
        (unchecked, "is differentiated in a shard_map with check_vma=False"),
    ],
)
def test_a_sum_of_states_is_refused_only_if_it_is_asked_for(function, message):
    quantizers = QuantizerFactory.create_set(fp8_recipe=DELAYED)
    assert jax.eval_shape(gradient(function, 0), KERNEL, quantizers).shape == KERNEL.shape
    with pytest.raises(ValueError, match=f"(dense|layernorm_mlp): delayed scaling's state {message}"):
        jax.eval_shape(gradient(function, (0, 1)), KERNEL, quantizers)


def test_a_module_that_is_called_twice_is_refused():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = ng.flax.DenseGeneral(4)
            return layer(layer(x)).sum()

    with ng.autocast(True, DELAYED):
        variables = jax.eval_shape(Tied().init, jax.random.key(0), X)
        with pytest.raises(ValueError, match="is shared with another product"):
            jax.eval_shape(jax.grad(Tied().apply), variables, X)


def test_branches_and_a_call_without_a_gradient_may_share_a_state():
    def function(x, *rest):
        teacher = jax.lax.stop_gradient(product(3 * x, *rest))
        return teacher + jax.lax.cond(teacher.sum() < np.inf, lambda: product(x, *rest), lambda: product(2 * x, *rest))

    _, after = jax.jit(gradient(function, (0, 1)))(KERNEL, QuantizerFactory.create_set(fp8_recipe=DELAYED))
    assert_equal(after.x.amax_history, np.float32([0, np.abs(X).max()]))


def test_a_state_that_no_gradient_reached_starts_over():
    first = QuantizerFactory.create_set(fp8_recipe=DELAYED)
    frozen = jax.jit(gradient(lambda *own: jax.lax.stop_gradient(product(*own)), 1))(KERNEL, first)
    assert not frozen.x.scale.any()
    y, stored = jax.jit(lambda: (product(X, KERNEL, frozen), frozen.x.quantize(X).dequantize()))()
    x, kernel = (each.astype(jnp.float8_e4m3fn).astype(np.float64) for each in (X, KERNEL))
    assert_close([y, stored], [x @ kernel, x])
