"""Every module's results and gradients, against float64."""

import itertools

import pytest
import torch
from layer_harness import (
    ATTENTION_KINDS,
    BATCH,
    CLIPPING,
    CURRENT,
    DTYPES,
    FFN,
    HEAD_SIZE,
    HIDDEN,
    KINDS,
    LENGTH,
    LLAMA,
    PRODUCT_KINDS,
    RECIPES,
    SHAPE,
    SIZES,
    Subject,
    bound_for,
    build,
    errors,
    noise,
    relative_error,
)
from layer_reference import ACTIVATIONS

import narrowgauge.torch as ng

PAIRS = [(kind, recipe) for kind in KINDS for recipe in RECIPES if kind in PRODUCT_KINDS or recipe == "plain"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "recipe"), PAIRS)
def test_module(kind, recipe, dtype, device):
    Subject(kind, device, DTYPES[dtype]).check_steps(RECIPES[recipe])


@pytest.mark.parametrize(("kind", "recipe"), PAIRS)
def test_torch_autocast_with_fp32_parameters(kind, recipe, device):
    Subject(kind, device).check_steps(RECIPES[recipe], autocast=torch.bfloat16)


def test_torch_autocast_converts_an_input_of_another_16_bit_type(device):
    Subject("Linear", device).check(x=noise(SHAPE, 1, torch.bfloat16, device).half(), autocast=torch.bfloat16)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", PRODUCT_KINDS)
def test_every_operand_is_quantized_with_its_own_scale(kind, dtype, device):
    Subject(kind, device, DTYPES[dtype]).check_steps(CLIPPING)


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize(("recipe", "judged_as"), [(CURRENT, "cpu"), (CLIPPING, "cuda")], ids=["current", "clipping"])
def test_the_bounds_notice_any_one_quantization_left_out(kind, recipe, judged_as):
    subject = Subject(kind, "cpu")
    x = subject.input()
    subject.settle_clipping()
    expected, reference = subject.expect(x, recipe)
    assert len(reference.operands) == 3 * {"LayerNormMLP": 2, "MultiheadAttention": 2, "TransformerLayer": 4}.get(
        kind, 1
    )
    for operand in reference.operands:
        faulty, _ = subject.expect(x, recipe, skipped=operand)
        assert max(errors(faulty, expected).values()) > bound_for(kind, torch.float32, recipe, judged_as), operand


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(
    "options",
    [{"zero_centered_gamma": True}, {"eps": 0.5}, {"normalized_shape": (BATCH, HIDDEN)}, {"sm_margin": 100}],
    ids=str,
)
def test_norm_options(kind, options, device):
    Subject(kind, device, **options).check()


@pytest.mark.parametrize("kind", PRODUCT_KINDS[1:])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_options_of_a_fused_norm(kind, normalization, device):
    options = {"normalization": normalization, "zero_centered_gamma": True}
    options["layernorm_epsilon" if kind in ATTENTION_KINDS else "eps"] = 0.5
    if kind == "MultiheadAttention":
        options["input_layernorm"] = True
    Subject(kind, device, **options).check()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation, device):
    Subject("LayerNormMLP", device, activation=activation).check()


@pytest.mark.parametrize("kind", ["LayerNormMLP", "TransformerLayer"])
def test_activation_params(kind, device):
    Subject(kind, device, activation="clamped_swiglu", activation_params={"limit": 0.75, "alpha": 1.25}).check()


@pytest.mark.parametrize("recipe", RECIPES)
def test_gated_mlp_without_biases(recipe, device):
    subject = Subject("LayerNormMLP", device, torch.bfloat16, activation="swiglu", normalization="RMSNorm", bias=False)
    subject.check_steps(RECIPES[recipe])


@pytest.mark.parametrize("recipe", [*RECIPES.values(), CLIPPING], ids=[*RECIPES, "clipping"])
def test_llama_layer(recipe, device):
    angles = ng.RotaryPositionEmbedding(HEAD_SIZE).to(device)(LENGTH)
    subject = Subject("TransformerLayer", device, torch.bfloat16, **LLAMA)
    subject.check_steps(recipe, subject.input((BATCH, LENGTH, HIDDEN)), rotary_pos_emb=angles)


@pytest.mark.parametrize("kind", PRODUCT_KINDS[:4])
@pytest.mark.parametrize("bias", [True, False])
def test_return_bias(kind, bias, device):
    results = Subject(kind, device, return_bias=True, bias=bias).check()
    assert bool(results["output 1"].numel()) == bias


