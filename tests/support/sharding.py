"""Compares a module that ranks share with the same module in one process."""

import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge import recipe
from narrowgauge.torch.distributed import sum_sequence_parallel_gradients, update_gradient_scales

RECIPES = {
    "plain": None,
    "delayed": recipe.DelayedScaling(amax_history_len=2),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}


def quantizing(name):
    return ng.autocast(enabled=RECIPES[name] is not None, recipe=RECIPES[name])


def world(sequence_parallel=False, **options):
    return {"tp_group": dist.group.WORLD, "sequence_parallel": sequence_parallel, **options}


def own(tensor, axis=0):
    """This rank's share. An axis of None gives the whole."""
    return tensor if axis is None else tensor.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def shard_of(name, whole, like, gated):
    """By the parameter's own attributes. A gated MLP's first product has a share of each half."""
    if not getattr(like, "tensor_model_parallel", False):
        return whole
    if gated and "fc1_" in name:
        return torch.cat([own(half) for half in whole.chunk(2)])
    return own(whole, like.partition_dim)


def noise(shape, seed, device, dtype=torch.float32):
    """Its rows and columns differ in size, so that no two ranks find the same amax."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    rows = torch.linspace(0.5, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return (values * rows * torch.linspace(2, 0.5, shape[-1])).to(device, dtype)


@torch.no_grad()
def share_parameters(whole, shared, gated=False):
    """Gives `whole` biases and gains that are no constants, and `shared` its shards of them."""
    for seed, (name, parameter) in enumerate(whole.named_parameters()):
        if parameter.ndim == 1:
            parameter += noise(parameter.shape, seed, parameter.device) / 8
        shard = shared.get_parameter(name)
        shard.copy_(shard_of(name, parameter, shard, gated))


def assert_near(actual, expected, tolerance, name):
    assert actual.shape == expected.shape, f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}"
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    # A key's bias has no gradient but rounding errors.
    assert error <= tolerance * size or max(error, size) < 1e-5, f"{name} is off by {error / size:.2g} of its norm"


def tolerance_for(name, device, products=1):
    """On the CPU only the order of FP32 sums differs, whereas a wrong scale would cost 2e-2 or more.

    FP8 tensor cores keep about 13 bits of a sum, and that moves some codes of any product that follows.
    """
    if torch.device(device).type == "cpu" or name == "plain":
        return 1e-4
    return 2e-3 if products == 1 else 8e-2


def compare(whole, shared, x, name, axes, tolerance, gated=False, call=None, shared_call=None):
    """Two training steps. `axes` are those along which the ranks share the input and the output."""
    call = call or (lambda module, x: module(x))
    share_parameters(whole, shared, gated)
    for step in range(2 if name == "delayed" else 1):
        results = []
        for module, (into, out), run in ((whole, (None, None), call), (shared, axes, shared_call or call)):
            module.zero_grad()
            given = own(x * (1 + step), into).detach().clone().requires_grad_()
            torch.manual_seed(step)
            with quantizing(name):
                y = run(module, given)
            upstream = noise(results[0][0].shape if results else y.shape, 99, y.device, y.dtype)
            y.backward(own(upstream, out))
            if hasattr(module, "backward_dw"):
                module.backward_dw()
            results.append((y.detach(), given.grad))
        sum_sequence_parallel_gradients(shared)
        assert_near(results[1][0], own(results[0][0], axes[1]), tolerance, f"{name}: the output")
        assert_near(results[1][1], own(results[0][1], axes[0]), tolerance, f"{name}: the input's gradient")
        for key, parameter in whole.named_parameters():
            shard = shared.get_parameter(key)
            if parameter.requires_grad:
                expected = shard_of(key, parameter.grad, shard, gated)
                assert_near(shard.grad, expected, tolerance, f"{name}: the gradient of {key}")
    if name == "delayed":
        update_gradient_scales()
        expected, actual = whole.state_dict(), shared.state_dict()
        scales = [key for key in expected if "fp8" in key and "scale" in key]
        assert any((expected[key] != 1).any() for key in scales)
        for key in scales:
            torch.testing.assert_close(actual[key], expected[key], rtol=4 * tolerance, atol=0)
