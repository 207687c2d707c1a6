"""`fp8_output` and `fp8_grad`: the results of a call without them, rounded by references in NumPy."""

import copy

import pytest
import torch
from layer_harness import noise
from quantized_harness import RECIPES, assert_holds, rounded
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling, Format
from narrowgauge.torch.tensor import Float8Tensor, QuantizedTensor
from support import blocks, fp8

BOTH = {"fp8_output": True, "fp8_grad": True}
BLOCKS = {"current": None, "block": blocks.RUNS, "mxfp8": blocks.MX, "nvfp4": blocks.FP4}
DELAYED = DelayedScaling(amax_history_len=3, amax_compute_algo="most_recent")


def step(function, recipe, device, seed=1, **options):
    """The output, and the input's gradient."""
    x = (seed * noise((2, 16, 32), seed, device=device)).requires_grad_()
    with ng.autocast(recipe=recipe):
        y = function(x, **options)
    y.backward(noise(y.shape, 9, device=device))
    return y.detach(), x.grad


def twins(kind, device):
    module = getattr(ng, kind)(32, 64, device=device)
    return module, copy.deepcopy(module)


def assert_codes(actual, values, scale, dtype):
    assert isinstance(actual, Float8Tensor)
    assert torch.equal(actual._data.cpu().view(torch.uint8), fp8.encode(values.cpu(), scale, dtype).view(torch.uint8))
    assert actual._scale_inv.item() == pytest.approx(1 / scale, rel=1e-6)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear"])
