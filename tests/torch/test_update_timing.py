"""When delayed scaling's scales move, and calibration. Constant tensors give each pass an amax of its own."""

import gc
import weakref

import pytest
import torch
from layer_harness import (
    CLIPPING,
    CURRENT,
    DELAYED,
    HIDDEN,
    PRODUCT_KINDS,
    RECIPES,
    SHAPE,
    Subject,
    assert_within,
    build,
    noise,
    quantizing,
    relative_error,
    scaling_states,
    step,
)

import narrowgauge.torch as ng


@pytest.fixture
def linear(device):
    return build("Linear", device, out_features=HIDDEN)


def run(module, size):
    return module(torch.full(SHAPE, float(size), device=module.weight.device, requires_grad=True))


def back(y, size):
    y.backward(torch.full_like(y, size))


def state(module, way="fwd"):
    """The scale and the history of the input's slot, or of the incoming gradient's."""
    scale, history = scaling_states(module)["", way]
    return scale[0].item(), history[:, 0].tolist()


def test_forward_scales_move_on_leaving_and_backward_ones_after_backward(linear):
    with quantizing(DELAYED):
        y = run(linear, 2)
        assert state(linear) == (1, [2, 0, 0, 0])
    assert state(linear) == (224, [0, 0, 0, 2])
    assert state(linear, "bwd") == (1, [0, 0, 0, 0])
    back(y, 4)
    assert state(linear) == (224, [0, 0, 0, 2])
    assert state(linear, "bwd") == (14336, [0, 0, 0, 4])


def test_only_the_outermost_context_updates(linear):
    with quantizing(DELAYED):
        for size in (4, 2):
            with quantizing(DELAYED):
                run(linear, size)
            assert state(linear) == (1, [4, 0, 0, 0])
    assert state(linear) == (112, [0, 0, 0, 4])


def test_a_disabled_outermost_context_does_not_update(linear):
    with ng.autocast(enabled=False), quantizing(DELAYED):
        run(linear, 2)
    assert state(linear) == (1, [2, 0, 0, 0])
    with quantizing(DELAYED):
        pass
    assert state(linear) == (224, [0, 0, 0, 2])


def test_the_innermost_context_decides_and_the_outer_one_returns(device):
    subject = Subject("Linear", device)
    with quantizing(CURRENT):
        subject.check(None)
        expected, _ = subject.expect(subject.input(), CURRENT)
        assert relative_error(subject.module(subject.input()), expected["output 0"]) < subject.bound(CURRENT)


def test_modules_of_one_region_may_have_different_recipes(linear, device):
    other = build("Linear", device)
    with quantizing(DELAYED):
        run(linear, 2)
        with quantizing(ng.recipe.DelayedScaling(margin=1, amax_history_len=2)):
            run(other, 2)
    assert (state(linear), state(other)) == ((224, [0, 0, 0, 2]), (112, [0, 2]))


