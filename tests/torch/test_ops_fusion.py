"""What a Sequential fuses: it costs no more than the module of the same shape, and gives its bits."""

import pytest
import torch
from layer_harness import (
    DELAYED,
    FFN,
    HIDDEN,
    SHAPE,
    assert_same_bits,
    assert_within,
    build,
    is_one_node,
    noise,
    quantizing,
    scaling_states,
    step,
)
from ops_harness import EVERY_RECIPE, planned_steps, sequential

import narrowgauge.torch as ng
from narrowgauge.recipe import NVFP4BlockScaling
from narrowgauge.torch import ops

BF16 = torch.bfloat16
RECIPES = EVERY_RECIPE | {"nvfp4": NVFP4BlockScaling()}
STYLES = {"gpt": {}, "llama": {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}}


def twins(style, device, dtype=BF16):
    """A LayerNormMLP, and operations that hold its parameters, put together as Megatron does."""
    module = build("LayerNormMLP", device, dtype, **STYLES[style])
    model = ops.Sequential(getattr(ops, module.normalization)(HIDDEN, device="meta"))
    model[0].weight, model[0].bias = module.layer_norm_weight, module.layer_norm_bias
    for weight, bias in ((module.fc1_weight, module.fc1_bias), (module.fc2_weight, module.fc2_bias)):
        model.append(ops.BasicLinear(weight.size(1), weight.size(0), device="meta", userbuffers_options=None))
        model[-1].weight = weight
        if weight is module.fc2_weight:
            model.append(ops.AllReduce(None))
        if bias.numel():
            model.append(ops.Bias(bias.numel(), device="meta"))
            model[-1].bias = bias
        if weight is module.fc1_weight:
            model.append(ops.GELU() if style == "gpt" else ops.SwiGLU())
    return module, model


def sorted_scales(module, way):
    return torch.cat([scale for (_, found), (scale, _) in scaling_states(module).items() if found == way])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_mlp_plans_the_steps_of_layernorm_mlp_and_gives_its_bits(style, recipe, device, monkeypatch):
    module, model = twins(style, device)
    x, recipe = noise(SHAPE, 1, BF16, device), RECIPES[recipe]
    assert planned_steps(model, x, recipe, monkeypatch) == planned_steps(module, x, recipe, monkeypatch)
    results = []
    for through in (model, module):
        torch.manual_seed(3)
        results.append(step(module, x, recipe, through=through))
    assert_same_bits(*results)
    for way in ("fwd", "bwd") if recipe is DELAYED else ():
        assert torch.equal(sorted_scales(model, way), sorted_scales(module, way))


def test_an_mlp_under_torch_autocast_gives_the_same_bits(device):
    module, model = twins("gpt", device, torch.float32)
    x = noise(SHAPE, 1, device=device)
    assert_same_bits(*(step(module, x, DELAYED, through=through, autocast=BF16) for through in (model, module)))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("recipe", ["plain", "delayed", "current", "block"])
def test_an_mlp_launches_no_more_kernels_than_layernorm_mlp(style, recipe):
    x = noise(SHAPE, 1, BF16, "cuda").requires_grad_()

    def launches(module):
        step(module, x, RECIPES[recipe])
        module.zero_grad()
        x.grad = None
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            with quantizing(RECIPES[recipe]):
                y = module(x)
            y.backward(x.detach())
            torch.cuda.synchronize()
        return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]

    theirs, ours = map(launches, twins(style, "cuda"))
    assert 8 <= len(ours) <= len(theirs), (ours, theirs)


def mlp():
    return [ops.RMSNorm(HIDDEN), ops.Linear(HIDDEN, FFN), ops.GELU(), ops.Linear(FFN, HIDDEN)]


class Residual(torch.nn.Module):
    def __init__(self, body, add):
        super().__init__()
        self.body, self.add = body, add

    def forward(self, x):
        return self.add(*self.body(x)) if self.add else self.body(x, x)


