"""Float8BlockScaling, MXFP8BlockScaling and NVFP4BlockScaling in the layers."""

import dataclasses
import logging
import pickle

import pytest
import torch
import torch.utils.checkpoint
from layer_harness import (
    LLAMA,
    PRODUCT_KINDS,
    Subject,
    assert_same_bits,
    assert_within,
    build,
    deterministic,
    errors,
    noise,
    quantizing,
    relative_error,
    step,
)

import narrowgauge.torch as ng
from narrowgauge import _paths
from narrowgauge.recipe import Float8BlockScaling, Format, MMParams, MXFP8BlockScaling, NVFP4BlockScaling, QParams

BLOCK, MXFP8, NVFP4 = Float8BlockScaling(), MXFP8BlockScaling(), NVFP4BlockScaling()
# The reference has no noise.
NEAREST_FP4 = NVFP4BlockScaling(disable_stochastic_rounding=True)
every_recipe = pytest.mark.parametrize("recipe", [BLOCK, MXFP8, NEAREST_FP4], ids=["block", "mxfp8", "nvfp4"])
BF16 = torch.bfloat16


def linear(device, dtype=BF16, **options):
    """More than one block each way, with a ragged last one."""
    subject = Subject("Linear", device, dtype, in_features=144, out_features=272, **options)
    return subject, subject.input((136, 144))


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
def test_linear(recipe, dtype, device):
    subject, x = linear(device, dtype)
    subject.check(recipe, x)


@every_recipe
def test_float32_weights_under_pytorchs_autocast(recipe, device):
    subject, x = linear(device, torch.float32)
    subject.check(recipe, x, autocast=BF16)


@every_recipe
@pytest.mark.parametrize("kind", PRODUCT_KINDS[1:])
def test_every_layer(kind, recipe, device):
    subject = Subject(kind, device, **LLAMA | {"ffn_hidden_size": 128} if kind == "TransformerLayer" else {})
    subject.check(recipe)


@every_recipe
@pytest.mark.parametrize("shape", [(0, 7, 5), (1, 1, 1), (3, 0, 5), (3, 7, 0), (131, 133, 19)], ids=str)
def test_any_shape(shape, recipe, device):
    rows, inputs, outputs = shape
    subject = Subject("Linear", device, BF16, in_features=inputs, out_features=outputs)
    subject.check(recipe, subject.input((rows, inputs)))


OPTIONS = [
    (BLOCK, {"use_f32_scales": True}),
    (BLOCK, {"fp8_format": Format.HYBRID}),
    (BLOCK, {"w_block_scaling_dim": 1, "use_f32_scales": True}),
    (BLOCK, {"w_block_scaling_dim": 1, "x_block_scaling_dim": 2, "use_f32_scales": True}),
    (BLOCK, {"w_block_scaling_dim": 1, "grad_block_scaling_dim": 2, "use_f32_scales": True}),
    (BLOCK, {"fp8_quant_fwd_weight": QParams(amax_epsilon=100.0)}),
    (MXFP8, {"fp8_format": Format.HYBRID}),
    (NEAREST_FP4, {"disable_rht": True}),
    (NEAREST_FP4, {"disable_2d_quantization": True}),
    (NEAREST_FP4, {"disable_rht": True, "fp4_quant_fwd_inp": QParams(fp4_2d_quantization=True)}),
]


@pytest.mark.parametrize(("base", "options"), OPTIONS, ids=[str(options) for _, options in OPTIONS])
def test_options(base, options, device):
    subject, x = linear(device)
    default, _ = subject.expect(x, base)
    actual = subject.check(dataclasses.replace(base, **options), x)
    assert max(errors(actual, default).values()) > 1e-2, "the option changes the result"


def test_the_switches_set_each_operands_parameters():
    def fp4(recipe):
        return [recipe.fp4_quant_fwd_inp, recipe.fp4_quant_fwd_weight, recipe.fp4_quant_bwd_grad]

    rht, squares = QParams(random_hadamard_transform=True), QParams(fp4_2d_quantization=True)
    assert fp4(NVFP4) == [rht, squares, dataclasses.replace(rht, stochastic_rounding=True)]
    assert fp4(NEAREST_FP4) == [rht, squares, rht]
    assert fp4(dataclasses.replace(NEAREST_FP4, disable_rht=True, disable_2d_quantization=True)) == [QParams()] * 3
    assert BLOCK.fp8_quant_bwd_grad == QParams(power_2_scale=True)
    assert dataclasses.replace(BLOCK, use_f32_scales=True).fp8_quant_bwd_grad == QParams()


