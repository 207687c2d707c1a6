"""Any shape and any strides."""

import pytest
import torch
from layer_harness import ATTENTION_KINDS, DELAYED, HIDDEN, KINDS, PRODUCT_KINDS, RECIPES, Subject, noise, step


def sized(kind, features, width):
    if kind in KINDS[:2]:
        return {"normalized_shape": features}
    if kind in PRODUCT_KINDS[:2]:
        return {"in_features": features, "out_features": width}
    return {"hidden_size": features, "ffn_hidden_size": width}


PAIRS = [(kind, recipe) for kind in KINDS[:5] for recipe in RECIPES if kind in PRODUCT_KINDS or recipe == "plain"]


@pytest.mark.parametrize(("kind", "recipe"), PAIRS)
@pytest.mark.parametrize("leading", [(), (1,), (50,), (129,), (2, 1, 3, 5), (0,), (3, 0)], ids=str)
def test_any_number_of_rows(kind, recipe, leading, device):
    subject = Subject(kind, device, torch.bfloat16)
    subject.check_steps(RECIPES[recipe], subject.input((*leading, HIDDEN)))


@pytest.mark.parametrize(("kind", "recipe"), PAIRS)
@pytest.mark.parametrize(("features", "width"), [(712, 40), (37, 131)])
def test_any_number_of_features(kind, recipe, features, width, device):
    subject = Subject(kind, device, torch.bfloat16, **sized(kind, features, width))
    subject.check_steps(RECIPES[recipe], subject.input((50, features)))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("features", "width"), [(1, 37), (37, 1), (0, 37), (37, 0)])
def test_linear_with_one_feature_or_none(recipe, features, width, device):
    subject = Subject("Linear", device, torch.bfloat16, in_features=features, out_features=width)
    subject.check_steps(RECIPES[recipe], subject.input((50, features)))


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize("recipe", ["plain", "delayed"])
@pytest.mark.parametrize("tokens", [(1, 50), (25, 2), (0, 2), (2, 0)], ids=str)
def test_attention_layers_take_any_number_of_tokens(kind, recipe, tokens, device):
    subject = Subject(kind, device, fuse_qkv_params=True)
    subject.check_steps(RECIPES[recipe], subject.input((*tokens, HIDDEN)))


@pytest.mark.parametrize("recipe", ["plain", "delayed"])
def test_a_layer_of_odd_sizes(recipe, device):
    options = {"hidden_size": 37, "ffn_hidden_size": 53, "num_attention_heads": 3, "kv_channels": 10}
    subject = Subject("TransformerLayer", device, activation="swiglu", **options)
    subject.check_steps(
        RECIPES[recipe], subject.input((25, 2, 37)), rotary_pos_emb=noise((25, 1, 1, 6), 3, device=device)
    )


def _within(x, padding, select):
    """`x` as part of a larger tensor, whose other elements would ruin any result or scale that they reached."""
    view = select(x.new_full((*x.shape[:-1], x.shape[-1] + padding), 1e4))
    return view.copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "column-major": lambda x: x.movedim(-1, 0).contiguous().movedim(0, -1),
    "sliced": lambda x: _within(x, 16, lambda wide: wide[..., :-16]),
    "unaligned rows": lambda x: _within(x, 3, lambda wide: wide[..., 1:-2]),
    "unaligned start": lambda x: _within(x.flatten(), 1, lambda wide: wide[1:]).view(x.shape),
    "stepped": lambda x: _within(x, x.shape[-1], lambda wide: wide[..., ::2]),
    "broadcast": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize(("kind", "recipe"), [*PAIRS, ("TransformerLayer", "plain"), ("MultiheadAttention", "plain")])
def test_strided_inputs_and_gradients(kind, recipe, device):
    """One module takes them all in turn, so a plan for one layout must never serve another."""
    subject = Subject(kind, device, torch.bfloat16)
    gradient = subject.input(subject.check(RECIPES[recipe])["output 0"].shape, seed=2)
    for lay_out in LAYOUTS.values():
        subject.check(RECIPES[recipe], lay_out(subject.input()), gradient=lay_out(gradient))


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_a_sum(kind, device):
    subject = Subject(kind, device)
    shape = subject.module(subject.input()).shape
    subject.check(gradient=torch.ones((), device=device).expand(shape))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layout", ["column-major", "sliced", "unaligned start", "stepped"])
def test_strided_parameters(recipe, layout, device):
    subject = Subject("LayerNormLinear", device, torch.bfloat16)
    subject.check(RECIPES[recipe])
    for parameter in subject.module.parameters():
        parameter.data = LAYOUTS[layout](parameter.data)
    subject.check(RECIPES[recipe])


def test_padding_never_moves_a_scale(device):
    """A row of padding would normalize to the bias, which here is larger than any real value."""
    subject = Subject("LayerNormLinear", device, torch.bfloat16, in_features=37, out_features=131)
    subject.module.layer_norm_weight.data.fill_(1)
    subject.module.layer_norm_bias.data.zero_()[0] = -6
    x = subject.input((50, 37))
    x[:, 0] = 100  # Its normalized value is near 6.
    step(subject.module, x, DELAYED)
    assert 0 < subject.module.fp8_meta["scaling_fwd"].amax_history[:, 0].max() < 1


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_and_incoming_gradients_are_left_unchanged(kind, device):
    subject = Subject(kind, device, torch.bfloat16)
    x = subject.input()
    gradient = subject.input(subject.module(x).shape, seed=2)
    step(subject.module, x, DELAYED, gradient=gradient)
    assert torch.equal(x, subject.input())
    assert torch.equal(gradient, subject.input(gradient.shape, seed=2))
