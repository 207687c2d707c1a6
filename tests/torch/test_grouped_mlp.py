"""GroupedMLP: against float64, and against two GroupedLinear modules around PyTorch's activation."""

import pytest
import torch
from experts_harness import COUNTS, IN, OUT, RECIPES, experts
from layer_harness import DELAYED, assert_within, build, is_one_node, noise, step

import narrowgauge.torch as ng

ROWS = sum(COUNTS)


def mlp(device, dtype, **options):
    return build("GroupedMLP", device, dtype, num_gemms=len(COUNTS), hidden_size=IN, ffn_hidden_size=OUT, **options)


def swiglu(hidden):
    gate, value = hidden.chunk(2, -1)
    return torch.nn.functional.silu(gate) * value


@pytest.mark.parametrize(("name", "activation"), [("swiglu", swiglu), ("relu", torch.relu)])
def test_matches_float64(name, activation, device):
    module, x = mlp(device, torch.float32, activation=name), noise((ROWS, IN), 1, device=device)
    leaves = {"input": x, **dict(module.named_parameters())}
    leaves = {name: leaf.detach().cpu().double().requires_grad_() for name, leaf in leaves.items()}

    def linear(rows, prefix, expert):
        return rows @ leaves[f"{prefix}_weight{expert}"].T + leaves[f"{prefix}_bias{expert}"]

    parts = enumerate(leaves["input"].split(COUNTS))
    y = torch.cat([linear(activation(linear(rows, "fc1", i)), "fc2", i) for i, rows in parts])
    y.backward(noise(y.shape, 100).double())

    expected = {"output 0": y} | {name: leaf.grad for name, leaf in leaves.items()}
    assert_within(step(module, x, m_splits=COUNTS), expected, 1e-5)
    assert is_one_node(module(x, COUNTS))


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "plain"])
def test_agrees_with_its_parts(recipe, device):
    """ReLU is exact, so both quantize the same values."""
    module = mlp(device, torch.bfloat16, activation="relu")
    parts = {"fc1_": experts(device), "fc2_": experts(device, sizes=(OUT, IN))}
    for name, parameter in module.named_parameters():
        setattr(parts[name[:4]], name[4:], parameter)

    def unfused(x, m_splits):
        return parts["fc2_"](parts["fc1_"](x, m_splits).relu(), m_splits)

    for seed in range(2):
        x = noise((ROWS, IN), seed, torch.bfloat16, device)
        expected = step(module, x, RECIPES[recipe], through=unfused, m_splits=COUNTS)
        assert_within(step(module, x, RECIPES[recipe], m_splits=COUNTS), expected, 1e-6)
    if RECIPES[recipe] is DELAYED:
        scales = torch.cat([part.fp8_meta["scaling_fwd"].scale for part in parts.values()])
        assert torch.equal(module.fp8_meta["scaling_fwd"].scale, scales)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_gated_activation_is_quantized_by_group(recipe, device):
    module, x = mlp(device, torch.bfloat16, activation="swiglu"), noise((ROWS, IN), 1, torch.bfloat16, device)
    assert_within(step(module, x, RECIPES[recipe], m_splits=COUNTS), step(module, x, m_splits=COUNTS), 0.12)


def test_refusals(device):
    with pytest.raises(ValueError, match="GroupedMLP: activation is 'tanh'"):
        mlp(device, torch.float32, activation="tanh")
    recipe = ng.recipe.CustomRecipe(qfactory=lambda role: None if "weight" in role else ng.NVFP4Quantizer())
    with pytest.raises(NotImplementedError, match="GroupedMLP: the CustomRecipe has"):
        step(mlp(device, torch.float32), noise((ROWS, IN), 1, device=device), recipe, m_splits=COUNTS)
