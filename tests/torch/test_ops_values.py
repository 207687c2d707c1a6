"""Fusible operations, alone and in runs, against float64."""

import pytest
import torch
from layer_harness import CURRENT, assert_same_bits, assert_within, noise, quantizing, relative_error
from layer_reference import E4M3, activate, fake_quantize, scale_for
from ops_harness import EVERY_RECIPE, check, hook_all, run, sequential

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import ops

BF16 = torch.bfloat16
SHAPE = (5, 3, 48)
WITHOUT_OPTIONS = [
    *(ops.GELU, ops.GEGLU, ops.QGELU, ops.QGEGLU, ops.ReLU, ops.ReGLU, ops.SReLU, ops.SReGLU, ops.SiLU, ops.SwiGLU),
    *(ops.ClampedSwiGLU, ops.Identity, ops.AllGather, ops.AllReduce, ops.ReduceScatter, ops.MakeExtraOutput),
]
ALONE = {kind.__name__: kind for kind in WITHOUT_OPTIONS} | {
    "clamped": lambda: ops.ClampedSwiGLU(limit=0.5, alpha=2.0),
    "BasicLinear": lambda: ops.BasicLinear(48, 20),
    "Linear": lambda: ops.Linear(48, 20),
    "Bias": lambda: ops.Bias(48),
    "LayerNorm": lambda: ops.LayerNorm((3, 48), eps=0.1, zero_centered_gamma=True),
    "RMSNorm": lambda: ops.RMSNorm(48, eps=0.1),
    "L2Normalization": lambda: ops.L2Normalization(eps=3.0),
    "ConstantScale": lambda: ops.ConstantScale(-1.7),
    "Reshape": lambda: ops.Reshape((-1, 9)),
    "Quantize": ops.Quantize,
}


@pytest.mark.parametrize("name", ALONE)
def test_an_operation_alone(name, device):
    """A hook makes the Sequential call it."""
    check(hook_all(sequential(ALONE[name](), device=device)), noise(SHAPE, 1, device=device), bound=1e-5)


def runs(width):
    """Those that end in an extra input of the input's shape take one."""
    half = width // 2
    return {
        "bias, gate, product": [ops.Bias(width), ops.SwiGLU(), ops.Linear(half, width), ops.AddExtraInput()],
        "norm, curve, scale": [
            *(ops.LayerNorm(width), ops.GELU(), ops.ConstantScale(1.5), ops.BasicLinear(width, width)),
            *(ops.ConstantScale(0.7), ops.AddExtraInput()),
        ],
        "branches": [
            *(ops.MakeExtraOutput(), ops.AddExtraInput(), ops.MakeExtraOutput(), ops.RMSNorm(width)),
            *(ops.MakeExtraOutput(), ops.MakeExtraOutput(), ops.Linear(width, width), ops.MakeExtraOutput()),
        ],
        "too long for one kernel": [
            *(ops.AddExtraInput(), ops.Reshape((-1, 4 * width)), ops.Bias(4 * width), ops.GEGLU(), ops.QGEGLU()),
            *(ops.L2Normalization(), ops.Bias(width), ops.ConstantScale(8), ops.SiLU(), ops.BasicLinear(width, 32)),
        ],
        "plain modules": [
            ops.Linear(width, width),
            torch.nn.Tanh(),
            ng.RMSNorm(width),
            ops.AddExtraInput(),
            ops.SiLU(),
        ],
    }


RUNS = list(runs(2))


def tensors(width, device, dtype=torch.float32, rows=(34, 4)):
    return noise((*rows, width), 1, dtype, device), noise((*rows, width), 2, dtype, device).requires_grad_()


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("width", [272, 22])
def test_runs(name, width, device):
    """Both widths put the second half of a gate inside a tile."""
    check(sequential(*runs(width)[name], device=device), *tensors(width, device), bound=2e-5)