@every_recipe
def test_options_that_move_work_keep_the_bits(recipe, device):
    subject, x = linear(device)
    expected = subject.check(recipe, x)
    for first in (True, False):
        assert_same_bits(step(subject.module, x, recipe, is_first_microbatch=first), expected)
    assert_same_bits(step(linear(device, save_original_input=True)[0].module, x, recipe), expected)
    delaying = linear(device, delay_wgrad_compute=True)[0].module
    assert "weight" not in step(delaying, x, recipe)
    delaying.backward_dw()
    assert torch.equal(delaying.weight.grad, expected["weight"])


SQUARE_GRADIENTS = Float8BlockScaling(w_block_scaling_dim=1, grad_block_scaling_dim=2)


@pytest.mark.parametrize("recipe", [BLOCK, SQUARE_GRADIENTS, MXFP8, NEAREST_FP4], ids=["block", "2d", "mxfp8", "nvfp4"])
def test_main_grads_of_parts_that_split_blocks(recipe, device):
    parts = {"a": 128, "b": 72, "c": 69, "d": 3}
    subject, x = linear(device, parameters_split=parts, fuse_wgrad_accumulation=True)
    weights = {f"{name}_weight": getattr(subject.module, f"{name}_weight") for name in parts}
    for weight in weights.values():
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    expected, _ = subject.expect(x, recipe)
    step(subject.module, x, recipe)
    added = {name: weight.main_grad - 1 for name, weight in weights.items()}
    assert_within(added, {name: expected[name] for name in weights}, 1e-3)


@every_recipe
def test_frozen_weights_and_inputs(recipe, device):
    subject, x = linear(device)
    subject.check(recipe, x, train_input=False)
    subject.module.weight.requires_grad_(False)
    subject.check(recipe, x)
    subject.check(recipe, x, train_input=False)


@every_recipe
def test_a_nan_reaches_its_own_row_alone(recipe, device):
    subject, x = linear(device)
    x[5, 7] = torch.nan
    assert step(subject.module, x, recipe)["output 0"].isnan().all(1).nonzero().tolist() == [[5]]


@every_recipe
def test_a_no_grad_forward_before_the_first_step(recipe, device):
    """NVIDIA/TransformerEngine#1593: its cached MXFP8 weight lacked the orientation for backward."""
    subject, x = linear(device)
    with torch.no_grad(), quantizing(recipe):
        subject.module(x, is_first_microbatch=True)
    expected, _ = subject.expect(x, recipe)
    assert_within(step(subject.module, x, recipe, is_first_microbatch=False), expected, subject.bound(recipe))


NOISY = QParams(stochastic_rounding=True)
NOISY_FORWARD = NVFP4BlockScaling(True, fp4_quant_fwd_inp=NOISY, fp4_quant_fwd_weight=NOISY)


@pytest.mark.parametrize("recipe", [NVFP4, NOISY_FORWARD], ids=["gradients", "every operand"])
def test_a_seed_repeats_the_noise_and_its_mean_is_the_unrounded_gradient(recipe, device):
    """NVIDIA/TransformerEngine#3281 was a GPU without the instruction for this."""
    module = ng.Linear(128, 128, bias=False, params_dtype=BF16, device=device)
    with torch.no_grad():
        module.weight.copy_(torch.eye(128))  # It is exact in FP4, so the input's gradient is the rounded one.
    x, gradient = (noise((128, 128), seed, BF16, device) for seed in (1, 2))

    def run(seed):
        torch.manual_seed(seed)
        return step(module, x, recipe, gradient=gradient)

    runs = [run(seed) for seed in range(64)]
    assert_same_bits(run(0), runs[0])
    assert torch.equal(runs[0]["output 0"], runs[1]["output 0"]) == (recipe is NVFP4)
    assert not torch.equal(step(module, x, recipe, gradient=gradient)["input"], runs[0]["input"])
    assert 0.11 < relative_error(runs[0]["input"], gradient) < 0.16
    # An eighth of that, and what saturates where a block's scale was rounded down.
    assert relative_error(torch.stack([each["input"].double() for each in runs]).mean(0), gradient) < 0.025


