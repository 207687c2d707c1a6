"""The options of each recipe, on a Linear, whose one product leaves no room for error."""

import dataclasses
import pickle

import pytest
import torch
from layer_harness import (
    BATCH,
    CURRENT,
    DELAYED,
    FFN,
    LENGTH,
    RECIPES,
    SHAPE,
    Subject,
    assert_within,
    build,
    errors,
    noise,
    relative_error,
    scaling_states,
    step,
)

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Format, MMParams, QParams


def forward_state(module):
    return scaling_states(module)["", "fwd"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"margin": 3},
        {"fp8_format": Format.E4M3},
        {"amax_history_len": 2},
        {"amax_history_len": 3},
        {"amax_history_len": 3, "amax_compute_algo": "most_recent"},
    ],
    ids=str,
)
def test_delayed_scaling_through_a_spike(options, device):
    subject = Subject("Linear", device)
    for seed, size in enumerate([1, 50, 0.5, 0.25, 2, 1]):
        gradient = noise((LENGTH, BATCH, FFN), 10 + seed, device=device) * size * 1e-2
        subject.check(DelayedScaling(**options), subject.input(seed=seed) * size, gradient=gradient)


def test_a_history_of_one_row_follows_the_last_step(device):
    module = build("Linear", device)
    for size in (8.0, 2.0):
        step(module, torch.full(SHAPE, size, device=device), DelayedScaling(amax_history_len=1))
        scale, history = forward_state(module)
        assert scale[0] == 448 / size
        assert history.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(("length", "expected"), [(3, [0, 2, 7]), (6, [0, 2, 4, 0, 0, 7])])
def test_a_new_history_length_cuts_or_pads_the_last_rows(length, expected, device):
    module = build("Linear", device)
    for size in (1.0, 2.0, 4.0):
        step(module, torch.full(SHAPE, size, device=device), DELAYED)
    step(module, torch.full(SHAPE, 7.0, device=device), DelayedScaling(amax_history_len=length))
    assert forward_state(module)[1][:, 0].tolist() == expected
    assert module.fp8_meta["scaling_bwd"].amax_history.shape == (length, 2)


def test_an_infinite_amax_freezes_the_scale_until_it_leaves_the_history(device):
    module, scales = build("Linear", device), []
    for size in (2.0, torch.inf, 4.0, 4.0, 4.0):
        step(module, torch.full(SHAPE, size, device=device), DelayedScaling(amax_history_len=3))
        scales.append(forward_state(module)[0][0].item())
    assert scales == [224, 224, 224, 224, 112]


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_a_nan_reaches_its_own_row_and_no_scale(recipe, device):
    subject = Subject("Linear", device)
    x = subject.input()
    x[0, 0, 0] = 0
    expected, _ = subject.expect(x, RECIPES[recipe])
    x[0, 0, 0] = torch.nan
    y = step(subject.module, x, RECIPES[recipe])["output 0"]
    assert y[0, 0].isnan().all()
    assert relative_error(y[1:], expected["output 0"][1:]) < subject.bound(RECIPES[recipe])
    assert all(history.isfinite().all() for _, history in scaling_states(subject.module).values())


def test_a_callable_amax_algorithm(device):
    module = build("Linear", device)
    recipe = DelayedScaling(margin=1, amax_history_len=3, amax_compute_algo=lambda history: history.sum(0))
    for size in (3.0, 4.0):
        x = torch.full(SHAPE, size, device=device)
        step(module, x, recipe, gradient=x.new_full((LENGTH, BATCH, FFN), 2 * size))
    scale, history = forward_state(module)
    assert history[:, 0].tolist() == [0, 3, 4]
    assert scale[[0, 2]].tolist() == pytest.approx([448 / 7 / 2, 1])
    assert module.fp8_meta["scaling_bwd"].scale.tolist() == pytest.approx([57344 / 14 / 2, 1])