@pytest.mark.parametrize("how", ["one Sequential", "two"])
def test_a_residual_costs_no_step(how, device, monkeypatch):
    *first, last = mlp()
    if how == "two":
        plain = torch.nn.Sequential(ops.Sequential(*first), ops.Sequential(last))
        residual = Residual(ops.Sequential(ops.MakeExtraOutput(), *first), ops.Sequential(last, ops.AddExtraInput()))
    else:
        plain, residual = (
            ops.Sequential(*first, last),
            Residual(ops.Sequential(*first, last, ops.AddExtraInput()), None),
        )
    x = noise(SHAPE, 1, BF16, device)
    steps = [planned_steps(model.to(device, BF16), x, None, monkeypatch) for model in (residual, plain)]
    assert steps[0] == steps[1]


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_elementwise_operations_are_computed_by_the_kernel_that_quantizes(recipe, device, monkeypatch):
    before = ops.Bias(2 * HIDDEN), ops.SwiGLU(), ops.Dropout(0.1), ops.ConstantScale(2), ops.Quantize()
    after = ops.ConstantScale(2), ops.ReLU(), ops.Dropout(0.1)
    bare = sequential(ops.BasicLinear(HIDDEN, FFN), device=device, dtype=BF16)
    model = sequential(*before, bare[0], *after, device=device, dtype=BF16)
    model[0].requires_grad_(False)
    x = noise((48, 2 * HIDDEN), 1, BF16, device)
    ours = planned_steps(model, x, RECIPES[recipe], monkeypatch)
    theirs = planned_steps(bare, x[:, :HIDDEN], RECIPES[recipe], monkeypatch)
    # One more kernel writes the result, and one the gradient of the input. The forward scales' update is a pass too.
    assert [a - b for a, b in zip(ours, theirs, strict=True)] == ([1, 0, 1] if recipe == "delayed" else [1, 1])


def test_the_norm_modules_fuse_too(device):
    model = ops.Sequential(ng.LayerNorm(HIDDEN), ops.Linear(HIDDEN, FFN), ng.RMSNorm(FFN, sm_margin=8)).to(device)
    assert is_one_node(model(noise(SHAPE, 1, device=device).requires_grad_()))


@pytest.mark.parametrize("child", ["0", "1", "1.basic_ops.1", "2"])
@pytest.mark.parametrize("hook", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
def test_hooks_fire_and_fusion_returns_without_them(child, hook, device):
    model, fired = sequential(*mlp(), device=device), []
    x = noise(SHAPE, 1, device=device)
    fused = step(model, x)
    handle = getattr(model.get_submodule(child), f"register_{hook}")(lambda module, *_: fired.append(module))
    assert_within(step(model, x), fused, 1e-5)
    assert fired == [model.get_submodule(child)]
    handle.remove()
    assert is_one_node(model(x.requires_grad_()))


def test_a_hook_or_a_subclass_may_change_a_result(device):
    class Doubled(ops.GELU):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = sequential(*mlp(), device=device), noise(SHAPE, 1, device=device)
    expected = (model[:3] + ops.Sequential(ops.ConstantScale(2), model[3]))(x)
    model[2].register_forward_hook(lambda _, __, y: 2 * y)
    torch.testing.assert_close(model(x), expected)
    model[2] = Doubled()
    torch.testing.assert_close(model(x), expected)


def test_each_run_is_described_once(device, monkeypatch):
    model = sequential(*mlp()[:2], torch.nn.Tanh(), *mlp()[2:], device=device)
    x = noise(SHAPE, 1, device=device)
    for _ in range(2):
        expected = step(model, x)
    monkeypatch.setattr(ops.Sequential, "_describe_pass", None)
    assert_same_bits(step(model, x), expected)


def test_changes_between_calls_are_seen(device):
    model, x = ops.Sequential(ops.ConstantScale(2), ops.ConstantScale(3)), torch.ones(1, 8, device=device)
    seen = [model(x)[0, 0].item()]
    model[0].scale = 5
    seen.append(model(x)[0, 0].item())
    model._modules["1"] = model[0]
    seen.append(model(x)[0, 0].item())
    model.insert(0, ops.SReLU())
    seen.append(model(2 * x)[0, 0].item())
    assert seen == [6, 15, 25, 100]
