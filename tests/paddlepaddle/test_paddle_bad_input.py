"""Bad input is named, in the words that it gets under PyTorch."""

import importlib
import sys

import numpy as np
import pytest
import torch
from paddle_harness import DELAYED, ON_ONE_WORKER, leaf, ng, paddle, quantizing, random

import narrowgauge.torch as ng_torch
from narrowgauge import recipe

pytestmark = ON_ONE_WORKER

X = random(2, 6, 16)


def transformer(front, **options):
    layout = {"attn_input_format": "bshd"} if front is ng_torch else {}
    return front.TransformerLayer(16, 24, 4, **layout, **options)


# Each takes a front end, and a function that makes one of its tensors.
SHARED = {
    "negative size": lambda front, to: front.Linear(-1, 4),
    "parallel mode": lambda front, to: front.Linear(4, 4, parallel_mode="diagonal"),
    "activation": lambda front, to: transformer(front, activation="tanh"),
    "normalization": lambda front, to: transformer(front, normalization="BatchNorm"),
    "groups": lambda front, to: transformer(front, num_gqa_groups=3),
    "dropout": lambda front, to: transformer(front, attention_dropout=2),
    "epsilon": lambda front, to: transformer(front, layernorm_epsilon=-1),
    "layer type": lambda front, to: transformer(front, layer_type="both"),
    "width": lambda front, to: front.Linear(8, 4)(to(X)),
    "norm's width": lambda front, to: front.RMSNorm(8)(to(X)),
    "dtype": lambda front, to: front.Linear(16, 4)(to(X.astype(np.float16))),
    "float64": lambda front, to: front.LayerNormMLP(16, 4)(to(X.astype(np.float64))),
    "rank": lambda front, to: transformer(front)(to(X[None])),
    "no encoder output": lambda front, to: transformer(front, layer_type="decoder")(to(X)),
    "needless encoder output": lambda front, to: transformer(front)(to(X), encoder_output=to(X)),
    "needless bias": lambda front, to: transformer(front)(to(X), core_attention_bias=to(X)),
    "needless mask": lambda front, to: transformer(front)(to(X), to(np.zeros((2, 1, 6, 6), bool))),
    "no mask": lambda front, to: transformer(front, self_attn_mask_type="arbitrary")(to(X)),
    "short padding": lambda front, to: transformer(front, self_attn_mask_type="padding")(
        to(X), to(np.zeros((2, 1, 1, 5), bool))
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_the_words_are_pytorchs(name):
    with pytest.raises(ValueError, match=": ") as expected, torch.device("cpu"):
        SHARED[name](ng_torch, torch.tensor)
    with pytest.raises(ValueError, match=": ") as found:
        SHARED[name](ng, paddle.to_tensor)
    assert str(found.value) == str(expected.value)


def lazy_layer():
    with paddle.LazyGuard():
        return ng.Linear(16, 4)


def with_recipe(chosen):
    with quantizing(chosen):
        ng.Linear(16, 4)(leaf(X))


def rotated(*tables):
    transformer(ng)(leaf(X), rotary_pos_emb=tables)


def changed_before_backward():
    x = paddle.to_tensor(X)
    y = ng.LayerNorm(16)(x)
    x.scale_(2)
    y.backward()


def second_derivative():
    x = leaf(X)
    paddle.grad(ng.RMSNorm(16)(x), x, create_graph=True)


def second_backward():
    loss = ng.Linear(16, 4)(leaf(X)).sum()
    loss.backward(retain_graph=True)
    loss.backward()


OWN = [
    (lambda: ng.Linear(16, 4)(X), TypeError, "Linear: the input is of type ndarray. Pass a paddle.Tensor"),
    (lambda: transformer(ng)(torch.tensor(X)), TypeError, "TransformerLayer: the input is of type Tensor. Pass a pad"),
    (lambda: ng.Linear(16, 4)(paddle.to_tensor(X).to_sparse_coo(3)), ValueError, "Linear: the input is sparse"),
    (lambda: lazy_layer()(leaf(X)), ValueError, "Linear: weight has no memory"),
    (lambda: ng.Linear(4, 4, backend="cudnn"), ValueError, "Linear: backend is 'cudnn'. Pass"),
    (lambda: ng.Linear(4, 4, False), ValueError, "Linear: weight_attr is False"),
    (lambda: ng.Linear(4, 4, gather_output=True), ValueError, "gather_output is True, but parallel_mode is None"),
    (lambda: ng.Linear(4, 4, tp_group=2), TypeError, "Linear: tp_group is 2. Pass a group"),
    (lambda: ng.Linear(16, 4, fuse_wgrad_accumulation=True)(leaf(X)), ValueError, r"Set weight.main_grad .* \[4, 16\]"),
    (lambda: transformer(ng, params_dtype="float64"), ValueError, "TransformerLayer: params_dtype is 'float64'"),
    (
        lambda: ng.TransformerLayer(18, 8, 4),
        ValueError,
        "TransformerLayer: hidden_size is 18. Pass a multiple of the 4",
    ),
    (lambda: transformer(ng, self_attn_mask_type="future"), ValueError, "self_attn_mask_type is 'future'"),
    (lambda: transformer(ng)(leaf(X[0])), ValueError, r"shape \[6, 16\] and max_sequence_length is None"),
    (
        lambda: transformer(ng, self_attn_mask_type="padding")(leaf(X), leaf(X)),
        ValueError,
        "attention_mask has dtype paddle.float32. Pass a bool",
    ),
    (lambda: ng.DotProductAttention(4, 8, 2, tp_size=4), ValueError, "num_gqa_groups is 2. Pass a multiple of the 4"),
    (lambda: ng.RotaryPositionEmbedding(4, 6)(7), ValueError, "max_seq_len is 7, but max_position_embeddings is 6"),
    (lambda: ng.RotaryPositionEmbedding(5, 6), ValueError, "dim is 5, but channels rotate in pairs"),
    (lambda: rotated(leaf(X)), ValueError, r"rotary_pos_emb is a sequence of 1. Pass a \(cos, sin\) pair"),
    (lambda: rotated(leaf(X), leaf(X)), ValueError, r"rotary_pos_emb has shapes \[2, 6, 16\]"),
    (lambda: rotated(*[paddle.ones([6, 4])] * 2), ValueError, "squares do not sum to 1"),
    (lambda: rotated(*ng.RotaryPositionEmbedding(4, 6)(5)), ValueError, "TransformerLayer: .*5"),
    (lambda: ng.FusedScaleMaskSoftmax("causal", lambda x, _: x), NotImplementedError, "mask_func is .* pass None"),
    (lambda: ng.fp8_autocast(DELAYED).__enter__(), TypeError, "Pass it by name, as fp8_recipe="),
    (lambda: with_recipe("delayed"), TypeError, "fp8_autocast: fp8_recipe is 'delayed'"),
    (lambda: with_recipe(recipe.CustomRecipe(lambda _: 8)), TypeError, r"qfactory\('linear_input'\) returned 8"),
    (lambda: with_recipe(recipe.CustomRecipe(lambda _: len)), ValueError, "quantizer of 'linear_input' returned 12"),
    (lambda: ng.recompute(None), TypeError, "recompute: function is None"),
    (lambda: ng.recompute(abs, leaf(X), offload_indices=[1]), ValueError, r"offload_indices is \[1\]. .* from \[0\]"),
    # Paddle wraps what is raised in backward.
    (changed_before_backward, OSError, "LayerNorm: a tensor .* was changed in place"),
    (second_derivative, OSError, "RMSNorm: create_graph is True"),
    (second_backward, OSError, "Linear: backward is passing through one call of it a second time"),
]


@pytest.mark.parametrize(("misuse", "error", "message"), OWN)
def test_paddles_own_misuses(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_without_paddle_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, "narrowgauge.paddle", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'narrowgauge\[paddle\]'"):
        importlib.import_module("narrowgauge.paddle")
