"""Uses that a native pass could get wrong without anyone noticing. Each is right, or refused."""

import dataclasses

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling


@pytest.fixture
def linear(device):
    return ng.Linear(16, 16, device=device)


@pytest.fixture
def x(device):
    return torch.randn(8, 16, device=device, requires_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_current_scaling_recomputes_exactly(linear, x, reentrant):
    quantized = ng.autocast(recipe=Float8CurrentScaling())(linear.__call__)
    (expected,) = torch.autograd.grad(quantized(x).square().sum(), x)
    checkpoint(quantized, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, expected)


def test_an_evaluation_does_not_hide_an_unquantized_recomputation(linear, x):
    with ng.autocast(recipe=Float8CurrentScaling()):
        (expected,) = torch.autograd.grad(linear(x).sum(), x)
        y = checkpoint(linear, x, use_reentrant=True)
    with torch.no_grad():
        linear(x)
    with ng.autocast(enabled=False):
        y.sum().backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [(Float8CurrentScaling(), None, "outside autocast"), (DelayedScaling(), DelayedScaling(), "under DelayedScaling")],
)
def test_a_recomputation_that_no_checkpoint_pairs_is_refused(linear, x, first, second, message):
    with ng.autocast(recipe=first):
        y = linear(x)
    y.register_hook(ng.autocast(second is not None, recipe=second)(lambda gradient: linear(x)))
    with pytest.raises(NotImplementedError, match=f"Linear: it is being recomputed {message}"):
        y.sum().backward()


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


TRANSFORMS = [with_tangent, lambda f, x: make_fx(f)(x), lambda f, x: torch.vmap(f)(x)]
if hasattr(torch.jit, "trace"):
    TRANSFORMS.append(torch.jit.trace)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", [ng.Linear, ng.LayerNorm])
def test_transforms_that_would_skip_the_pass_are_refused(kind, transform, x):
    module = kind(16, 16, device=x.device).requires_grad_(False)
    with pytest.raises(NotImplementedError, match=f"{kind.__name__}: it cannot run under"):
        transform(lambda x: module(x) + x, x.detach())


def test_a_delayed_weight_gradient_notices_a_reused_buffer(x):
    linear, gradient = ng.Linear(16, 16, delay_wgrad_compute=True, device=x.device), torch.randn_like(x)
    linear(x).backward(gradient)
    gradient.zero_()
    with pytest.raises(RuntimeError, match="changed in place before backward_dw"):
        linear.backward_dw()


def test_a_view_of_freed_storage_is_named(x):
    linear, flat = ng.Linear(16, 3, device=x.device), torch.randn(1024, device=x.device)
    linear.weight.data = flat[256:304].view(3, 16)
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has no memory"):
        linear(x)


def test_a_lazy_zero_gradient(linear, x):
    linear(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_rope_keeps_its_frequencies_in_a_16_bit_model():
    angles = ng.RotaryPositionEmbedding(128).bfloat16()(4096)[-1, 0, 0, :64].double().cpu()
    torch.testing.assert_close(angles, 4095 * 1e4 ** -(torch.arange(64).double() / 64), rtol=1e-5, atol=0)


def test_a_replaced_recipe_option_takes_effect(linear, x):
    def run(recipe):
        with ng.autocast(recipe=recipe):
            return linear(x)

    replaced = run(dataclasses.replace(Float8CurrentScaling(), use_power_2_scales=True))
    assert torch.equal(replaced, run(Float8CurrentScaling(use_power_2_scales=True)))
    assert not torch.equal(replaced, run(Float8CurrentScaling()))


def test_a_bias_that_would_not_be_added_is_refused():
    with pytest.raises(ValueError, match="bias=True"):
        ng.Linear(4, 4, bias=False).bias = torch.nn.Parameter(torch.ones(4))


def test_a_new_weight_outdates_the_cached_one(linear, x):
    with ng.autocast(recipe=Float8CurrentScaling()):
        for first in (True, False, False):
            linear(x, is_first_microbatch=first)
        linear.weight = torch.nn.Parameter(torch.zeros_like(linear.weight))
        assert not linear(x, is_first_microbatch=False).any()


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_useless_stored_scale_is_refused(linear, x, scale):
    with ng.autocast(recipe=ng.recipe.DelayedScaling()):
        linear(x)
    with pytest.raises(RuntimeError, match="positive and finite"):
        linear.load_state_dict(linear.state_dict() | {"fp8_meta_scale_fwd": torch.full((3,), scale)})


def test_an_amax_algorithm_must_keep_the_slots_apart(linear, x):
    recipe = ng.recipe.DelayedScaling(amax_compute_algo=torch.max)
    with pytest.raises(ValueError, match="amax_compute_algo returned"), ng.autocast(recipe=recipe):
        linear(x)
