"""The arithmetic of docs/distributed.md."""

import runpy
from pathlib import Path

import torch

import narrowgauge.torch as ng

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "scale_out.py"))


def test_the_page_has_the_scripts_table():
    assert SCRIPT["table"]() in (ROOT / "docs" / "distributed.md").read_text()


def test_a_layer_has_the_weights_and_holds_the_bytes_that_the_plans_count():
    plan = SCRIPT["PLANS"]["Llama 3 70B"]._replace(hidden=256, ffn=896, keys=128)
    options = {"activation": "swiglu", "hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    layer = ng.TransformerLayer(256, 896, 4, 2, device="cpu", **options)
    assert plan.layer_weights == sum(param.numel() for param in layer.parameters() if param.ndim == 2)

    def saved(tokens):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None), ng.autocast():
            layer(torch.ones(tokens, 1, 256, dtype=torch.bfloat16, requires_grad=True))
        return sum(sizes)

    assert 1 <= (saved(256) - saved(128)) / 128 / plan.held_for_a_token < 1.01  # Norms and softmaxes keep statistics.
