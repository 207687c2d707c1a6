"""A module reuses its description of a pass, and must notice everything that outdates it."""

import copy
import gc
import weakref

import pytest
import torch
from layer_harness import RECIPES, SHAPE, build, noise, quantizing
from torch.nn.utils import parametrize, prune

import narrowgauge.torch as ng


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def new_projection(layer):
    proj = copy.deepcopy(layer.self_attention.proj)
    torch.nn.init.normal_(proj.weight)
    return proj


CHANGES = {
    "option": lambda layer: setattr(layer.layernorm_mlp, "eps", 1.0),
    "option of a grandchild": lambda layer: setattr(layer.self_attention.core_attention, "softmax_scale", 2.0),
    "activation parameter": lambda layer: layer.layernorm_mlp.activation_params.__setitem__("limit", 0.01),
    "activation parameters": lambda layer: layer.layernorm_mlp.activation_params.update(limit=0.01),
    "dropout": lambda layer: setattr(layer, "hidden_dropout", 0.5),
    "parameter": lambda layer: setattr(layer.self_attention.proj, "weight", new_projection(layer).weight),
    "parameter's data": lambda layer: setattr(
        layer.self_attention.proj.weight, "data", new_projection(layer).weight.data
    ),
    "parameter, by its dictionary": lambda layer: layer.self_attention.proj._parameters.update(
        weight=new_projection(layer).weight
    ),
    "child": lambda layer: setattr(layer.self_attention, "proj", new_projection(layer)),
    "child, by its dictionary": lambda layer: layer.self_attention._modules.update(proj=new_projection(layer)),
    "parametrization": lambda layer: parametrize.register_parametrization(
        layer.self_attention.proj, "weight", Doubled()
    ),
    "pruning": lambda layer: prune.l1_unstructured(layer.self_attention.proj, "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_used_layer_changes_as_an_unused_one_does(change, device):
    used = build("TransformerLayer", device, activation="clamped_swiglu")
    unused = copy.deepcopy(used)
    x = noise(SHAPE, 1, device=device)
    before = [used(x) for _ in range(3)][-1]
    outputs = []
    for layer in (used, unused):
        torch.manual_seed(1)
        CHANGES[change](layer)
        outputs.append(layer(x))
    assert torch.equal(*outputs)
    assert not torch.equal(outputs[0], before)


def test_a_parametrized_weight_is_computed_for_each_call(device):
    linear = ng.Linear(8, 8, bias=False, device=device)
    parametrize.register_parametrization(linear, "weight", Doubled())
    x = torch.eye(8, device=device)
    for _ in range(3):
        original = torch.nn.init.normal_(linear.parametrizations.weight.original)
        torch.testing.assert_close(linear(x), 2 * original.T)


def test_a_replaced_scale_is_read_and_updated(device):
    linear = ng.Linear(16, 16, device=device)
    x = torch.full((4, 16), 2.0, device=device)
    for _ in range(3):
        with ng.autocast(recipe=ng.recipe.DelayedScaling()):
            linear(x)
    state = linear.fp8_meta["scaling_fwd"]
    state.scale = torch.full((3,), 1e-9, device=device)  # Everything underflows to zero.
    with ng.autocast(recipe=ng.recipe.DelayedScaling()):
        assert not linear(x).any()
    assert state.scale[0].item() == 448 / 2


def test_a_parameter_can_be_frozen_between_calls(device):
    linear = ng.Linear(8, 8, device=device)
    x = torch.ones(3, 8, device=device)
    for trained in (True, True, False, True):
        linear.zero_grad()
        linear.weight.requires_grad_(trained)
        linear(x).sum().backward()
        assert (linear.weight.grad is not None) == trained
        assert torch.equal(linear.bias.grad, torch.full((8,), 3.0, device=device))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_used_layer_is_freed_without_the_cycle_collector(recipe, device):
    gc.disable()
    try:
        layer = build("TransformerLayer", device)
        with quantizing(RECIPES[recipe]):
            out = layer(noise(SHAPE, 1, device=device))
        out.sum().backward()
        weight = weakref.ref(layer.layernorm_mlp.fc1_weight)
        del layer, out
        assert weight() is None
    finally:
        gc.enable()
