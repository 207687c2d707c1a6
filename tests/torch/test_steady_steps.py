"""What a step costs the host once it has been planned, and what its shortcuts must leave as it was."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling
from support.passes import record_passes


@pytest.mark.parametrize(("layers", "updates"), [(1, 1), (2, 2)])
def test_a_lone_backward_pass_updates_its_own_scales(layers, updates, device):
    model = torch.nn.Sequential(*(ng.Linear(16, 16, device=device) for _ in range(layers)))
    x, recipe = torch.randn(16, 16, device=device), DelayedScaling(margin=1)
    for amax in (2.0, 4.0, 8.0):
        with record_passes() as passes:
            with ng.autocast(recipe=recipe):
                y = model(x)
            y.backward(torch.full_like(y, amax))
        assert len(passes) == 2 * layers + updates
        assert model[-1].fp8_meta["scaling_bwd"].scale[0] == 57344 / 2 / amax


def test_a_context_follows_its_settings_when_the_recipe_is_the_same(device):
    layer, x, recipe = ng.Linear(16, 16, device=device), torch.randn(16, 16, device=device), DelayedScaling()
    for enabled, calibrating in [(True, False), (False, False), (False, True), (True, False)]:
        with ng.autocast(enabled, calibrating, recipe):
            layer(x)
        assert (layer.fp8, layer.fp8_calibration) == (enabled, calibrating)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if "empty" in function.__name__:
            self.addresses.append(result.data_ptr())
        return result


@pytest.mark.parametrize("shape", [(3, 1, 16), (2, 0, 16)])
@torch.no_grad()
def test_a_result_is_allocated_as_pytorch_would_and_dispatch_modes_see_it(shape, device):
    layer, x = ng.Linear(16, 16, device=device), torch.randn(shape, device=device)
    unwatched = layer(x)
    with Allocations() as allocations:
        watched = layer(x)
    assert watched.data_ptr() in allocations.addresses
    for y in (unwatched, watched):
        assert (y.stride(), y.device) == (x.stride(), x.device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_result_is_on_its_inputs_gpu_whichever_is_current():
    layer, x = ng.Linear(16, 16, device="cuda:1"), torch.randn(4, 16, device="cuda:1")
    for current in (0, 1, 0):
        with torch.cuda.device(current):
            assert layer(x).device == x.device