@pytest.mark.parametrize("name", RUNS[:3])
@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_runs_under_each_recipe(name, recipe, device):
    """Each has one product, so few values take another code than the reference's."""
    model = sequential(*runs(160)[name], device=device, dtype=BF16)
    bound = {"plain": 1e-2, "nvfp4": 4e-2}.get(recipe, 2e-2)
    check(model, *tensors(160, device, BF16), recipe=EVERY_RECIPE[recipe], bound=bound)


@pytest.mark.parametrize("name", RUNS)
def test_the_input_as_an_extra_input(name, device):
    check(sequential(*runs(16)[name], device=device), tensors(16, device)[0], None, bound=2e-5)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("trained", ["extra", "last parameter", "input"])
def test_only_the_wanted_gradients(name, trained, device):
    model = sequential(*runs(16)[name], device=device).requires_grad_(False)
    list(model.parameters())[-1].requires_grad_(trained == "last parameter")
    x, extra = tensors(16, device)
    check(model, x, extra.requires_grad_(trained == "extra"), train_input=trained == "input", bound=2e-5)


@pytest.mark.parametrize("name", RUNS)
def test_no_rows(name, device):
    modules = runs(16)[name]
    results = run(sequential(*modules, device=device), *tensors(16, device, rows=(0, 4)), recipe=CURRENT)
    assert results["output 0"].numel() == results["input"].numel() == 0
    assert not any(value.any() for value in results.values())


def test_any_strides(device):
    model = sequential(*runs(16)["bias, gate, product"], ops.ConstantScale(2), device=device)
    x, extra = noise((16, 7), 1, device=device).T, noise((16,), 2, device=device).expand(7, 16).requires_grad_()
    check(model, x, extra, bound=2e-5)


def test_torch_autocast_keeps_an_fp32_residual(device):
    model = sequential(ops.RMSNorm(48), ops.Linear(48, 48), ops.GELU(), ops.AddExtraInput(), device=device)
    x = noise(SHAPE, 1, device=device)
    for extra in (None, (1000 * x).requires_grad_()):
        results = check(model, x, extra, autocast=BF16, bound=1e-2)
        assert results["output 0"].dtype == results["input"].dtype == torch.float32


def test_a_product_computes_in_the_dtype_of_its_weight(device):
    model = sequential(ops.BasicLinear(48, 48), device=device, dtype=BF16)
    x = noise(SHAPE, 1, BF16, device)
    wide, narrow = run(model, x.float(), gradient=x), run(model, x, gradient=x)
    assert wide["input"].dtype == torch.float32
    assert_same_bits(wide | {"input": wide["input"].to(BF16)}, narrow)


def test_two_narrow_dtypes_add_in_fp32(device):
    x, extra = noise(SHAPE, 1, BF16, device), noise(SHAPE, 2, torch.float16, device)
    assert torch.equal(ops.AddExtraInput()(x, extra), x.float() + extra.float())


def test_dropout_uses_one_mask_in_both_directions(device):
    x = noise((136, 144), 1, device=device)
    torch.manual_seed(3)
    mask = ops.Dropout(0.25)(torch.ones_like(x)).cpu().double()
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (mask == 0).double().mean() == pytest.approx(0.25, abs=0.02)
    model = sequential(ops.Bias(144), ops.Dropout(0.25), ops.SwiGLU(), ops.BasicLinear(72, 16), device=device)
    torch.manual_seed(3)
    check(model, x, masks={"1.": mask}, bound=2e-5)
    check(model.eval(), x, masks={"1.": 1.0}, bound=2e-5)
    assert model[1](x) is x