def test_delayed_scaling_uses_and_updates_the_results_slots(kind, device):
    module, plain = twins(kind, device)
    scales = [1.0, 1.0]
    for seed in (1, 2, 3):
        results = step(module, DELAYED, device, seed, **BOTH), step(plain, DELAYED, device, seed)
        for way, (actual, values, dtype) in enumerate(zip(*results, fp8.FORMATS, strict=True)):
            assert_codes(actual, values, scales[way], dtype)
            scales[way] = fp8.current_scale(fp8.amax_of(values.cpu()), dtype)
        assert [module.fp8_meta["scaling_fwd"].scale[2], module.fp8_meta["scaling_bwd"].scale[1]] == scales
    assert torch.equal(module.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("kind", list(BLOCKS))
def test_other_recipes(kind, device):
    module = ng.Linear(32, 64, device=device)
    recipe = Float8CurrentScaling(fp8_format=Format.E4M3) if kind == "current" else RECIPES[kind]
    for actual, values in zip(step(module, recipe, device, **BOTH), step(module, recipe, device), strict=True):
        assert isinstance(actual, QuantizedTensor)
        assert_holds(actual, rounded(values, BLOCKS[kind]))


def test_a_custom_recipe_has_a_role_for_each(device):
    module, roles = ng.Linear(32, 64, device=device), []

    def factory(role):
        roles.append(role)
        return {"linear_output": ng.MXFP8Quantizer(fp8.E4M3), "linear_grad_input": ng.NVFP4Quantizer()}.get(role)

    recipe, nothing = CustomRecipe(factory), CustomRecipe(lambda role: None)
    for _ in range(2):
        results = step(module, recipe, device, **BOTH)
    plain = step(module, nothing, device, **BOTH)
    for actual, values, kind in zip(results, plain, (blocks.MX, blocks.FP4), strict=True):
        assert not isinstance(values, QuantizedTensor)
        assert_holds(actual, rounded(values, kind))
    assert len(roles) == len({*roles}) == 5


def test_each_option_acts_alone_and_other_results_stay_plain(device):
    module = ng.LayerNormLinear(32, 64, return_bias=True, return_layernorm_output=True, device=device)
    for output in (True, False):
        x = noise((16, 32), 1, device=device).requires_grad_()
        with ng.autocast(recipe=DELAYED):
            results = module(x, None, output, not output)
        results[0].sum().backward()
        assert [isinstance(each, QuantizedTensor) for each in (*results, x.grad)] == [output, False, False, not output]


def test_a_write_does_not_clip_or_touch_the_state(device):
    module = ng.Linear(32, 64, device=device)
    _, gradient = step(module, DELAYED, device, **BOTH)
    expected, history = gradient.dequantize() * 1e6, module.fp8_meta["scaling_bwd"].amax_history.clone()
    torch.testing.assert_close(gradient.mul_(1e6).dequantize(), expected, rtol=2**-3, atol=0)
    assert torch.equal(module.fp8_meta["scaling_bwd"].amax_history, history)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_nothing(reentrant, device):
    module, plain = twins("Linear", device)

    def recomputed(x):
        return checkpoint(lambda x: module(x, **BOTH).square(), x, use_reentrant=reentrant)

    for seed in (1, 2):
        results = (
            step(recomputed, DELAYED, device, seed),
            step(lambda x: plain(x, **BOTH).square(), DELAYED, device, seed),
        )
        assert all(torch.equal(actual, expected) for actual, expected in zip(*results, strict=True))
    for way in ("scaling_fwd", "scaling_bwd"):
        assert torch.equal(module.fp8_meta[way].amax_history, plain.fp8_meta[way].amax_history)


def test_graphs_return_codes_that_the_next_replay_leaves_alone(device):
    module, plain = twins("LayerNormLinear", device)
    sample = noise((2, 16, 32), 7, device=device).requires_grad_()
    ng.make_graphed_callables(module, (sample,), sample_kwargs=BOTH, enabled=True, recipe=DELAYED)
    steps = [(step(module, DELAYED, device, seed, **BOTH), step(plain, DELAYED, device, seed)) for seed in (1, 2, 3)]
    scales = [1.0, 1.0]  # The warm-up has left no trace.
    for results in steps:
        for way, (actual, values, dtype) in enumerate(zip(*results, fp8.FORMATS, strict=True)):
            assert_codes(actual, values, scales[way], dtype)
            scales[way] = fp8.current_scale(fp8.amax_of(values.cpu()), dtype)
    assert [module.fp8_meta["scaling_fwd"].scale[2], module.fp8_meta["scaling_bwd"].scale[1]] == scales


def test_a_graphed_function_returns_blocks_and_a_view_of_them_among_plain_tensors(device):
    def function(x):
        codes = ng.MXFP8Quantizer(torch.float8_e4m3fn)(x)
        return 2 * x, codes, codes[1], 3 * x

    graphed = ng.make_graphed_callables(function, (noise((32, 64), 7, device=device).requires_grad_(),))
    for seed in (1, 2):
        x = noise((32, 64), seed, device=device).requires_grad_()
        twice, codes, row, thrice = graphed(x)
        assert isinstance(codes, ng.MXFP8Tensor)
        wanted = rounded(x, blocks.MX).float()
        assert torch.equal(codes.dequantize().cpu(), wanted)
        assert torch.equal(row.dequantize().cpu(), wanted[1])
        assert torch.equal(torch.stack([twice, thrice]), torch.stack([2 * x, 3 * x]))
        (twice.sum() + codes.sum() + row.sum() + thrice.sum()).backward()
        assert torch.equal(x.grad.cpu(), 6.0 + (torch.arange(32) == 1)[:, None].expand(32, 64))


def test_the_compiler_leaves_the_call_out(device):
    module, plain = twins("Linear", device)
    compiled = torch.compile(lambda x: module(x, **BOTH), backend="eager")
    for actual, values, dtype in zip(
        step(compiled, DELAYED, device), step(plain, DELAYED, device), fp8.FORMATS, strict=True
    ):
        assert_codes(actual, values, 1.0, dtype)


@pytest.mark.parametrize("name", list(BOTH))
def test_refusals(name, device):
    module, x = ng.Linear(32, 64, device=device), noise((16, 32), 1, device=device)
    with pytest.raises(ValueError, match=f"^Linear: {name} is True, but the layer is not quantized"):
        module(x, **{name: True})
    with pytest.raises(ValueError, match=f"^Linear: {name} is 'yes'"):
        step(module, DELAYED, device, **{name: "yes"})
