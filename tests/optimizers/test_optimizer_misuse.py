"""Orders of calls, and options of groups, that must not spoil a run in silence."""

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.torch.optimizers import FusedAdam, FusedSGD, MuonClip

RECIPES = [
    ng.recipe.DelayedScaling(),
    ng.recipe.Float8BlockScaling(),
    ng.recipe.MXFP8BlockScaling(),
    ng.recipe.NVFP4BlockScaling(),
]


def quantized_layer(recipe):
    with ng.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        return ng.Linear(32, 32, bias=False, device="cpu")


def first_master(weight):
    optimizer = FusedAdam([weight], lr=0.0)
    weight.grad = torch.ones(weight.shape)
    optimizer.step()
    return optimizer.state[weight]["master_param"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("write", [torch.nn.init.ones_, lambda weight: weight.data.copy_(torch.ones(32, 32))])
def test_a_master_does_not_undo_a_write_to_its_weight(recipe, write):
    weight = quantized_layer(recipe).weight
    write(weight)
    torch.testing.assert_close(first_master(weight), torch.ones(32, 32))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_master_starts_from_a_checkpoints_unrounded_values(recipe):
    plain, layer = ng.Linear(32, 32, bias=False, device="cpu"), quantized_layer(recipe)
    with ng.autocast(recipe=recipe):
        plain(torch.randn(16, 32))
    with torch.no_grad():
        plain.weight.mul_(0.7)  # Delayed scaling's checkpoint now has another scale than the values would choose.
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(first_master(layer.weight), plain.weight)


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
@pytest.mark.parametrize("option", ["maximize", "amsgrad"])
def test_a_group_cannot_bring_in_an_option_that_is_not_supported(kind, option):
    optimizer = kind([torch.nn.Parameter(torch.ones(2))], lr=0.1)
    with pytest.raises(NotImplementedError, match=f"{kind.__name__}: {option} is True"):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2))], option: True})
    assert len(optimizer.param_groups) == 1


def test_a_models_state_dict_is_named():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="FusedAdam: the state dict has no 'state'"):
        FusedAdam(layer.parameters()).load_state_dict(layer.state_dict())


def test_the_clip_notices_that_its_scores_go_elsewhere():
    attention = ng.MultiheadAttention(32, 2, bias=False, device="cpu")
    matrices = [param for param in attention.parameters() if param.ndim == 2]
    optimizer = MuonClip(matrices, attention)
    ng.track_max_logit(attention)
    attention(torch.randn(5, 2, 32)).sum().backward()
    before = [matrix.detach().clone() for matrix in matrices]
    with pytest.raises(RuntimeError, match="MuonClip: an attention's running_max_logit has been replaced"):
        optimizer.step()
    assert all(map(torch.equal, matrices, before))
