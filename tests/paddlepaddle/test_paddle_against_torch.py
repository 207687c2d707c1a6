"""With the same weights and inputs, the layers give the bits that they give under PyTorch."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from paddle_harness import ON_ONE_WORKER, RECIPES, array, assert_same, leaf, ng, paddle, quantizing, random, randomize

import narrowgauge.torch as ng_torch

pytestmark = ON_ONE_WORKER

BATCH, LENGTH, HIDDEN = 2, 12, 32
LLAMA = {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu"}
PADDING = (np.arange(LENGTH) >= np.array([[LENGTH], [7]])).reshape(BATCH, 1, 1, LENGTH)


@pytest.fixture(autouse=True)
def _one_key_for_both(monkeypatch):
    """Dropout and stochastic rounding draw their keys from each framework's generator."""
    monkeypatch.setattr(torch, "randint", lambda *_, **__: torch.tensor([5, 9]))
    key = paddle.to_tensor([5, 9])
    monkeypatch.setattr("paddle._C_ops.randint", lambda *_: key)


def twins(dtype="float32", **options):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0} | options
    ours = randomize(ng.TransformerLayer(HIDDEN, 48, 4, params_dtype=dtype, **options))
    layout = {"attn_input_format": "bshd", "fuse_qkv_params": True, "qkv_weight_interleaved": False}
    if options.get("layer_type") == "decoder":
        layout["enc_dec_attn_mask_type"] = "padding"
    theirs = ng_torch.TransformerLayer(
        HIDDEN, 48, 4, params_dtype=getattr(torch, dtype), device="cpu", **layout, **options
    )
    theirs.load_state_dict({torch_name(name): torch.tensor(array(value)) for name, value in ours.named_parameters()})
    return ours, theirs


def torch_name(name):
    return name.replace("ln_", "layer_norm_")


def compare(ours, theirs, chosen, our_arguments=None, their_arguments=None, steps=1):
    dtype = next(theirs.parameters()).dtype
    name = str(dtype).removeprefix("torch.")
    for index in range(steps):
        values, upstream = (random(BATCH, LENGTH, HIDDEN, seed=seed) * (1 + index) for seed in (index, 9))
        x, their_x = leaf(values, name), torch.tensor(values, dtype=dtype, requires_grad=True)
        with quantizing(chosen):
            y = ours(x, **our_arguments or {})
        y.backward(paddle.to_tensor(upstream).astype(name))
        with ng_torch.autocast(enabled=chosen is not None, recipe=chosen):
            their_y = theirs(their_x, **their_arguments or {})
        their_y.backward(torch.tensor(upstream, dtype=dtype))

        expected = {"y": their_y, "x": their_x.grad} | {name: value.grad for name, value in theirs.named_parameters()}
        expected |= {name: value for name, value in theirs.state_dict().items() if "fp8_meta" in name}
        found = {"y": y, "x": x.grad} | {torch_name(name): value.grad for name, value in ours.named_parameters()}
        found |= {name: value for name, value in ours.state_dict().items() if "fp8_meta" in name and name in expected}
        assert_same(
            {name: array(value) for name, value in found.items()},
            {name: value.detach().float().numpy() for name, value in expected.items()},
        )
        ours.clear_gradients(set_to_zero=False)
        theirs.zero_grad()


def rope_arguments():
    tables = ng.RotaryPositionEmbedding(8, LENGTH)(LENGTH)
    angles = torch.tensor(tables[0]._made_from[0].numpy())
    torch.testing.assert_close(angles, ng_torch.RotaryPositionEmbedding(8).cpu()(LENGTH).flatten(1))
    return {"rotary_pos_emb": tables}, {"rotary_pos_emb": angles}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_llama_layer_under_each_recipe(name, dtype):
    compare(*twins(dtype, **LLAMA), RECIPES[name], *rope_arguments(), steps=3)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_dropout": 0.3, "attention_dropout": 0.2},
        {"zero_centered_gamma": True, "activation": "geglu", "self_attn_mask_type": "no_mask"},
        {"apply_residual_connection_post_layernorm": True},
        {"output_layernorm": True, "normalization": "RMSNorm"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options):
    compare(*twins("float16", **options), RECIPES["delayed"], steps=2)


def test_padding_and_a_bias():
    arguments = {"attention_mask": PADDING, "core_attention_bias": random(1, 4, LENGTH, LENGTH)}
    kind = {"core_attention_bias_type": "post_scale_bias"}
    converted = [
        {name: to(value) for name, value in arguments.items()} | kind for to in (paddle.to_tensor, torch.tensor)
    ]
    compare(*twins(self_attn_mask_type="padding"), None, *converted)


def test_a_decoder():
    encoded = random(BATCH, LENGTH, HIDDEN, seed=3)
    ours = {"encoder_output": leaf(encoded), "enc_dec_attn_mask": paddle.to_tensor(PADDING)}
    theirs = {
        "encoder_output": torch.tensor(encoded, requires_grad=True),
        "enc_dec_attn_mask": (None, torch.tensor(PADDING)),
    }
    compare(*twins(layer_type="decoder"), RECIPES["current"], ours, theirs)
    np.testing.assert_array_equal(array(ours["encoder_output"].grad), theirs["encoder_output"].grad)


def test_the_genome_example_follows_pytorchs_losses(monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "examples" / "genome"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "10", "--held-out-batches", "2"])
    losses = []
    for name in ("with_paddle.py", "with_torch.py"):
        runpy.run_path(str(folder / name), run_name="__main__")
        losses.append([float(bits) for bits in re.findall(r"(\S+) bits a base", capsys.readouterr().out)])
    assert len(losses[0]) == 11
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    assert losses[0][-1] < losses[0][0] - 0.02
