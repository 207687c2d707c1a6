"""A CustomRecipe chooses each operand's quantizer, against rounding in NumPy."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import P

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax.dense import dense, grouped_dense
from narrowgauge.jax.quantize import QuantizerFactory, ScalingMode
from support.jax_arrays import assert_close, normal
from support.jax_meshes import mesh_of

X, KERNEL, UPSTREAM = normal(0, (32, 16), (16, 16), (32, 16))


def custom(**quantizers):
    return recipe.CustomRecipe(lambda role: quantizers.get(role.removeprefix("linear_")))


def current(dtype):
    return QuantizerFactory.create(scaling_mode=ScalingMode.CURRENT_TENSOR_SCALING, q_dtype=dtype)


def rounded(array, dtype):
    scale = np.float32(ml_dtypes.finfo(dtype).max) / np.abs(array).max()
    return (array * scale).astype(dtype).astype(np.float64) / scale


def step(x, kernel):
    def module(x, kernel):
        return ng.flax.DenseGeneral(16, use_bias=False).apply({"params": {"kernel": kernel}}, x)

    y, pull = jax.vjp(module, x, kernel)
    return y, *pull(UPSTREAM)


def check(found, device="cpu"):
    kernel, upstream = rounded(KERNEL, ml_dtypes.float8_e5m2), rounded(UPSTREAM, ml_dtypes.float8_e4m3fn)
    y, grad_x, grad_kernel = found
    assert_close((y, grad_kernel), (X @ kernel, X.T @ upstream))
    # This product alone has two FP8 operands, which Hopper's tensor cores sum at reduced precision.
    assert_close(grad_x, upstream @ kernel.T, 1e-5 if device == "cpu" else 2**-12)


MIXED = custom(weight=current(ml_dtypes.float8_e5m2), grad_output=current(ml_dtypes.float8_e4m3fn))


def test_each_operand_has_its_own_quantizer_or_none(device):
    with ng.autocast(True, MIXED):
        check(jax.jit(step)(X, KERNEL), device)


def test_on_a_mesh_its_scales_are_the_whole_arrays():
    with jax.set_mesh(mesh_of(False, data=8)), ng.autocast(True, MIXED, ng.MeshResource(dp_resource="data")):
        check(jax.jit(step)(jax.device_put(X, P("data")), KERNEL))


def test_quantizers_that_do_not_go_together():
    delayed = QuantizerFactory.create(scaling_mode=ScalingMode.DELAYED_TENSOR_SCALING)
    with pytest.raises(ValueError, match="use delayed scaling for all or for none"):
        dense(X, KERNEL, quantizer_set=QuantizerFactory.create_set(fp8_recipe=custom(input=delayed)))
    with pytest.raises(ValueError, match=r"grouped_dense: .+ \['none', 'current', 'current'\] .+ use one scaling"):
        grouped_dense(X, KERNEL[None], np.int32([32]), quantizer_set=QuantizerFactory.create_set(fp8_recipe=MIXED))
    transformed = QuantizerFactory.create_set(fp8_recipe=recipe.NVFP4BlockScaling()).x
    with pytest.raises(ValueError, match="so the transform would not cancel"):
        QuantizerFactory.create_set(fp8_recipe=custom(input=transformed))
