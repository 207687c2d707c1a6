"""GroupedLinear's weight gradients, its weight cache, and weights that are kept quantized."""

import pytest
import torch
from experts_harness import COUNTS, IN, OUT, RECIPES, Loop, experts, loop_bound, tokens
from layer_harness import CURRENT, DELAYED, assert_same_bits, assert_within, step

import narrowgauge.torch as ng

QUANTIZED = {name: recipe for name, recipe in RECIPES.items() if recipe}
QUANTIZED["block-runs"] = ng.recipe.Float8BlockScaling(w_block_scaling_dim=1)


def weights(module):
    return {name: getattr(module, name) for name in module.weight_names}


@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("recipe", ["plain", "current"])
def test_main_grad(recipe, delays, device):
    module, recipe = experts(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=delays), RECIPES[recipe]
    x = tokens(module)
    once = step(experts(device), x, recipe, m_splits=COUNTS)
    module.weight3.requires_grad_(False)
    trained = {name: weight for name, weight in weights(module).items() if weight.requires_grad}
    for weight in trained.values():
        weight.main_grad = torch.full((OUT, IN), torch.nan, device=device)

    for microbatch in range(3):
        results = step(module, x, recipe, m_splits=COUNTS, is_first_microbatch=microbatch == 0)
        module.backward_dw()

    assert_same_bits(results, {name: value for name, value in once.items() if not name.startswith("weight")})
    sums = {name: weight.main_grad for name, weight in trained.items()}
    assert_within(sums, {name: 3 * once[name].double() for name in trained}, 4e-3)


def test_bad_main_grads(device):
    module = experts(device, fuse_wgrad_accumulation=True)
    with pytest.raises(ValueError, match="GroupedLinear: fuse_wgrad_accumulation is True, but a weight has no"):
        step(module, tokens(module), m_splits=COUNTS)
    for weight in weights(module).values():
        weight.main_grad = torch.zeros(OUT, IN, device=device)
    module.weight2.main_grad = module.weight2.main_grad.bfloat16()
    with pytest.raises(ValueError, match=r"GroupedLinear: main_grad\[2\] has dtype bfloat16"):
        step(module, tokens(module), m_splits=COUNTS)


def test_delayed_gradients_keep_their_own_counts(device):
    module, eager = experts(device, delay_wgrad_compute=True), experts(device)
    x, counts, expected = tokens(module), torch.tensor(COUNTS, device=device), []
    for _ in range(2):
        expected.append(step(eager, x, CURRENT, m_splits=counts))
        assert "weight0" not in step(module, x, CURRENT, m_splits=counts)
        counts.copy_(counts.flip(0))
    for results in expected:
        module.zero_grad()
        module.backward_dw()
        assert all(torch.equal(weight.grad, results[name]) for name, weight in weights(module).items())


@pytest.mark.parametrize("recipe", ["delayed", "block", "nvfp4"])
def test_weight_cache(recipe, device):
    module, recipe = experts(device), RECIPES[recipe]
    x, loop = tokens(module), Loop(module)
    outputs = []
    for first in (True, False, True):
        actual, expected = (
            step(each, x, recipe, m_splits=COUNTS, is_first_microbatch=first) for each in (module, loop)
        )
        assert_within(actual, expected, loop_bound(device))
        outputs.append(actual["output 0"][COUNTS[0] :][: COUNTS[2]].float())
        module.weight2.data *= -1 if first else 1
    assert torch.cosine_similarity(outputs[0], outputs[1]).min() > 0.9
    assert torch.cosine_similarity(outputs[0], outputs[2]).max() < 0


def kept_quantized(device, recipe, sizes=(IN, OUT)):
    with ng.quantized_model_init(recipe=recipe):
        module = ng.GroupedLinear(len(COUNTS), *sizes, params_dtype=torch.bfloat16, device=device)
    state = experts(device, sizes=sizes).state_dict()
    module.load_state_dict({name: value * (1 + int(name[-1])) for name, value in state.items()})
    assert all(isinstance(weight, ng.QuantizedTensor) for weight in weights(module).values())
    return module


def assert_agrees_with_loop(module, recipe, device):
    x = tokens(module)
    assert_within(*(step(each, x, recipe, m_splits=COUNTS) for each in (module, Loop(module))), loop_bound(device))


@pytest.mark.parametrize("columnwise", [False, True], ids=["one-way", "both-ways"])
@pytest.mark.parametrize("sizes", [(IN, OUT), (37, 21)], ids=["even", "odd"])
@pytest.mark.parametrize("recipe", QUANTIZED)
def test_quantized_weights(recipe, sizes, columnwise, device):
    module = kept_quantized(device, QUANTIZED[recipe], sizes)
    for weight in weights(module).values():
        weight.update_usage(columnwise_usage=columnwise)
    assert_agrees_with_loop(module, QUANTIZED[recipe], device)


@pytest.mark.parametrize(("stored", "recipe"), [("current", "plain"), ("block", "current"), ("nvfp4", "plain")])
def test_quantized_weights_under_another_recipe(stored, recipe, device):
    assert_agrees_with_loop(kept_quantized(device, RECIPES[stored]), RECIPES[recipe], device)


def test_quantized_and_plain_weights_together(device):
    module = kept_quantized(device, CURRENT)
    module.weight2 = torch.nn.Parameter(module.weight2.detach().dequantize())
    assert_agrees_with_loop(module, None, device)


def test_a_checkpoint_holds_each_quantized_weights_scale(device):
    module = kept_quantized(device, DELAYED)
    step(module, tokens(module), DELAYED, m_splits=COUNTS)
    scales = module.state_dict()["fp8_meta_scale_fwd"][1::3].cpu()
    largest = torch.stack([weight.detach().dequantize().abs().max() for weight in weights(module).values()])
    torch.testing.assert_close(scales, 448 / largest.float().cpu(), rtol=2**-7, atol=0)
