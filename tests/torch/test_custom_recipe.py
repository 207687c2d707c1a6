"""CustomRecipe, and the reference quantizers."""

import copy
import math

import pytest
import scipy.linalg
import torch
import transformers
from layer_harness import (
    CURRENT,
    FFN,
    HIDDEN,
    PRODUCT_KINDS,
    SHAPE,
    Subject,
    assert_same_bits,
    assert_within,
    build,
    deterministic,
    noise,
    step,
)
from quantized_harness import E4M3, E5M2, RECIPES, assert_holds, rounded

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch.custom_recipes import (
    CurrentScalingQuantizerRef,
    NVFP4QuantizerRef,
    current_scaling_ref_quantizer_factory,
    nvfp4_ref_rht_2d_quantizer_factory,
)
from support import blocks

REFERENCE = CustomRecipe(current_scaling_ref_quantizer_factory)


def by_role(x=None, weight=None, gradient=None):
    quantizers = {"linear_input": x, "linear_weight": weight, "linear_grad_output": gradient}
    return CustomRecipe(lambda role: quantizers[role])


class Signs(ng.QuantizedTensorStorage):
    """One bit an element, times the mean magnitude of its row or its column."""

    def __init__(self, matrix):
        self.signs, self.of_rows, self.of_columns = (
            matrix.sign(),
            matrix.abs().mean(1, True),
            matrix.abs().mean(0, True),
        )

    def dequantize(self, *, dtype=torch.float32):
        return (self.signs * self.of_rows).to(dtype)

    def dequantize_columnwise(self, *, dtype=torch.float32):
        return (self.signs * self.of_columns).to(dtype)


class Applies(ng.Quantizer):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, []

    def quantize_impl(self, tensor):
        self.calls.append((self.rowwise_usage, self.columnwise_usage))
        return self.function(tensor)


# Each with what it makes of a matrix, rowwise or columnwise.
OPERANDS = {
    "storage": (lambda: Applies(Signs), lambda x, columnwise: x.sign() * x.abs().mean(0 if columnwise else 1, True)),
    "values": (lambda: Applies(torch.round_), lambda x, columnwise: x.round()),
    "none": (lambda: None, lambda x, columnwise: x),
    "mx": (lambda: ng.MXFP8Quantizer(E4M3), lambda x, columnwise: rounded(x, blocks.MX, columnwise)),
    "fp4": (ng.NVFP4Quantizer, lambda x, columnwise: rounded(x, blocks.FP4, columnwise)),
}