@pytest.mark.parametrize("kind", PRODUCT_KINDS[1:4])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("return_bias", [False, True])
def test_return_layernorm_output(kind, recipe, return_bias, device):
    options = {"input_layernorm": True} if kind == "MultiheadAttention" else {}
    subject = Subject(kind, device, torch.bfloat16, return_layernorm_output=True, return_bias=return_bias, **options)
    actual = subject.check_steps(RECIPES[recipe])
    name = f"output {1 + return_bias}"
    assert relative_error(actual[name], subject.expect(subject.input())[0][name]) < 4e-3, "it is never quantized"


def test_a_loss_may_use_the_norm_output_alone(device):
    module = build("LayerNormLinear", device, return_layernorm_output=True)
    x, gradient = noise(SHAPE, 1, device=device).requires_grad_(), noise(SHAPE, 2, device=device)
    module(x)[1].backward(gradient)

    exact = x.detach().double().requires_grad_()
    torch.layer_norm(exact, (HIDDEN,), module.layer_norm_weight.detach().double()).backward(gradient.double())
    assert relative_error(x.grad, exact.grad) < 1e-5
    assert not module.weight.grad.any()


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("split", [("a", "b", "c"), {"z": 48, "y": 16, "x": 32}, {"a": 5, "b": 0, "c": 91}], ids=str)
def test_parameters_split_is_one_weight_with_one_scale(kind, recipe, split, device):
    subject = Subject(kind, device, parameters_split=split)
    subject.module.get_parameter(f"{next(iter(split))}_weight").data *= 3
    sizes = split if isinstance(split, dict) else dict.fromkeys(split, FFN // 3)
    assert {name: len(subject.module.get_parameter(f"{name}_weight")) for name in split} == sizes
    subject.check_steps(RECIPES[recipe])


def test_split_biases_are_returned_whole(device):
    Subject("Linear", device, parameters_split=("a", "b"), return_bias=True).check()


def check_frozen(subject, recipe, frozen):
    for name, parameter in subject.module.named_parameters():
        parameter.requires_grad_(name not in frozen)
    results = subject.check(recipe, train_input="input" not in frozen)
    assert not results.keys() & set(frozen)


def leaf_names(subject):
    return ["input", *dict(subject.module.named_parameters())]


@pytest.mark.parametrize(("kind", "recipe"), [pair for pair in PAIRS if pair[0] not in ATTENTION_KINDS])
def test_every_subset_of_frozen_tensors(kind, recipe, device):
    subject = Subject(kind, device)
    names = leaf_names(subject)
    for count in range(len(names) + 1):
        for frozen in itertools.combinations(names, count):
            check_frozen(subject, RECIPES[recipe], frozen)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize("recipe", ["plain", "delayed"])
def test_each_tensor_of_an_attention_layer_frozen_alone_and_trained_alone(kind, recipe, device):
    subject = Subject(kind, device, fuse_qkv_params=True)
    names = leaf_names(subject)
    for name in names:
        check_frozen(subject, RECIPES[recipe], {name})
        check_frozen(subject, RECIPES[recipe], set(names) - {name})


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("frozen", [("a_weight",), ("b_weight", "a_bias"), ("a_weight", "b_weight", "b_bias")], ids=str)
def test_frozen_parts_of_a_split_weight(recipe, frozen, device):
    check_frozen(Subject("Linear", device, parameters_split=("a", "b")), RECIPES[recipe], frozen)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_training_result(kind, mode, device):
    subject = Subject(kind, device)
    expected, _ = subject.expect(subject.input())
    with mode():
        y = subject.module(subject.input())
    assert not y.requires_grad
    assert relative_error(y, expected["output 0"]) < subject.bound(None)


@pytest.mark.parametrize("kind", KINDS)
def test_default_initialization(kind, device):
    for name, parameter in getattr(ng, kind)(**SIZES[kind], device=device).named_parameters():
        assert parameter.dtype == torch.float32
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.023, rel=0.06), name
            assert abs(parameter.mean().item()) < 2e-3, name
        else:
            assert (parameter == name.endswith("weight")).all(), name


def test_init_methods_reach_their_own_weights():
    layer = ng.TransformerLayer(
        **SIZES["TransformerLayer"],
        init_method=lambda weight: weight.fill_(2),
        output_layer_init_method=lambda weight: weight.fill_(3),
        zero_centered_gamma=True,
        device="cpu",
    )
    for name, parameter in layer.named_parameters():
        expected = 0 if parameter.ndim == 1 else 3 if name.endswith(("proj.weight", "fc2_weight")) else 2
        assert (parameter == expected).all(), name
