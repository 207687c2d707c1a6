"""HyenaLayer as a module: its parameters, their initial values, its state dict, and bad input."""

import copy
import math
import pickle

import pytest
import safetensors.torch
import torch
from hyena_harness import BATCH, KINDS, Hyena
from layer_harness import DELAYED, FFN, HIDDEN, assert_same_bits, step

import narrowgauge.torch as ng

every_kind = pytest.mark.parametrize("kind", KINDS)

SHARED_KEYS = {
    "layernorm_qkv.layer_norm_weight": (64,),
    "layernorm_qkv.weight": (192, 64),
    "mixer.projection_weight": (192, 3),
    "proj.weight": (64, 64),
    "proj.bias": (64,),
    "layernorm_mlp.layer_norm_weight": (64,),
    "layernorm_mlp.fc1_weight": (192, 64),
    "layernorm_mlp.fc2_weight": (64, 96),
}
OWN_KEYS = {
    "short": {"mixer.weight": (4, 7)},
    "medium": {"mixer.weight": (4, 128), "mixer.decay": (4, 128), "mixer.skip": (64,)},
    "long": {"mixer.log_rates": (64, 16), "mixer.residues": (64, 16), "mixer.skip": (64,)},
}


@every_kind
def test_state_dict_has_the_documented_keys(kind):
    state = ng.HyenaLayer(64, 96, kind, params_dtype=torch.bfloat16, device="cpu").state_dict()
    assert {name: tensor.shape for name, tensor in state.items()} == SHARED_KEYS | OWN_KEYS[kind]
    assert {tensor.dtype for tensor in state.values()} == {torch.bfloat16}


@every_kind
def test_safetensors_and_copies_go_on_bit_for_bit(kind, device):
    subject = Hyena(kind, device)
    layer, x = subject.module, subject.input()
    step(layer, x, DELAYED)
    loaded = ng.HyenaLayer(HIDDEN, FFN, kind, device=device)
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    twins = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = step(layer, x, DELAYED)
    for twin in twins:
        assert_same_bits(step(twin, x, DELAYED), expected)


@pytest.mark.parametrize("key", ["mixer.weight", "mixer.decay"])
def test_state_dict_of_another_size_changes_nothing(key):
    layer, other = (ng.HyenaLayer(HIDDEN, FFN, "medium", device="cpu") for _ in range(2))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=rf"{key} has shape \[4, 7\], but this module needs \[4, 128\]"):
        layer.load_state_dict(other.state_dict() | {key: torch.ones(4, 7)})
    assert_same_bits(layer.state_dict(), before)


def test_a_replaced_decay_takes_effect(device):
    subject = Hyena("medium", device)
    subject.check()
    subject.module.mixer.decay = torch.rand(128, 4, device=device).half().T
    subject.check()


@pytest.mark.parametrize("meta", [False, True], ids=["direct", "from meta"])
def test_initial_values(meta):
    mixers = {kind: ng.HyenaLayer(80, 8, kind, device="meta" if meta else "cpu").mixer for kind in KINDS}
    for mixer in mixers.values() if meta else ():
        mixer.to_empty(device="cpu").reset_parameters()

    decay = [[math.exp(-rate * tap / 127) for tap in range(128)] for rate in (0.01, 0.1, 1, 10, 100)]
    torch.testing.assert_close(mixers["medium"].decay, torch.tensor(decay), rtol=1e-6, atol=1e-44)
    rates = mixers["long"].log_rates.exp() * math.e
    assert [rates.min().item(), rates.mean().item(), rates.max().item()] == pytest.approx([0.01, 0.055, 0.1], rel=0.05)
    assert mixers["long"].residues.std().item() == pytest.approx(0.1 / 4, rel=0.1)
    for weight, taps in [(mixers["short"].weight, 7), (mixers["medium"].weight, 128), (mixers["long"].skip, 3)]:
        assert 0.8 < weight.abs().max() * taps**0.5 <= 1


def test_init_methods_reach_their_weights():
    first, last = (lambda weight, value=value: weight.fill_(value) for value in (2, 3))
    layer = ng.HyenaLayer(8, 8, "short", init_method=first, output_layer_init_method=last, device="cpu")
    mlp = layer.layernorm_mlp
    weights = layer.layernorm_qkv.weight, mlp.fc1_weight, layer.proj.weight, mlp.fc2_weight
    assert [weight.unique().item() for weight in weights] == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("kind", "huge", "Pass 'short' or 'medium' or 'long'"),
        ("hidden_size", 0, "Pass an integer of 1 or more"),
        ("ffn_hidden_size", -1, "Pass an integer of 0 or more"),
        ("num_groups", 5, "Pass a divisor of hidden_size, 64"),
        ("num_groups", 0, "Pass an integer of 1 or more"),
        ("filter_size", 0, "Pass an integer of 1 or more"),
        ("projection_filter_size", 2.5, "Pass an integer of 1 or more"),
        ("layernorm_epsilon", -1, "Pass a number from 0"),
        ("activation", "tanh", "Pass 'gelu' or"),
        ("input_format", "thd", "Pass 'bshd' or 'sbhd'"),
        ("params_dtype", torch.float64, "Pass torch.float32 or"),
        ("output_layer_init_method", 0.02, "Pass a function"),
    ],
)
def test_bad_option(option, value, remedy):
    options = {"hidden_size": HIDDEN, "ffn_hidden_size": FFN, "kind": "short", "device": "cpu", option: value}
    with pytest.raises((TypeError, ValueError), match=f"^HyenaLayer: {option} is {value!r}. {remedy}"):
        ng.HyenaLayer(**options)


@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
def test_bad_call_is_named_and_changes_nothing(hooked, device):
    subject = Hyena("long", device)
    layer, x = subject.module, subject.input()
    if hooked:
        layer.mixer.register_forward_hook(lambda *_: None)
    _, (history, modes) = layer(x, return_state=True)
    _, medium = Hyena("medium", device).module(x, return_state=True)
    for given, state, message in [
        (x[0], None, r"the input has shape \[40, 64\]. Pass three dimensions"),
        (x[..., :8], None, r"the input has shape \[3, 40, 8\].*last dimension 64"),
        (x.tolist(), None, "the input is of type list"),
        (x, history, r"initial_state is a tensor of shape \[3, 192, 2\]. Pass the tuple"),
        (x, medium, "initial_state has length 1, but that of a long mixer has 2"),
        (x, (history, None), r"initial_state\[1\] is of type NoneType"),
        (x, (*medium, modes), rf"initial_state\[0\] has shape \[3, 192, 129\].*\[{BATCH}, 192, 2\]"),
        (x, (history, modes[:1]), r"initial_state\[1\] has shape \[1, 64, 16\].*\[3, 64, 16\]"),
        (x, (history.half(), modes), r"initial_state\[0\] has dtype float16.*float32"),
        (x, (history, modes.to("meta")), "initial_state.* is on device meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(given, initial_state=state)
    subject.check()


def test_decay_cannot_be_trained(device):
    subject = Hyena("medium", device)
    subject.module.mixer.decay.requires_grad_()
    with pytest.raises(NotImplementedError, match="HyenaLayer: decay requires a gradient, but it is a constant"):
        subject.module(subject.input())