@pytest.mark.parametrize("recipe", [None, CURRENT, EVERY_RECIPE["mxfp8"]], ids=["plain", "current", "mxfp8"])
def test_composed_operations_give_the_bits_of_separate_ones(recipe, device):
    def results(prepare):
        modules = ops.Bias(160), ops.GEGLU(), ops.Dropout(0.1), ops.ConstantScale(1.3), ops.BasicLinear(80, 32)
        model = prepare(sequential(*modules, device=device, dtype=BF16))
        model[0].requires_grad_(False)  # A fused bias sums its gradient before that is rounded.
        torch.manual_seed(3)
        return run(model, noise((136, 160), 1, BF16, device), recipe=recipe)

    assert_same_bits(results(lambda model: model), results(hook_all))


@pytest.mark.parametrize("recipe", list(EVERY_RECIPE)[1:])
@pytest.mark.parametrize("directions", [(True, False), (False, True)], ids=["forward", "backward"])
def test_quantize(recipe, directions, device):
    """Scaling by two is exact, so each code must be the reference's."""
    model = sequential(ops.ConstantScale(2), ops.Quantize(*directions), ops.ConstantScale(0.5), device=device)
    x = noise((20, 40), 1, device=device)
    results = check(model, x, recipe=EVERY_RECIPE[recipe], bound=1e-6)
    assert (relative_error(results["output 0"], x) > 0.01) == directions[0]


def test_a_product_quantizes_for_its_neighbours(device):
    bare = sequential(ops.Identity(), ops.BasicLinear(48, 32), device=device)
    flanked = sequential(ops.Quantize(), ops.BasicLinear(48, 32), ops.Quantize(False, True), device=device)
    x, recipe = noise(SHAPE, 1, device=device), EVERY_RECIPE["nvfp4"]
    assert_same_bits(run(flanked, x, recipe=recipe), run(bare, x, recipe=recipe))


def test_quantize_follows_a_custom_recipe(device):
    class Subclassed(ng.MXFP8Quantizer):
        """A pass calls a subclass back."""

    model = sequential(ops.GELU(), ops.Quantize(True, True), ops.SiLU(), ops.Linear(48, 32), device=device)
    x, custom = noise(SHAPE, 1, device=device), CustomRecipe(lambda role: Subclassed(E4M3))
    assert_within(run(model, x, recipe=custom), run(model, x, recipe=EVERY_RECIPE["mxfp8"]), 1e-4)


@pytest.mark.parametrize("kind", [ops.GELU, ops.SwiGLU])
def test_a_cached_input_is_e4m3(kind, device):
    x = noise((130, 144), 1, device=device)
    results = run(sequential(kind(cache_quantized_input=True), device=device), x)
    assert torch.equal(results["output 0"], kind()(x))
    cached = fake_quantize(x.cpu(), scale_for(x.abs().max().item(), 448), E4M3).requires_grad_()
    y = activate(kind.__name__.lower(), cached, {})
    y.backward(noise(y.shape, 100).double())
    assert relative_error(results["input"], cached.grad) < 1e-5

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t), quantizing(None):
        kind(cache_quantized_input=True)(x.requires_grad_())
    assert sum(saved) < 0.3 * x.nbytes


def test_adding_in_place(device):
    model = sequential(ops.Linear(48, 48), ops.AddExtraInput(in_place=True), ops.GELU(), device=device)
    x, extra = noise(SHAPE, 1, device=device), noise(SHAPE, 2, device=device).requires_grad_()
    before = extra.detach().clone()
    check(model, x, extra, bound=2e-5)
    assert relative_error(extra, before + model[0](x)) < 1e-6
    assert model[:2](x, extra).data_ptr() == extra.data_ptr()


def test_results_may_be_changed_in_place(device):
    model = ops.Sequential(ops.MakeExtraOutput(in_place=True), ops.ConstantScale(3), ops.AddExtraInput())
    x, extra = (torch.ones(2, 8, device=device, requires_grad=True) for _ in range(2))
    y, passed_on = model(x.clone(), extra)
    (y.mul_(2) + passed_on.mul_(5)).sum().backward()
    assert (x.grad.unique().item(), extra.grad.unique().item()) == (11, 2)