@pytest.mark.parametrize("recipe", [BLOCK, MXFP8, NVFP4, NOISY_FORWARD], ids=["block", "mxfp8", "nvfp4", "noisy"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_keeps_the_bits(recipe, reentrant, device):
    module = build("LayerNormMLP", device, BF16)
    x = noise((48, 64), 1, BF16, device)

    def forward(x):
        with quantizing(recipe):
            return module(x)

    def run(through):
        torch.manual_seed(3)
        with deterministic():
            return step(module, x, through=through)

    assert_same_bits(
        run(lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=reentrant)), run(forward)
    )


@pytest.mark.gpu
def test_replayed_passes_draw_new_noise():
    subject, x = linear("cuda")
    sums = {step(subject.module, x, NVFP4)["input"].double().sum().item() for _ in range(16)}
    assert len(sums) == 16


@pytest.mark.parametrize(("recipe", "bytes_each"), [(BLOCK, 1 + 4 / 128), (MXFP8, 1 + 1 / 32), (NVFP4, 1 / 2 + 1 / 16)])
def test_backward_holds_one_orientation_of_the_input(recipe, bytes_each, device):
    module, held = ng.Linear(256, 128, params_dtype=BF16, device=device), []
    x = noise((512, 256), 1, BF16, device).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t), lambda t: t), quantizing(recipe):
        module(x)
    assert 0 <= sum(t.nbytes for t in held if t is not module.weight) - bytes_each * x.numel() <= 512


def test_one_log_line_names_each_recipes_path(device, caplog):
    _paths._log.cache_clear()
    with caplog.at_level(logging.INFO, "narrowgauge"):
        for recipe in (MXFP8, MXFP8, NVFP4):
            step(linear(device)[0].module, linear(device)[1], recipe)
    native = device == "cuda" and ng.is_mxfp8_available()
    assert [message.split()[0] for message in caplog.messages] == ["MXFP8", "NVFP4"]
    assert all(("native" if native else "emulated") in message for message in caplog.messages)


@pytest.mark.parametrize(("recipe", "name"), [(BLOCK, "float8_block_scaling"), (MXFP8, "mxfp8"), (NVFP4, "nvfp4")])
def test_recipes_are_values_that_know_their_kind(recipe, name):
    copy = pickle.loads(pickle.dumps(recipe))
    assert (copy, hash(copy)) == (recipe, hash(recipe))
    names = ["delayed", "float8_per_tensor_scaling", "float8_block_scaling", "mxfp8", "nvfp4", "custom"]
    assert [each for each in names if getattr(recipe, each)()] == [name]


RHT = QParams(random_hadamard_transform=True)
BAD_OPTIONS = [
    (BLOCK, {"fp8_format": Format.E5M2}, "fp8_format is Format.E5M2. Pass Format.HYBRID or Format.E4M3"),
    (BLOCK, {"x_block_scaling_dim": 3}, "x_block_scaling_dim is 3. Pass 1 or 2"),
    (BLOCK, {"grad_block_scaling_dim": 2}, "w_block_scaling_dim and grad_block_scaling_dim are both 2"),
    (BLOCK, {"fp8_gemm_wgrad": MMParams(False)}, "fp8_gemm_wgrad.use_split_accumulator is False"),
    (BLOCK, {"fp8_gemm_fprop": True}, "fp8_gemm_fprop is True. Pass an MMParams"),
    (BLOCK, {"fp8_quant_bwd_grad": NOISY}, "fp8_quant_bwd_grad.stochastic_rounding is True"),
    (MXFP8, {"margin": 1}, "margin is 1, but MXFP8's scales have none"),
    (MXFP8, {"fp8_dpa": "yes"}, "fp8_dpa is 'yes'"),
    (NVFP4, {"fp4_format": Format.E4M3}, "fp4_format is"),
    (NVFP4, {"fp8_format": Format.HYBRID}, "fp8_format is"),
    (NVFP4, {"fp4_quant_fwd_inp": QParams()}, "the transform would not cancel"),
    (NVFP4, {"fp4_quant_fwd_weight": RHT}, "fp4_quant_fwd_weight.random_hadamard_transform is True"),
    (NVFP4, {"fp4_quant_bwd_grad": dataclasses.replace(RHT, fp4_2d_quantization=True)}, "cannot share scales"),
    (NVFP4, {"fp4_quant_fwd_weight": QParams(amax_epsilon=1.0)}, "fp4_quant_fwd_weight.amax_epsilon is 1.0"),
]


@pytest.mark.parametrize(("base", "options", "message"), BAD_OPTIONS)
def test_bad_options_are_named(base, options, message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=f"^{type(base).__name__}: .*{message}"):
        dataclasses.replace(base, **options)