@pytest.mark.parametrize(("algorithm", "amax"), [("max", 8), ("most_recent", 2)])
def test_a_callable_scale_algorithm(algorithm, amax, device):
    def next_scale(amax, scale, fp8_max, recipe):
        return scale + amax * recipe.margin + fp8_max

    subject = Subject("Linear", device)
    recipe = DelayedScaling(margin=2, amax_compute_algo=algorithm, scaling_factor_compute_algo=next_scale)
    for size in (8.0, 2.0):
        step(subject.module, torch.full(SHAPE, size, device=device), recipe)
    assert forward_state(subject.module)[0][0] == 1 + (2 * 8 + 448) + (2 * amax + 448)
    assert subject.module.fp8_meta["scaling_bwd"].scale[1] == 1 + 2 * 57344
    expected, _ = subject.expect(subject.input(), recipe)
    assert_within(step(subject.module, subject.input(), recipe), expected, subject.bound(recipe))


OPERANDS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
CURRENT_OPTIONS = [
    {"fp8_format": Format.E4M3},
    {"use_power_2_scales": True},
    *({operand: QParams(power_2_scale=True)} for operand in OPERANDS),
    *({operand: QParams(amax_epsilon=100.0)} for operand in OPERANDS),
]


@pytest.mark.parametrize("options", CURRENT_OPTIONS, ids=str)
def test_current_scaling_options(options, device):
    subject = Subject("Linear", device)
    default, _ = subject.expect(subject.input(), CURRENT)
    actual = subject.check(Float8CurrentScaling(**options))
    assert max(errors(actual, default).values()) > 1e-2, "the option changes the result"


def test_power_of_two_scales_apply_to_all_three_operands():
    recipe = Float8CurrentScaling(use_power_2_scales=True)
    assert [getattr(recipe, operand) for operand in OPERANDS] == [QParams(power_2_scale=True)] * 3


@pytest.mark.parametrize("split", [True, False])
def test_either_accumulator(split, device):
    options = dict.fromkeys(("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"), MMParams(split))
    Subject("Linear", device, torch.bfloat16).check(Float8CurrentScaling(**options))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_current_scaling_takes_any_magnitude(size, device):
    subject = Subject("Linear", device, torch.bfloat16, bias=False)
    subject.check(CURRENT, subject.input() * size)


def test_a_module_may_change_recipes_between_steps(device):
    subject = Subject("Linear", device)
    subject.check(DELAYED)
    kept = forward_state(subject.module)[1]
    for recipe in (CURRENT, None):
        subject.check(recipe)
        assert subject.module.fp8 == (recipe is not None)
    assert torch.equal(forward_state(subject.module)[1], kept)
    subject.check(dataclasses.replace(DELAYED, fp8_format=Format.E4M3, margin=1))


def test_fp8_meta_describes_the_last_pass(device):
    module = build("LayerNormMLP", device)
    assert module.fp8_meta == {"num_gemms": 2, "fp8_checkpoint": False}
    with ng.autocast():
        module(noise(SHAPE, 1, device=device))
    meta = module.fp8_meta
    assert meta["recipe"] == ng.get_default_recipe()

    step(module, noise(SHAPE, 1, device=device), DelayedScaling())
    assert (meta["fp8_checkpoint"], meta["fp8_max_fwd"], meta["fp8_max_bwd"]) == (True, 448, 57344)
    for way, slots in (("fwd", 6), ("bwd", 4)):
        state = meta[f"scaling_{way}"]
        assert (state.scale.shape, state.amax_history.shape) == ((slots,), (1024, slots))
        assert {(t.dtype, t.device.type) for t in (state.scale, state.amax_history)} == {(torch.float32, device)}


@pytest.mark.parametrize("recipe", [DelayedScaling(margin=1), Float8CurrentScaling(use_power_2_scales=True)], ids=repr)
def test_recipes_are_immutable_values(recipe):
    copy = pickle.loads(pickle.dumps(recipe))
    assert (copy, hash(copy)) == (recipe, hash(recipe))
    assert recipe != type(recipe)()
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.fp8_format = Format.E4M3


def test_predicates():
    names = ["delayed", "float8_current_scaling", "float8_per_tensor_scaling"]
    names += ["float8_block_scaling", "mxfp8", "nvfp4", "custom"]
    assert [name for name in names if getattr(DELAYED, name)()] == [names[0], names[2]]
    assert [name for name in names if getattr(CURRENT, name)()] == names[1:3]
