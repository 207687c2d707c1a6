"""Inputs that broke other libraries. Each comes from a public report."""

import pytest
import torch
import torch.utils.checkpoint
from layer_harness import (
    DELAYED,
    FFN,
    PRODUCT_KINDS,
    RECIPES,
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
from narrowgauge.recipe import DelayedScaling
from support import fp8


def test_a_cached_weight_keeps_its_scale_over_microbatches(device):
    """Reported against Transformer Engine: later microbatches paired the cached codes with a newer scale."""
    torch.manual_seed(12345)
    module, x = ng.Linear(768, 768, device=device), torch.rand(1024, 768, device=device)
    exact = x.double() @ module.weight.double().T
    for microbatch in range(5):
        with ng.autocast(recipe=DelayedScaling()):
            y = module(x, is_first_microbatch=microbatch == 0)
        assert relative_error(y, exact) < 0.06
        assert (y - exact).abs().max() < 0.1
    assert module.fp8_meta["scaling_fwd"].scale[1] > 1000


@pytest.mark.parametrize("training", [False, True])
def test_switching_between_train_and_eval_before_backward(training, device):
    """Reported against Transformer Engine: backward must use the forward pass's scales in any mode."""
    subject = Subject("Linear", device, in_features=16, out_features=16, save_original_input=True)
    subject.check(DELAYED, subject.input((16, 16)))

    def switching(x):
        y = subject.module.train(training)(x)
        subject.module.train(not training)
        return y

    subject.check(DELAYED, 3 * subject.input((16, 16), seed=2), through=switching)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("training", "training_later"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("checkpoint", [ng.checkpoint, torch.utils.checkpoint.checkpoint])
def test_recomputation_uses_the_first_scales_in_any_mode(checkpoint, training, training_later, reentrant, device):
    """Reported against Transformer Engine, for a module in eval mode or one that is switched before backward."""
    subject = Subject("Linear", device, in_features=16, out_features=16)

    def switching(x):
        y = checkpoint(subject.module.train(training), x, use_reentrant=reentrant)
        subject.module.train(training_later)
        return y

    for seed, size in enumerate((1, 50, 0.01)):
        subject.check(DELAYED, size * subject.input((16, 16), seed), through=switching)


@pytest.mark.parametrize("margin", [0, 3])
def test_a_calibrated_checkpoint_quantizes_fp8_weights_with_its_scales(margin, device):
    """Reported against Transformer Engine: weights were not quantized with the scales of the loaded checkpoint."""
    recipe, x = DelayedScaling(margin), noise((16, 64), 1, torch.bfloat16, device)
    calibrated = ng.Linear(64, 64, device=device, params_dtype=torch.bfloat16)
    with ng.quantized_model_init(recipe=recipe):
        loaded = ng.Linear(64, 64, device=device, params_dtype=torch.bfloat16)
    with quantizing(recipe), ng.autocast(enabled=False, calibrating=True, recipe=recipe):
        calibrated(x)

    loaded.load_state_dict(calibrated.state_dict())

    weight, e4m3 = calibrated.weight.detach().cpu(), torch.float8_e4m3fn
    scale = fp8.current_scale(fp8.amax_of(weight), e4m3) / 2**margin
    assert loaded.weight._scale_inv.item() == 1 / scale
    assert torch.equal(loaded.weight._data.cpu(), fp8.encode(weight, scale, e4m3).view(torch.uint8))
    with torch.no_grad(), quantizing(recipe):
        assert torch.equal(loaded(x), calibrated(x))


def test_a_calibrated_checkpoint_replaces_a_cached_weight(device):
    """The same report, for weights that are quantized by a pass."""
    calibrated = build("Linear", device, torch.bfloat16, out_features=64)
    subject = Subject("Linear", device, torch.bfloat16, out_features=64)
    with quantizing(DELAYED), ng.autocast(enabled=False, calibrating=True, recipe=DELAYED):
        calibrated(subject.input())
    step(subject.module, subject.input(), DELAYED, is_first_microbatch=True)

    subject.module.load_state_dict(calibrated.state_dict())

    scale = subject.module.fp8_meta["scaling_fwd"].scale[1].item()
    assert scale == pytest.approx(448 / calibrated.weight.abs().max().item())
    subject.check(DELAYED, through=lambda x: subject.module(x, is_first_microbatch=False))


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm", "LayerNormLinear"])
def test_norm_of_a_channels_last_input(kind, device):
    """Reported against Transformer Engine."""
    subject = Subject(kind, device, **{"in_features" if kind == "LayerNormLinear" else "normalized_shape": 4})
    subject.check(x=subject.input((4, 4, 4, 4)).to(memory_format=torch.channels_last))


def test_cross_entropy_of_transposed_logits(device):
    """Reported against Transformer Engine."""
    logits = noise((4, 2, 8), 42, device=device).transpose(0, 1)
    targets = torch.randint(8, (2, 4), device=device)
    expected = torch.nn.functional.cross_entropy(logits.double().transpose(1, 2), targets, reduction="none")
    assert relative_error(ng.parallel_cross_entropy(logits, targets), expected) < 1e-6


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@pytest.mark.parametrize("zero_rows", [1, 4])
def test_zeros_stay_zeros_with_a_finite_scale(recipe, zero_rows, device):
    """Reported against torchao."""
    subject = Subject("Linear", device, in_features=32, bias=False)
    x, gradient = subject.input((4, 32)), subject.input((4, FFN), seed=2)
    x[:zero_rows] = gradient[:zero_rows] = 0
    results = subject.check_steps(RECIPES[recipe], x, gradient=gradient)
    assert not results["output 0"][:zero_rows].any()
    assert not results["input"][:zero_rows].any()
    assert all(scale.isfinite().all() for scale, _ in scaling_states(subject.module).values())


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_32_elements():
    """Reported against causal-conv1d and Transformer Engine: offsets overflowed 32 bits."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 50 << 30:
        pytest.skip("needs 50 GiB of free GPU memory")
    subject = Subject("LayerNormLinear", "cuda", torch.bfloat16, in_features=4096, out_features=16)
    tail, gradient_tail = subject.input((128, 4096)), subject.input((128, 16), seed=2)
    expected, _ = subject.expect(tail, DELAYED, gradient=gradient_tail)
    x, gradient = tail.new_zeros(2**20 + 128, 4096), tail.new_zeros(2**20 + 128, 16)
    x[-128:], gradient[-128:] = tail, gradient_tail

    actual = step(subject.module, x, DELAYED, gradient=gradient)

    actual |= {name: actual[name][-128:].clone() for name in ("output 0", "input")}
    del x
    torch.cuda.empty_cache()
    assert_within(actual, expected, 2 * subject.bound(DELAYED))  # Fast accumulation, over 4,096 terms.


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_32_elements_in_groups():
    """The same, where the last expert's rows all lie past element 2^32."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    module = ng.GroupedLinear(2, 4096, 16, bias=False, params_dtype=torch.bfloat16, device="cuda")
    tail, gradient_tail = (noise((128, cols), cols, torch.bfloat16, "cuda") for cols in (4096, 16))
    x, gradient = tail.new_zeros(2**20 + 128, 4096), tail.new_zeros(2**20 + 128, 16)
    x[-128:], gradient[-128:] = tail, gradient_tail

    y = module(x.requires_grad_(), [2**20, 128])
    y.backward(gradient)

    weight, tail, gradient_tail = (each.detach().double() for each in (module.weight1, tail, gradient_tail))
    assert relative_error(y[-128:], tail @ weight.T) < 2**-7
    assert relative_error(x.grad[-128:], gradient_tail @ weight) < 2**-7
    assert relative_error(module.weight1.grad, gradient_tail.T @ tail) < 2**-7
    assert not module.weight0.grad.any()


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_a_no_grad_forward_before_the_first_step(kind, recipe, device):
    """Reported against Transformer Engine."""
    subject = Subject(kind, device)
    with torch.no_grad(), quantizing(RECIPES[recipe]):
        subject.module(subject.input(seed=2))
    subject.check(RECIPES[recipe])


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_norm_leaves_the_gradient_that_a_residual_shares(kind, device):
    """Reported against Liger-Kernel: backward wrote over its incoming gradient."""
    subject = Subject(kind, device)
    x, gradient = subject.input().requires_grad_(), subject.input(seed=2)
    expected, _ = subject.expect(x, gradient=gradient)
    (x * 1 + subject.module(x)).backward(gradient)
    assert torch.equal(gradient, subject.input(seed=2))
    assert relative_error(x.grad, expected["input"] + gradient.cpu()) < 1e-5
