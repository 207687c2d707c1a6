"""Fusible operations under Transformer Engine's names for parameters and state."""

import copy
import pickle

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch import ops

from support.passes import record_passes

RECIPE = DelayedScaling(amax_history_len=4)


def build(device):
    return ops.Sequential(ops.RMSNorm(32, device=device), ops.Linear(32, 16, device=device), ops.ReLU(), ops.Quantize())


def test_parameters_and_state_have_their_names():
    model = build("cpu")
    parts = "0", "1.basic_ops.0", "1.basic_ops.1", "2", "3"

    assert [name for name, _ in model.named_parameters()] == ["0.weight", "1.weight", "1.bias"]
    assert model.state_dict().keys() == {
        *(f"{part}._extra_state" for part in parts),
        *("0.weight", "1.basic_ops.0.weight", "1.basic_ops.1.bias"),
    }
    assert model.load_state_dict({}, strict=False).missing_keys == [
        "0.weight",
        "1.basic_ops.0.weight",
        "1.basic_ops.1.bias",
    ]


def test_they_run_as_one_pass_with_whichever_parameters_they_are_given(device):
    model, x = copy.deepcopy(build("cpu")).to(device), torch.randn(8, 32, device=device)
    model[1].bias = bias = torch.nn.Parameter(torch.randn(16, device=device))
    weight = torch.randn(16, 32, device=device)
    with record_passes() as passes:
        y = torch.func.functional_call(model, {"1.weight": weight}, x)

    exact = F.linear(F.rms_norm(x.double(), (32,), eps=1e-5), weight.double(), bias.double()).relu()
    torch.testing.assert_close(y.double(), exact, rtol=1e-5, atol=1e-5)
    assert [each.op for each in passes] == ["Sequential"]
    assert dict(model.named_parameters())["1.bias"] is bias


def test_scales_are_stored_by_direction_and_load_again(device):
    model, resumed, x = build(device), build(device), torch.randn(16, 32, device=device)
    with te.autocast(recipe=RECIPE):
        y = model(x)
    y.backward(torch.full_like(y, 2))
    state = model.state_dict()
    resumed.load_state_dict(state)

    product, quantize = (pickle.loads(state[f"{part}._extra_state"].numpy()) for part in ("1.basic_ops.0", "3"))
    assert product["forward"]["amax_history_fwd"].shape == (4, 2)
    assert product["backward"]["scale_bwd"].tolist() == [57344 / 2]
    assert product["forward"]["recipe"] == product["backward"]["recipe"] == RECIPE
    assert (list(quantize), quantize["forward"]["scale_fwd"].shape) == (["forward"], (1,))
    with te.autocast(recipe=RECIPE):
        assert torch.equal(resumed(x), model(x))
