"""dense and grouped_dense, against jax.numpy and, under each recipe, against PyTorch's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import narrowgauge.torch as nt
from narrowgauge import recipe
from narrowgauge.jax.dense import dense, grouped_dense
from narrowgauge.jax.quantize import QuantizerFactory
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, normal

RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4, margin=1),
    "callbacks": recipe.DelayedScaling(amax_history_len=4, amax_compute_algo=lambda history: history.sum(0)),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}


@pytest.mark.parametrize(
    ("dims", "shapes"),
    [
        (((2,), (0,)), [(2, 5, 7), (7, 3, 4), (3, 4)]),
        (((-1,), (1,)), [(5, 7), (3, 7), (3,)]),
        (((0, 2), (2, 0)), [(2, 5, 7), (7, 3, 2), (3,)]),
        (((1,), (0,)), [(0, 7), (7, 3), (3,)]),
    ],
)
def test_dense(dims, shapes, device):
    def plain(x, kernel, bias):
        return jnp.tensordot(x, kernel, dims) + bias

    assert_matches_float64(functools.partial(dense, contracting_dims=dims), plain, *normal(0, *shapes))


def test_parameters_keep_their_type_under_narrow_inputs(device):
    x, kernel, bias = normal(0, (5, 8), (8, 3), (3,))
    x = x.astype(jnp.bfloat16)
    assert_matches_float64(dense, lambda x, kernel, bias: x @ kernel + bias, x, kernel, bias, tolerance=2**-6)
    y, pull = jax.eval_shape(functools.partial(jax.vjp, dense), x, kernel, bias)
    assert [each.dtype for each in (y, *jax.eval_shape(lambda f, y: f(y), pull, y))] == ["bfloat16"] * 2 + [
        "float32"
    ] * 2


@pytest.mark.parametrize("axis", [1, 2])
def test_grouped_dense(axis, device):
    sizes = np.int32([3, 0, 6])
    x, kernel, bias = normal(0, (9, 7), (3, 7, 5) if axis == 1 else (3, 5, 7), (3, 5))
    group = np.repeat(np.arange(3), sizes)

    def plain(x, kernel, bias):
        return jnp.einsum("ti,tio->to" if axis == 1 else "ti,toi->to", x, kernel[group]) + bias[group]

    assert_matches_float64(lambda x, k, b: grouped_dense(x, k, sizes, ((1,), (axis,)), b), plain, x, kernel, bias)


def steps_in_pytorch(layer, chosen, inputs, upstream, *arguments):
    for x in inputs:
        layer.zero_grad()
        x = torch.tensor(x, device=upstream.device, requires_grad=True)
        with nt.autocast(recipe=chosen):
            y = layer(x, *arguments)
        y.backward(upstream)
        yield [each.detach().cpu().numpy() for each in (y, x.grad, *[own.grad for own in layer.parameters()])]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("groups", [None, 2])
def test_equals_pytorch_step_after_step(name, groups, device):
    sizes = [16, 32] if groups else None
    *inputs, upstream, kernel = normal(0, (48, 32), (48, 32), (48, 32), (48, 16), (groups or 1, 32, 16))
    inputs[1] *= 5
    layer = (
        nt.GroupedLinear(2, 32, 16, bias=False, device=device)
        if groups
        else nt.Linear(32, 16, bias=False, device=device)
    )
    with torch.no_grad():
        for weight, own in zip(layer.parameters(), kernel, strict=True):
            weight.copy_(torch.tensor(own.T))
    theirs = steps_in_pytorch(
        layer, RECIPES[name], inputs, torch.tensor(upstream, device=device), *[sizes] * bool(groups)
    )

    def product(x, kernel, quantizers):
        if groups:
            return grouped_dense(x, kernel, np.int32(sizes), quantizer_set=quantizers)
        return dense(x, kernel[0], quantizer_set=quantizers)

    @jax.jit
    def step(x, quantizers):
        y, pull = jax.vjp(product, x, kernel, quantizers)
        return y, *pull(upstream)

    quantizers = QuantizerFactory.create_set(fp8_recipe=RECIPES[name], n_groups=groups)
    for x, expected in zip(inputs, theirs, strict=True):
        y, grad_x, grad_kernel, quantizers = step(x, quantizers)
        # Hopper's FP8 tensor cores sum at reduced precision, and the kernel's gradient is transposed.
        assert_close([y, grad_x, *np.asarray(grad_kernel).mT], expected, 1e-5 if device == "cpu" else 1e-3)
        assert np.abs(np.asarray(y)[:16] - x[:16] @ kernel[0]).max() > 0.1
    if RECIPES[name].delayed():
        forward, backward = (layer.fp8_meta[way] for way in ("scaling_fwd", "scaling_bwd"))
        for ours, state, slots in (
            (quantizers.x, forward, slice(0, None, 3)),
            (quantizers.kernel, forward, slice(1, None, 3)),
            (quantizers.dgrad, backward, slice(0, None, 2)),
        ):
            assert_close(ours.scale, state.scale[slots].cpu().numpy(), 2**-21)
            assert_equal(np.asarray(ours.amax_history).reshape(4, -1), state.amax_history[:, slots].cpu().numpy())


def test_stochastic_rounding_follows_its_key_and_is_unbiased(device):
    x, kernel, upstream = normal(0, (32, 16), (16, 32), (32, 32))
    kernel = np.sign(kernel)  # Which NVFP4 holds exactly.

    def gradient(key):
        quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.NVFP4BlockScaling(), key=key)
        return jax.vjp(lambda x: dense(x, kernel, quantizer_set=quantizers), x)[1](upstream)[0]

    keys = np.uint32([[0, seed] for seed in (0, *range(63))])
    draws = np.asarray(jax.jit(jax.vmap(gradient))(keys))
    assert_equal(draws[0], draws[1])
    errors = draws - upstream @ kernel.T
    assert errors.mean(0).std() < errors[0].std() / 3
