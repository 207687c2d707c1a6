"""`quantized_model_init`, and the checkpoints of the modules that it builds."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from layer_harness import (
    CURRENT,
    DELAYED,
    FFN,
    HIDDEN,
    SHAPE,
    SIZES,
    assert_same_bits,
    assert_within,
    build,
    deterministic,
    noise,
    quantizing,
    step,
)
from quantized_harness import QUANTIZERS, RECIPES, WEIGHT_KINDS, assert_holds, bytes_of, rounded
from test_state_dicts import FORMATS

import narrowgauge.torch as ng

each_recipe = pytest.mark.parametrize("name", RECIPES)


def quantized_twin(kind, recipe, device, dtype=torch.float32, **options):
    """A module, and one that keeps the same weights quantized."""
    plain = build(kind, device, dtype, **options)
    with ng.quantized_model_init(recipe=recipe):
        twin = getattr(ng, kind)(**SIZES[kind] | options, device=device, params_dtype=dtype)
    twin.load_state_dict(plain.state_dict())
    return plain, twin


@each_recipe
def test_weights_are_the_initializers_values_rounded_once(name, device):
    torch.manual_seed(1)
    plain = ng.LayerNormMLP(40, 150, device=device, init_method=torch.nn.init.trunc_normal_)
    with ng.quantized_model_init(recipe=RECIPES[name], preserve_high_precision_init_val=True):
        module = ng.LayerNormMLP(40, 150, device=device, init_method=torch.nn.init.trunc_normal_)
    torch.manual_seed(1)
    module.reset_parameters()

    quantized = {key for key, value in module.named_parameters() if isinstance(value, ng.QuantizedTensor)}
    assert quantized == {"fc1_weight", "fc2_weight"}
    for key in quantized:
        weight = module.to(device).get_parameter(key)
        assert_holds(weight, rounded(plain.get_parameter(key), WEIGHT_KINDS[name]))
        assert torch.equal(weight.get_high_precision_init_val(), plain.get_parameter(key).cpu())
        weight.clear_high_precision_init_val()
        assert weight.get_high_precision_init_val() is None


def test_the_innermost_context_decides():
    with ng.quantized_model_init():
        with ng.quantized_model_init(enabled=False):
            inner = ng.Linear(4, 4)
        outer = ng.Linear(4, 4)
    assert [isinstance(m.weight, ng.QuantizedTensor) for m in (inner, outer, ng.Linear(4, 4))] == [False, True, False]
    assert not hasattr(outer.weight, "get_high_precision_init_val")


@pytest.mark.parametrize("name", list(RECIPES)[1:])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [("Linear", torch.float32, {"out_features": 37}), ("TransformerLayer", torch.bfloat16, {"fuse_qkv_params": True})],
)
def test_a_step_is_that_of_weights_quantized_on_the_fly(name, kind, dtype, options, device):
    plain, twin = quantized_twin(kind, RECIPES[name], device, dtype, **options)
    x = noise(SHAPE, 1, dtype, device)
    if name == "mxfp8":  # Its columnwise codes come from the rowwise ones.
        plain.load_state_dict(twin.state_dict())
    with deterministic():
        actual, expected = step(twin, x, RECIPES[name]), step(plain, x, RECIPES[name])
    # A ragged weight's unpadded codes are multiplied in a wider type, whose sums are more exact than FP8 ones.
    assert_within(actual, expected, 2e-3 if kind == "Linear" and device == "cuda" else 0)


@each_recipe
@pytest.mark.parametrize("split", [None, ("a", "b")])
@pytest.mark.parametrize("recipe", [None, CURRENT], ids=["plain", "current"])
def test_under_any_recipe_or_none_it_computes_with_its_values(name, split, recipe, device):
    plain, twin = quantized_twin("Linear", RECIPES[name], device, parameters_split=split)
    plain.load_state_dict(twin.state_dict())
    x = noise(SHAPE, 1, device=device)
    assert_within(step(twin, x, recipe), step(plain, x, recipe), 1e-6)


@pytest.mark.parametrize(
    ("name", "most"), {"delayed": 1, "block": 1, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}.items()
)
def test_a_frozen_weight_costs_its_codes_and_scales_even_while_gradients_pass(name, most, device):
    """Reported against Transformer Engine, which kept high-precision weights, FP8 copies and transposes."""
    with ng.quantized_model_init(recipe=RECIPES[name]):
        module = ng.Linear(256, 512, bias=False, device=device, params_dtype=torch.bfloat16).requires_grad_(False)
    own, saved = {t.data_ptr() for t in module.weight.prepare_for_saving()[0]}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = step(module, noise((16, 256), 1, torch.bfloat16, device), RECIPES[name], is_first_microbatch=True)
    assert results["input"].any()
    assert bytes_of(module.weight) <= most * 256 * 512 + 64
    assert sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in own) <= 1024
    assert not module._weight_caches


def test_a_kept_second_orientation_is_quantized_from_the_unrounded_values(device):
    recipe = ng.recipe.NVFP4BlockScaling(disable_2d_quantization=True, disable_stochastic_rounding=True)
    plain, twin = quantized_twin("Linear", recipe, device)
    x = noise(SHAPE, 1, device=device)
    expected = step(plain, x, recipe)
    assert not torch.equal(step(twin, x, recipe)["input"], expected["input"])
    twin.weight.update_usage(columnwise_usage=True)
    twin.load_state_dict(plain.state_dict())
    assert_same_bits(step(twin, x, recipe), expected)


@pytest.mark.parametrize("delay", [False, True])
def test_main_grad_and_delayed_gradients(delay, device):
    plain, twin = quantized_twin("Linear", CURRENT, device, fuse_wgrad_accumulation=True, delay_wgrad_compute=delay)
    for module in (plain, twin):
        module.weight.main_grad = torch.ones(FFN, HIDDEN, device=device)
        step(module, noise(SHAPE, 1, device=device), CURRENT)
        module.backward_dw()
    assert twin.weight.grad is None
    assert torch.equal(twin.weight.main_grad, plain.weight.main_grad)
    assert not (twin.weight.main_grad == 1).all()


def test_an_optimizers_step_is_quantized_and_seen_by_the_next_pass(device):
    _, twin = quantized_twin("Linear", DELAYED, device, bias=False)
    before, x = twin.weight.detach().float(), noise(SHAPE, 1, device=device)
    step(twin, x, DELAYED)
    torch.optim.SGD(twin.parameters(), lr=1).step()
    expected = rounded(before - twin.weight.grad, None)
    assert expected.abs().max() > 10 * before.abs().max()  # A scale from an earlier step would clip it.
    assert_holds(twin.weight, expected)
    torch.testing.assert_close(twin(x).cpu().double(), x.cpu().double() @ expected.T, rtol=1e-4, atol=1e-3)


CHANGES = {
    "quantize_": lambda module: module.weight.quantize_(torch.ones_like(module.weight)),
    "mul_": lambda module: module.weight.mul_(3),
    "view": lambda module: module.weight[1].zero_(),
    "optimizer": lambda module: torch.optim.SGD(module.parameters(), lr=1).step(),
    "load": lambda module: module.load_state_dict(torch.nn.Linear(HIDDEN, FFN).state_dict()),
}


@each_recipe
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_forward_and_backward_is_refused(name, change, device):
    _, twin = quantized_twin("Linear", RECIPES[name], device)
    with quantizing(RECIPES[name]):
        y = twin(noise(SHAPE, 1, device=device).requires_grad_())
    twin.weight.grad = torch.ones(FFN, HIDDEN, device=device)
    with torch.no_grad():
        CHANGES[change](twin)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_recipe
def test_a_master_weight_is_rounded_to_the_weights_dtype_first(name, device):
    twin, restored = (quantized_twin("Linear", RECIPES[name], device, torch.bfloat16)[1] for _ in range(2))
    master = torch.randn(FFN, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)
    twin.weight.quantize_(master)
    assert_holds(twin.weight, rounded(master.bfloat16(), WEIGHT_KINDS[name]))
    restored.load_state_dict(twin.state_dict())
    assert torch.equal(restored.weight.float(), twin.weight.float())


@each_recipe
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_checkpoint_is_plain_and_loads_strictly_everywhere(name, file_format, device):
    plain, twin = quantized_twin("Linear", RECIPES[name], device)
    step(twin, noise(SHAPE, 1, device=device), RECIPES[name])
    state = FORMATS[file_format](twin.state_dict())

    theirs = torch.nn.Linear(HIDDEN, FFN)
    theirs.load_state_dict(ng.plain_state_dict(state) if name == "delayed" else state)
    assert_holds(theirs.weight, rounded(plain.weight, WEIGHT_KINDS[name]))
    for other, recipe in RECIPES.items():
        _, loaded = quantized_twin("Linear", recipe, device)
        loaded.load_state_dict(state)
        assert_holds(loaded.weight, rounded(theirs.weight, WEIGHT_KINDS[other]))


@each_recipe
def test_training_resumes_exactly(name, device):
    def train(module, seed):
        results = step(module, noise(SHAPE, seed, torch.bfloat16, device), RECIPES[name])
        torch.optim.SGD(module.parameters(), lr=1e-2).step()
        return results

    original, restored = (quantized_twin("LayerNormMLP", RECIPES[name], device, torch.bfloat16)[1] for _ in range(2))
    train(original, 1)
    restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(original.state_dict())))
    for seed in (2, 3):
        assert_same_bits(train(restored, seed), train(original, seed))


@pytest.mark.parametrize(
    ("name", "reach", "used"), [("delayed", 470, True), ("delayed", 490, False), ("current", 300, False)]
)
def test_a_checkpoints_scale_serves_only_a_delayed_weight_that_it_does_not_clip(name, reach, used, device):
    plain, twin = quantized_twin("Linear", RECIPES[name], device)
    step(plain, noise(SHAPE, 1, device=device), DELAYED)
    amax = plain.weight.abs().max().item()
    twin.load_state_dict(plain.state_dict() | {"fp8_meta_scale_fwd": torch.full((3,), reach / amax)})
    assert twin.weight._scale_inv.item() == pytest.approx(amax / (reach if used else 448))


class Counting(ng.Quantizer):
    def __init__(self, calls, most):
        super().__init__()
        self.calls, self.most = calls, most

    def quantize_impl(self, tensor):
        self.calls.append(tensor.shape)
        if len(self.calls) > self.most:
            raise ArithmeticError
        return tensor.round()


def test_a_load_quantizes_once():
    calls = []
    quantized_twin("Linear", ng.recipe.CustomRecipe(lambda _: Counting(calls, 9)), "cpu")
    assert len(calls) == 2  # The first was its initializer's.


def test_a_scale_that_was_never_set_is_not_used():
    plain, twin = quantized_twin("Linear", DELAYED, "cpu")
    with quantizing(DELAYED):
        plain.init_fp8_metadata()
    twin.load_state_dict(plain.state_dict())
    assert_holds(twin.weight, rounded(plain.weight, None))


def test_a_refused_checkpoint_leaves_the_codes():
    plain, twin = quantized_twin("Linear", DELAYED, "cpu")
    step(plain, noise(SHAPE, 1), DELAYED)
    before = twin.weight._data.clone()
    with pytest.raises(RuntimeError, match="version is 2"):
        twin.load_state_dict(plain.state_dict() | {"weight": -plain.weight, "fp8_meta_version": torch.tensor(2)})
    assert torch.equal(twin.weight._data, before)


@pytest.mark.parametrize("way", ["assign", "to_empty", "initializer", "reset"])
def test_a_weight_on_the_meta_device_is_quantized_when_it_gets_values(way, device):
    source = build("Linear", device)
    with ng.quantized_model_init(recipe=RECIPES["mxfp8"]):
        module = ng.Linear(HIDDEN, FFN, device="meta", init_method=lambda weight: weight.copy_(source.weight))
    if way == "assign":
        module.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    elif way == "to_empty":
        held = module.to_empty(device=device).weight
        module.load_state_dict(source.state_dict())
        assert module.weight is held
    elif way == "initializer":
        held = module.to_empty(device=device).weight
        held.data.copy_(source.weight)
        x = noise(SHAPE, 1, device=device)
        torch.func.functional_call(module, {"weight": source.weight}, x)
        with torch.inference_mode():
            module(x)
        assert module.weight is held
        assert step(module, x, RECIPES["mxfp8"])["weight"].any()
    else:
        with torch.device(device):
            module.reset_parameters()
    assert type(source.weight) is torch.nn.Parameter
    assert (type(module.weight), module.weight.requires_grad) == (ng.MXFP8Tensor, True)
    assert_holds(module.weight, rounded(source.weight, WEIGHT_KINDS["mxfp8"]))


def test_a_first_pass_that_cannot_quantize_gives_the_remedy():
    with ng.quantized_model_init():
        module = ng.Linear(4, 4, bias=False, device="meta")
    view = torch.nn.init.ones_(module.to_empty(device="cpu").weight).T
    with pytest.raises(RuntimeError, match=r"Linear: weight .* not quantized yet.*load_state_dict"):
        module(torch.ones(4))
    del view
    module.load_state_dict(module.state_dict())
    assert type(module.weight) is ng.Float8Tensor
    assert module(torch.ones(4)).tolist() == pytest.approx([4] * 4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_continues_alike_and_on_its_own(clone, device):
    _, twin = quantized_twin("Linear", RECIPES["block"], device)
    x = noise(SHAPE, 1, device=device)
    expected = step(twin, x, RECIPES["block"])
    copied = clone(twin)
    twin.weight.data.zero_()
    assert isinstance(copied.weight, torch.nn.Parameter)
    assert_same_bits(step(copied, x, RECIPES["block"]), expected)


def test_a_module_moves_and_changes_dtype_with_its_codes(device):
    plain, twin = quantized_twin("Linear", RECIPES["block"], "cpu")
    weight = twin.weight
    step(twin, noise(SHAPE, 1), RECIPES["block"])
    twin.to(device, torch.bfloat16)
    assert twin.weight is weight
    assert (type(weight), weight.dtype, weight.device.type) == (ng.Float8BlockwiseQTensor, torch.bfloat16, device)
    assert_holds(weight, rounded(plain.weight, WEIGHT_KINDS["block"]))
    assert step(twin, noise(SHAPE, 1, torch.bfloat16, device), RECIPES["block"])["weight"].dtype == torch.bfloat16


def test_assigning_to_data_quantizes(device):
    _, twin = quantized_twin("Linear", CURRENT, device, bias=False)
    x, values = torch.eye(HIDDEN, device=device), noise((FFN, HIDDEN), 5, device=device)
    twin(x)
    twin.weight.data = values
    assert_holds(twin(x).T, rounded(values, None))


@pytest.mark.parametrize("name", list(RECIPES)[1:])
@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Linear(HIDDEN, FFN), lambda: transformers.Conv1D(FFN, HIDDEN)], ids=["Linear", "Conv1D"]
)
def test_convert_quantizes_the_weights_that_are_not_tied(name, make, device):
    model = torch.nn.ModuleList([make(), torch.nn.Linear(4, 9), torch.nn.Embedding(9, 4)]).to(device)
    model[1].weight = model[2].weight
    plain, weight = copy.deepcopy(model[0]), model[0].weight
    ng.convert(plain, min_size=0)
    calls = []
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    with ng.quantized_model_init(recipe=RECIPES[name]):
        ng.convert(model, min_size=0)

    assert model[0].weight is weight
    assert [isinstance(module.weight, ng.QuantizedTensor) for module in model] == [True, False, False]
    assert_holds(weight, rounded(plain.weight, WEIGHT_KINDS[name], columnwise=hasattr(plain, "nf")))
    if name == "mxfp8":
        plain.load_state_dict(model[0].state_dict())
    x = noise(SHAPE, 1, device=device)
    assert_same_bits(step(model[0], x, RECIPES[name]), step(plain, x, RECIPES[name]))
    assert calls == ["gradient", "accumulated"]


def test_a_later_convert_quantizes_and_says_so():
    model = torch.nn.ModuleList([torch.nn.Linear(4, 9), torch.nn.Linear(4, 9), torch.nn.Embedding(9, 4)])
    model.append(ng.Linear(4, 9, device="cpu"))
    model[1].weight = model[2].weight
    expected = rounded(model[0].weight, None)
    assert not any(row.quantized for row in ng.convert(model, min_size=0))
    model[0](torch.ones(4))
    with ng.quantized_model_init(recipe=CURRENT):
        table = ng.convert(model, min_size=0)
    assert [row.quantized for row in table] == [True, False, True]
    assert "its weight is tied" in table[1].reason
    assert [isinstance(module.weight, ng.QuantizedTensor) for module in model] == [True, False, False, True]
    model[0].bias = None
    assert_holds(model[0](torch.eye(4)).T, expected)


@pytest.mark.parametrize("failing", ["factory", "quantizer"])
def test_a_custom_recipe_that_fails_leaves_the_model_unconverted(failing):
    model, calls = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), []

    def factory(_):
        if calls and failing == "factory":
            raise ArithmeticError
        return Counting(calls, 1)

    with pytest.raises(ArithmeticError), ng.quantized_model_init(recipe=ng.recipe.CustomRecipe(factory)):
        ng.convert(model, min_size=0)
    assert [(type(layer), type(layer.weight)) for layer in model] == [(torch.nn.Linear, torch.nn.Parameter)] * 2


def test_a_converted_layers_reset_renews_the_initial_value():
    layer, plain = torch.nn.Linear(HIDDEN, FFN), torch.nn.Linear(HIDDEN, FFN)
    with ng.quantized_model_init(recipe=CURRENT, preserve_high_precision_init_val=True):
        ng.convert(layer, min_size=0)
    for module in (layer, plain):
        torch.manual_seed(5)
        module.reset_parameters()
    assert torch.equal(layer.weight.get_high_precision_init_val(), plain.weight)
    assert_holds(layer.weight, rounded(plain.weight, None))


@pytest.mark.parametrize("hold", [lambda model: model(torch.ones(4)), lambda model: model[1].weight.T])
def test_convert_refuses_to_quantize_a_weight_that_is_in_use(hold):
    held = hold(model := torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
    with ng.quantized_model_init():
        with pytest.raises(ValueError, match="convert: the weight of '1' is held"):
            ng.convert(model, min_size=0)
        assert [type(layer) for layer in model] == [torch.nn.Linear] * 2
        del held
        ng.convert(model, min_size=0)
    assert all(isinstance(layer.weight, ng.QuantizedTensor) for layer in model)


@pytest.mark.parametrize("made_on", ["cpu", "meta"])
def test_loading_does_not_quantize_a_weight_that_was_tied_later(made_on):
    with ng.quantized_model_init():
        head = ng.Linear(4, 9, bias=False, device=made_on)
    head.weight = (embedding := torch.nn.Embedding(9, 4)).weight
    head.load_state_dict({"weight": (values := noise((9, 4), 1))})
    assert torch.equal(embedding.weight, values)


def test_weights_of_other_formats_may_be_swapped_in_for_one_call(device):
    module, x = build("Linear", device, bias=False), torch.eye(HIDDEN, device=device)
    values = noise((FFN, HIDDEN), 3, device=device)
    for make, kind in (QUANTIZERS["mx"], (lambda: torch.clone, None), QUANTIZERS["runs"], QUANTIZERS["squares"]):
        y = torch.func.functional_call(module, {"weight": make()(values)}, x)
        assert_holds(y.T, rounded(values, kind) if kind else values)


def test_a_parametrization_may_quantize():
    class Quantizes(torch.nn.Module):
        def forward(self, weight):
            return QUANTIZERS["mx"][0]()(weight)

    module, x = build("Linear", "cpu", bias=False), torch.eye(HIDDEN)
    expected = rounded(module.weight, QUANTIZERS["mx"][1])
    torch.nn.utils.parametrize.register_parametrization(module, "weight", Quantizes())
    results = step(module, x, gradient=torch.ones(HIDDEN, FFN))
    assert_holds(results["output 0"].T, expected)
    assert (results["parametrizations.weight.original"] == 1).all()


def test_a_module_may_go_to_the_meta_device_and_back():
    plain, twin = quantized_twin("Linear", CURRENT, "cpu")
    assert twin.to("meta").state_dict()["weight"].is_meta
    twin.to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert type(twin.weight) is ng.Float8Tensor
    assert_holds(twin.weight, rounded(plain.weight, None))


def test_inference_mode_then_training(device):
    plain, twin = quantized_twin("Linear", CURRENT, device)
    x, values = noise(SHAPE, 1, device=device), rounded(plain.weight, None)
    with torch.inference_mode(), quantizing(CURRENT):
        assert torch.equal(twin(x), plain(x))
        for read in (twin.state_dict()["weight"], twin.weight.T.reshape(-1).view(HIDDEN, FFN).T, twin.weight.to("cpu")):
            assert_holds(read, values)
        twin.load_state_dict(plain.state_dict())
    assert_same_bits(step(twin, x, CURRENT), step(plain, x, CURRENT))


def test_under_pytorchs_autocast(device):
    plain, twin = quantized_twin("LayerNormMLP", RECIPES["block"], device)
    results = [
        step(m, noise(SHAPE, 1, device=device), RECIPES["block"], autocast=torch.bfloat16) for m in (twin, plain)
    ]
    assert_same_bits(*results)
    assert (results[0]["output 0"].dtype, results[0]["fc1_weight"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("arguments", [{"enabled": CURRENT}, {"recipe": "current"}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(TypeError, match=f"quantized_model_init: {next(iter(arguments))} is"):
        ng.quantized_model_init(**arguments)
