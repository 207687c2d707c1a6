"""Fused layers on the GPU at sizes of several tiles, against their CPU twins; and the memory that they hold."""

import pytest
import torch
from layer_harness import (
    CLIPPING,
    DELAYED,
    LLAMA,
    RECIPES,
    Subject,
    assert_within,
    bound_for,
    build,
    noise,
    quantizing,
    relative_error,
    scaling_states,
    step,
)

import narrowgauge.torch as ng

pytestmark = pytest.mark.gpu

# 400 rows, and these widths, end in a partial tile of 128.
TOKENS, WIDE, WIDER = (2, 200), 320, 464
HEADS_OF_64 = {"hidden_size": WIDE, "num_attention_heads": 5}
LAYERS = {
    "Linear": ("Linear", {"in_features": WIDE, "out_features": WIDER}),
    "LayerNormLinear": ("LayerNormLinear", {"in_features": WIDE, "out_features": WIDER}),
    "LayerNormMLP": ("LayerNormMLP", {"hidden_size": WIDE, "ffn_hidden_size": WIDER}),
    "MultiheadAttention": ("MultiheadAttention", HEADS_OF_64 | {"qkv_format": "bshd"}),
    "gpt": ("TransformerLayer", HEADS_OF_64 | {"ffn_hidden_size": WIDER, "attn_input_format": "bshd"}),
    "llama": ("TransformerLayer", LLAMA | {"hidden_size": WIDE, "ffn_hidden_size": WIDER, "kv_channels": 128}),
}


def compare_with_the_cpu(name, dtype, recipe):
    kind, options = LAYERS[name]
    modules = {device: build(kind, device, dtype, **options) for device in ("cuda", "cpu")}
    angles = ng.RotaryPositionEmbedding(128)(TOKENS[1])

    def run(device):
        keywords = {"rotary_pos_emb": angles.to(device)} if name == "llama" else {}
        return step(modules[device], noise((*TOKENS, WIDE), 1, dtype, device), recipe, **keywords)

    for _ in range({CLIPPING: 8, DELAYED: 1}.get(recipe, 0)):
        run("cuda")
    modules["cpu"].load_state_dict(modules["cuda"].state_dict())
    bound = bound_for(kind, dtype, recipe, "cuda")
    assert_within(run("cuda"), run("cpu"), bound)
    histories = [{key: history for key, (_, history) in scaling_states(module).items()} for module in modules.values()]
    for key, history in histories[1].items():
        torch.testing.assert_close(histories[0][key], history, rtol=2 * bound, atol=0)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("recipe", [*RECIPES.values(), CLIPPING], ids=[*RECIPES, "clipping"])
def test_bf16(name, recipe):
    compare_with_the_cpu(name, torch.bfloat16, recipe)


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_fp32(name):
    compare_with_the_cpu(name, torch.float32, None)


def test_tf32_is_used_only_when_pytorch_allows_it(monkeypatch):
    kind, options = LAYERS["Linear"]
    subject = Subject(kind, "cuda", **options)
    x = subject.input((*TOKENS, WIDE))
    exact = subject.check(x=x)["output 0"]
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < relative_error(subject.module(x), exact) < 2e-3


@pytest.mark.huge
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_a_large_fp8_layer_holds_no_more_than_transformer_engine_does_in_bf16(recipe):
    options = LLAMA | {"num_gqa_groups": 8, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    layer = ng.TransformerLayer(4096, 14336, 32, **options, params_dtype=torch.bfloat16, device="cuda")
    x = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    angles = ng.RotaryPositionEmbedding(128)(4096)

    before = torch.cuda.memory_allocated()
    with quantizing(RECIPES[recipe]):
        y = layer(x, rotary_pos_emb=angles)
    held = torch.cuda.memory_allocated() - before  # The output counts, since the next layer keeps it.

    assert held <= 1089 << 20, f"{held >> 20} MiB"
    y.backward(torch.randn_like(y))
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
