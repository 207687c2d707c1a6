"""peft's LoRA on our layers."""

import copy

import pytest
import torch
import transformer_engine.pytorch as te
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.te import TeLinear
from transformer_engine.common.recipe import DelayedScaling

LAYERS = {"Linear": (32, 48), "LayerNormLinear": (32, 48), "LayerNormMLP": (32, 64)}


@pytest.mark.parametrize("name", LAYERS)
def test_an_adapter_adds_its_product(name, device, passes):
    base, x = getattr(te, name)(*LAYERS[name], device=device), torch.randn(8, 32, device=device)
    plain = base(x).detach()
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["0"], init_lora_weights=False)
    model = get_peft_model(torch.nn.Sequential(base), config)
    adapted = model.base_model.model[0]
    assert isinstance(adapted, TeLinear)
    down, up = (each["default"].weight.double() for each in (adapted.lora_A, adapted.lora_B))
    torch.testing.assert_close(model(x), (plain + 2 * x.double() @ down.T @ up.T).float())
    assert passes.forward(name) == [None, None]


def test_adapters_inside_a_transformer_layer_train_in_fp8_and_are_saved(device, passes, tmp_path):
    layer = te.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True, device=device)
    base = torch.nn.Sequential(layer)
    untouched, x = copy.deepcopy(base), torch.randn(16, 2, 32, device=device)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["layernorm_qkv"]))
    torch.testing.assert_close(model(x), plain := untouched(x).detach())

    passes.clear()
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03), []
    for _ in range(30):
        with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
            loss = (model(x) - plain - 0.1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert passes.forward("LayerNormLinear") == passes.forward("LayerNormMLP") == ["delayed"] * 30
    assert passes.backward("DotProductAttention") == 30
    with model.disable_adapter():
        torch.testing.assert_close(model(x), plain)

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(PeftModel.from_pretrained(untouched, tmp_path)(x), model(x))