def test_an_exception_leaves_the_context(linear):
    with pytest.raises(ValueError, match="shape"), quantizing(DELAYED):
        linear(linear.bias[:5])
    run(linear, 1)
    assert not linear.fp8
    with quantizing(DELAYED):
        run(linear, 2)
    assert state(linear) == (224, [0, 0, 0, 2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trained_before", [False, True])
def test_scales_are_frozen_without_gradients(mode, trained_before, linear):
    if trained_before:
        with quantizing(DELAYED):
            run(linear, 2)
    scale, older = (224, 2) if trained_before else (1, 0)
    with mode(), quantizing(DELAYED):
        run(linear, 8)
    assert state(linear) == (scale, [8, 0, 0, older])
    with quantizing(DELAYED):
        y = run(linear, 4)
    back(y, 1)
    assert state(linear) == (56, [0, 0, older, 8])
    assert state(linear, "bwd") == (57344, [0, 0, 0, 1])


def test_eval_mode_does_not_freeze_scales(linear):
    with quantizing(DELAYED):
        run(linear.eval(), 2)
    assert state(linear) == (224, [0, 0, 0, 2])


def test_a_module_that_does_not_run_keeps_its_history(linear, device):
    with quantizing(DELAYED):
        y = run(linear, 2)
    back(y, 4)
    step(build("Linear", device), noise(SHAPE, 1, device=device), DELAYED)
    assert (state(linear), state(linear, "bwd")) == ((224, [0, 0, 0, 2]), (14336, [0, 0, 0, 4]))


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_two_forwards_before_their_backwards_each_keep_their_scales(kind, order, device):
    subject, passes = Subject(kind, device), []
    for seed in range(2):
        x = subject.input(seed=seed).requires_grad_()
        with quantizing(CLIPPING):  # After the first pass, this clips the weight.
            expected, _ = subject.expect(x, CLIPPING)
            passes.append((x, subject.module(x), expected))
    for index in order:
        x, y, expected = passes[index]
        subject.module.zero_grad()
        subject.module.fp8_meta["scaling_bwd"].scale.fill_(1)
        y.backward(noise(y.shape, 100, device=device))
        actual = {"output 0": y, "input": x.grad} | {name: p.grad for name, p in subject.module.named_parameters()}
        assert_within(actual, expected, subject.bound(CLIPPING))


def test_a_shared_module_is_updated_once_from_the_larger_amax(linear):
    with quantizing(DELAYED):
        outputs = [run(linear, size) for size in (2, 8, 4)]
    torch.autograd.backward(outputs, [torch.full_like(y, size) for y, size in zip(outputs, (1, 4, 2), strict=True)])
    assert (state(linear), state(linear, "bwd")) == ((56, [0, 0, 0, 8]), (14336, [0, 0, 0, 4]))


def test_a_module_applied_to_its_own_output_uses_one_scale_for_both_gradients(linear):
    linear.weight.data.copy_(2 * torch.eye(HIDDEN))
    with quantizing(DELAYED):
        y = linear(run(linear, 1))
    back(y, 2)
    assert state(linear, "bwd") == (14336, [0, 0, 0, 4])


def test_backward_scales_move_when_the_first_module_gets_no_gradient(linear, device):
    with quantizing(DELAYED):
        run(build("Linear", device), 1)
        y = run(linear, 1)
    back(y, 4)
    assert state(linear, "bwd") == (14336, [0, 0, 0, 4])


def test_a_failed_backward_does_not_stop_later_updates(linear):
    def fail(_):
        raise ZeroDivisionError

    with quantizing(DELAYED):
        first = run(linear, 1)
        y = linear(first)
    first.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        back(y, 2)
    with quantizing(DELAYED):
        y = run(linear, 1)
    back(y, 4)
    assert state(linear, "bwd") == (14336, [0, 0, 0, 4])


def test_backward_uses_the_recipe_of_its_forward(device):
    subject = Subject("Linear", device)
    x = subject.input().requires_grad_()
    expected, _ = subject.expect(x, CURRENT)
    with quantizing(CURRENT):
        y = subject.module(x)
    with quantizing(CLIPPING):
        subject.module(x)
        y.backward(noise(y.shape, 100, device=device))
    assert relative_error(x.grad, expected["input"]) < subject.bound(CURRENT)


def test_many_modules_in_one_region(device):
    modules = [build("Linear", device) for _ in range(70)]
    with quantizing(DELAYED):
        for size, module in enumerate(modules, 1):
            run(module, size)
    assert [state(module)[0] for module in modules] == pytest.approx([448 / size for size in range(1, 71)])


def test_a_pending_update_keeps_no_module_alive(device):
    module = build("Linear", device)
    with torch.no_grad(), quantizing(DELAYED):
        run(module, 1)
    references = [weakref.ref(module), weakref.ref(module.fp8_meta["scaling_fwd"].amax_history)]
    del module
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_module_may_be_collected_before_an_update_that_it_has_had_before(device):
    kept, cycle = build("Linear", device), {"module": build("Linear", device)}
    cycle["itself"] = cycle
    for size in (1, 2, 4):
        with quantizing(DELAYED):
            run(kept, size)
            run(cycle["module"], size)
            if size == 4:
                del cycle
                gc.collect()
    assert state(kept)[0] == 448 / 4


def calibrating(recipe=DELAYED):
    return ng.autocast(enabled=False, calibrating=True, recipe=recipe)


def test_calibration_overwrites_amax_and_the_next_enabled_context_uses_it(linear):
    for size in (8, 2):
        with calibrating():
            y = run(linear, size)
        back(y, 1)
        assert state(linear) == (1, [size, 0, 0, 0])
    assert (linear.fp8, linear.fp8_calibration) == (False, True)
    assert state(linear, "bwd") == (1, [0, 0, 0, 0])
    with quantizing(DELAYED):
        pass
    assert state(linear) == (224, [0, 0, 0, 2])


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_calibration_is_unquantized(kind, recipe, device):
    subject = Subject(kind, device)

    def calibrate(x):
        with calibrating(RECIPES[recipe]):
            return subject.module(x)

    subject.check(through=calibrate)
    assert bool(scaling_states(subject.module)) == (recipe == "delayed")


def test_calibration_records_each_products_input_and_weight(device):
    subject = Subject("LayerNormMLP", device)
    with torch.no_grad(), calibrating():
        subject.module(subject.input())
    p = {name: parameter.detach().double() for name, parameter in subject.module.named_parameters()}
    normed = torch.layer_norm(subject.input().double(), (HIDDEN,), p["layer_norm_weight"], p["layer_norm_bias"])
    hidden = torch.nn.functional.gelu(normed @ p["fc1_weight"].T + p["fc1_bias"], approximate="tanh")
    a, b, c, d = (t.abs().max().item() for t in (normed, p["fc1_weight"], hidden, p["fc2_weight"]))
    assert subject.module.fp8_meta["scaling_fwd"].amax_history[0].tolist() == pytest.approx(
        [a, b, 0, c, d, 0], rel=1e-5
    )


def test_a_context_for_a_graph_leaves_the_update_to_the_next_one(linear):
    with ng.autocast(recipe=DELAYED, _graph=True):
        run(linear, 2)
    assert state(linear) == (1, [2, 0, 0, 0])
    with quantizing(DELAYED):
        pass
    assert state(linear) == (448 / 2, [0, 0, 0, 2])