@pytest.mark.parametrize(
    "names", ["storage storage storage", "values none mx", "fp4 storage none", "mx fp4 values", "none none none"]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_product_takes_the_right_orientation_of_each_operand(names, transposed, device):
    x, weight, gradient = noise((21, 40), 1), 2 * noise((35, 40), 2), noise((21, 35), 3)
    layer = transformers.Conv1D(35, 40) if transposed else torch.nn.Linear(40, 35)
    layer.load_state_dict({"weight": weight.T if transposed else weight, "bias": torch.ones(35)})
    ng.convert(layer.to(device), min_size=0)
    makers, rules = zip(*(OPERANDS[name] for name in names.split()), strict=True)

    actual = step(layer, x.to(device), by_role(*(make() for make in makers)), gradient=gradient)

    (x_rows, x_cols), (w_rows, w_cols), (g_rows, g_cols) = (
        [rule(operand, columnwise).double() for columnwise in (False, True)]
        for rule, operand in zip(rules, (x, weight, gradient), strict=True)
    )
    expected = {"output 0": x_rows @ w_rows.T + 1, "input": g_rows @ w_cols, "bias": gradient.double().sum(0)}
    assert_within(actual, expected | {"weight": x_cols.T @ g_cols if transposed else g_cols.T @ x_cols}, 1e-5)


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_for_current_scaling_matches_float64_in_every_layer(kind, dtype, device):
    subject = Subject(kind, device, dtype)
    expected, _ = subject.expect(subject.input(), CURRENT)
    assert_within(step(subject.module, subject.input(), REFERENCE), expected, subject.bound(CURRENT))


def test_the_reference_for_nvfp4_trains_as_the_recipe_does(device):
    module, x = build("Linear", device), noise((50, HIDDEN), 1, torch.bfloat16, device).float()
    gradient, reference = noise((50, FFN), 2, torch.bfloat16).float(), CustomRecipe(nvfp4_ref_rht_2d_quantizer_factory)
    assert_within(
        step(module, x, reference, gradient=gradient), step(module, x, RECIPES["nvfp4"], gradient=gradient), 1e-5
    )


@pytest.mark.parametrize("special", [1.0, 0.0, 1e-39, math.inf, math.nan])
@pytest.mark.parametrize(
    ("reference", "native"),
    [
        (CurrentScalingQuantizerRef(E4M3), ng.Float8CurrentScalingQuantizer(E4M3)),
        (
            CurrentScalingQuantizerRef(E5M2, pow_2_scales=True, eps=100),
            ng.Float8CurrentScalingQuantizer(E5M2, force_pow_2_scales=True, amax_epsilon=100),
        ),
        (NVFP4QuantizerRef(), ng.NVFP4Quantizer()),
        (NVFP4QuantizerRef(quant_tile_shape=(16, 16)), ng.NVFP4Quantizer(with_2d_quantization=True)),
    ],
    ids=["e4m3", "e5m2", "fp4", "fp4-squares"],
)
def test_the_references_give_the_bits_of_the_kernels(reference, native, special, device):
    x = blocks.uneven(37, 50, torch.float32).to(device)
    x[3], x[20, 20] = special, -special
    for read in (ng.QuantizedTensor.dequantize, ng.QuantizedTensor.dequantize_columnwise):
        torch.testing.assert_close(read(reference(x)), read(native(x)), rtol=0, atol=0, equal_nan=True)


def nvfp4_quantizers():
    transformed = {"with_rht": True, "with_post_rht_amax": True}
    gradient = ng.NVFP4Quantizer(stochastic_rounding=True, **transformed)
    return ng.NVFP4Quantizer(**transformed), ng.NVFP4Quantizer(with_2d_quantization=True), gradient


@pytest.mark.parametrize(
    ("recipe", "quantizers"),
    [
        (CURRENT, [ng.Float8CurrentScalingQuantizer(dtype) for dtype in (E4M3, E4M3, E5M2)]),
        (RECIPES["block"], [ng.Float8BlockQuantizer(E4M3, block_scaling_dim=dim) for dim in (1, 2, 1)]),
        (ng.recipe.NVFP4BlockScaling(), nvfp4_quantizers()),
    ],
    ids=["current", "block", "nvfp4"],
)
def test_our_own_quantizers_give_the_bits_of_their_recipe(recipe, quantizers, device):
    module, results = build("TransformerLayer", device, torch.bfloat16), []
    for each in (recipe, by_role(*quantizers)):
        torch.manual_seed(1)
        with deterministic():
            results.append(step(module, noise(SHAPE, 1, torch.bfloat16, device), each))
    assert_same_bits(*results)


def test_each_product_keeps_its_own_quantizers_and_every_step_calls_them(device):
    """More steps than it takes for a pass to be replayed as a CUDA graph."""
    made = []
    recipe = CustomRecipe(lambda role: made.append((role, Applies(torch.clone))) or made[-1][1])
    module, x = build("LayerNormMLP", device), noise(SHAPE, 1, device=device)
    for index in range(8):
        step(module.train(index % 4 > 0), x, recipe)
    assert [role for role, _ in made] == ["linear_input", "linear_weight", "linear_grad_output"] * 2
    both, in_turn = [(True, True)] * 8, [(True, False), (False, True)] * 8
    assert [quantizer.calls for _, quantizer in made] == [both, in_turn, both] * 2


def test_a_quantizer_with_state_may_run_passes_of_its_own(device):
    scale, amax = torch.tensor([16.0], device=device), torch.zeros(1, device=device)
    module, x = build("Linear", device), noise(SHAPE, 1, device=device)
    y = step(module, x, by_role(ng.Float8Quantizer(scale, amax, E4M3)))["output 0"]
    assert amax == x.abs().max()
    torch.testing.assert_close(
        y, torch.nn.functional.linear((16 * x).to(E4M3).float() / 16, module.weight, module.bias)
    )


@pytest.mark.parametrize(
    "options", [{"save_original_input": True}, {"delay_wgrad_compute": True}, {"parameters_split": "ab"}]
)
def test_the_options_of_a_layer_change_no_result(options, device):
    options = {key: list(value) if isinstance(value, str) else value for key, value in options.items()}
    subject, weight = Subject("Linear", device, **options), Applies(CurrentScalingQuantizerRef(E4M3))
    recipe = by_role(CurrentScalingQuantizerRef(E4M3), weight, CurrentScalingQuantizerRef(E5M2))
    expected, _ = subject.expect(subject.input(), CURRENT)
    for first in (True, False):
        actual = step(subject.module, subject.input(), recipe, is_first_microbatch=first)
        subject.module.backward_dw()
        assert_within(actual | {name: p.grad for name, p in subject.module.named_parameters()}, expected, 1e-5)
    assert weight.calls == [(True, True)]


def test_weights_are_kept_in_a_custom_format(device):
    plain, x = build("Linear", device), noise(SHAPE, 1, device=device)
    with ng.quantized_model_init(recipe=REFERENCE):
        module = ng.Linear(HIDDEN, FFN, device="cpu")
    module.to(device).load_state_dict(plain.state_dict())
    assert module.weight.codes.dtype == E4M3
    assert_holds(module.state_dict()["weight"], rounded(plain.weight, None))
    assert_within(step(module, x, REFERENCE), step(plain, x, REFERENCE), 1e-6)
    assert_same_bits(step(copy.deepcopy(module), x, REFERENCE), step(module, x, REFERENCE))


@pytest.mark.parametrize("role", ["x", "gradient"])
def test_an_error_in_a_quantizer_reaches_the_caller_and_the_module_still_works(role, device):
    subject = Subject("Linear", device)
    with pytest.raises(ZeroDivisionError):
        step(subject.module, subject.input(), by_role(**{role: Applies(lambda tensor: 1 / 0)}))
    subject.check(CURRENT)


class WithProduct(ng.Quantizer):
    qgemm = print


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: CustomRecipe("int4"), TypeError, "CustomRecipe: qfactory is 'int4'"),
        (lambda: CustomRecipe(str, fp8_mha=None), ValueError, "fp8_mha is None"),
        (lambda: CustomRecipe(str), TypeError, r"qfactory\('linear_input'\) returned 'linear_input'"),
        (lambda: by_role(WithProduct()), NotImplementedError, "qgemm"),
        (lambda: by_role(nvfp4_quantizers()[0]), ValueError, "the transform would not cancel"),
        (lambda: by_role(Applies(len)), TypeError, "Applies: quantizing returned a int"),
        (lambda: by_role(Applies(lambda t: t[0])), ValueError, r"shape \[64\]. Return the shape that was quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        step(build("Linear", "cpu"), noise(SHAPE, 1), make())


def test_a_transform_without_signs_cancels_in_the_weights_gradient():
    def factory(role):
        return ng.NVFP4Quantizer(with_rht=role != "linear_weight", with_post_rht_amax=True, with_random_sign_mask=False)

    module, x, gradient = ng.Linear(48, 40, device="cpu"), noise((32, 48), 1), noise((32, 40), 2)
    actual = step(module, x, CustomRecipe(factory), gradient=gradient)["weight"]
    hadamard = torch.block_diag(*[torch.tensor(scipy.linalg.hadamard(16)) / 4] * 2)
    left, right = (rounded((each.T @ hadamard).bfloat16(), blocks.FP4).double() for each in (gradient, x))
    torch.testing.assert_close(actual.double(), left @ right.T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [32, 50])
def test_a_subclass_may_use_the_hadamard_transform(rows):
    class Subclass(ng.NVFP4Quantizer):
        pass

    def run(kind):
        recipe = CustomRecipe(lambda role: kind(with_rht=role != "linear_weight", with_post_rht_amax=True))
        return step(module, noise((rows, 48), 1), recipe, gradient=noise((rows, 40), 2))

    module = ng.Linear(48, 40, device="cpu")
    actual, expected = run(Subclass), run(ng.NVFP4Quantizer)
    # A ragged last block loses the rounding errors that undoing the transform puts in its padding.
    assert_within({"weight": actual.pop("weight")}, {"weight": expected.pop("weight")}, 0.02 if rows % 16 else 1e-5)
    assert_within(actual, expected, 1e-5)
