"""FusedAdam and FusedSGD against torch.optim in float64."""

import copy
import io
import math

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.torch.optimizers import FusedAdam, FusedSGD

# A scalar, an empty one between others, a part of a block, and whole chunks with a ragged end.
SHAPES = [(), (4,), (0,), (3, 43), (2, 2100)]
BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.uint8
FORMATS = {
    "plain": (torch.float32, {}),
    "masters": (BF16, {"master_weights": True}),
    "remainders": (
        BF16,
        {"master_weights": True, "store_param_remainders": True, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    ),
    "narrow": (
        FP16,
        {"master_weights": True, "master_weight_dtype": FP16, "exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8},
    ),
    "capturable": (torch.float32, {"capturable": True}),
}


def make(device, dtype=torch.float32, shapes=SHAPES):
    """Parameters, and their float64 twins."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return [torch.nn.Parameter(v.to(device)) for v in values], [torch.nn.Parameter(v.double()) for v in values]


def give_gradients(step, params, twins=(), size=1.0):
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        param.grad = ((torch.randn(param.shape, generator=generator) + 0.3) * size).to(param)
    for param, twin in zip(params, twins, strict=False):
        twin.grad = param.grad.cpu().double()


def run(steps, params, optimizer, twins=(), reference=None):
    for step in steps:
        give_gradients(step, params, twins)
        optimizer.step()
        if reference:
            reference.step()


def assert_follows(values, twins, tolerance=4e-6):
    """By default, 100 roundings in FP32 of numbers up to 4, which add as a random walk."""
    for value, twin in zip(values, twins, strict=True):
        torch.testing.assert_close(value.detach().cpu().double(), twin.detach(), rtol=tolerance, atol=tolerance)


def two_groups(params):
    return [{"params": params[:3]}, {"params": params[3:], "lr": 3e-3, "weight_decay": 0.0}]


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_follows_torch_under_a_schedule_of_rates_and_betas(device, decoupled, capturable):
    params, twins = make(device)
    ours = FusedAdam(two_groups(params), weight_decay=0.1, adam_w_mode=decoupled, capturable=capturable)
    theirs = torch.optim.Adam(two_groups(twins), weight_decay=0.1, decoupled_weight_decay=decoupled)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, [0.01, 0.02], total_steps=101) for o in (ours, theirs)]
    for step in range(100):
        run([step], params, ours, twins, theirs)
        for schedule in schedules:
            schedule.step()
    assert_follows(params, twins)
    assert int(ours.param_groups[0]["step"]) == 100


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {"momentum": 0.9, "nesterov": True}]
)
def test_sgd_follows_torch_and_starts_each_buffer_from_its_first_gradient(device, options):
    params, twins = make(device)
    ours, theirs = FusedSGD(two_groups(params), 0.01, **options), torch.optim.SGD(two_groups(twins), 0.01, **options)
    run(range(3), params[:-1], ours, twins[:-1], theirs)
    run(range(3, 100), params, ours, twins, theirs)
    assert_follows(params, twins)


@pytest.mark.parametrize("materializes", [True, False])
def test_sgd_takes_the_same_step_whether_or_not_master_gradients_are_materialized(materializes, device):
    params, twins = make(device)
    ours = FusedSGD(params, 0.1, 0.9, materialize_master_grads=materializes)
    run(range(2), params, ours, twins, torch.optim.SGD(twins, 0.1, 0.9))
    assert_follows(params, twins)


def test_sgd_can_decay_after_the_momentum(device):
    params, twins = make(device)
    ours = FusedSGD(params, 0.1, 0.9, weight_decay=0.2, wd_after_momentum=True)
    theirs = torch.optim.SGD(twins, 0.1, 0.9)
    for step in range(5):
        for twin in twins:
            twin.data *= 1 - 0.1 * 0.2
        run([step], params, ours, twins, theirs)
    assert_follows(params, twins)


def test_without_bias_correction_the_first_step_has_a_known_size(device):
    param = torch.nn.Parameter(torch.zeros(5, device=device))
    param.grad = torch.full_like(param, 2.0)
    FusedAdam([param], lr=1.0, bias_correction=False).step()
    assert_follows([param], [torch.full((5,), -0.1 / math.sqrt(0.001), dtype=torch.float64)])


def test_an_empty_parameter_after_a_full_one_leaves_it_trained(device):
    params, twins = make(device, shapes=[(4,), (0,)])
    run([0], params, FusedAdam(params), twins, torch.optim.Adam(twins))
    assert_follows(params, twins)


def test_more_parameters_than_one_launch_holds(device):
    params, twins = make(device, shapes=[(n % 7,) for n in range(330)])
    run(range(2), params, FusedAdam(params), twins, torch.optim.Adam(twins))
    assert_follows(params, twins)


def test_any_strides_and_offsets(device):
    flat = torch.randn(12000, device=device)
    before = flat.clone()
    views = [flat[1:4200], flat[5000:5600].view(20, 30).T, flat[6000:6600].view(20, 30)[::2, :7]]
    params = [torch.nn.Parameter(view) for view in views]
    twins = [torch.nn.Parameter(view.cpu().double()) for view in views]
    run(range(3), params, FusedAdam(params), twins, torch.optim.Adam(twins))
    assert_follows(params, twins)
    assert (flat != before).sum() == sum(view.numel() for view in views)


def test_masters_keep_what_bf16_would_lose_and_remainders_are_the_same_masters(device):
    params, twins = make(device, BF16)
    split, _ = make(device, BF16)
    ours = FusedAdam(params, lr=1e-4, master_weights=True)
    halves = FusedAdam(split, lr=1e-4, master_weights=True, store_param_remainders=True)
    run(range(100), params, ours, twins, torch.optim.Adam(twins, lr=1e-4))
    run(range(100), split, halves)
    masters = [ours.get_unscaled_state(param, "master_param") for param in params]
    assert_follows(masters, twins)
    for param, high, master in zip(params, split, masters, strict=True):
        assert torch.equal(param, master.bfloat16())
        low = halves.get_unscaled_state(high, "master_param")
        joined = ((high.detach().view(torch.int16).int() << 16) + low.int()).view(torch.float32)
        torch.testing.assert_close(joined, master, rtol=3e-7, atol=1e-9)


def test_a_nan_reaches_a_parameter_that_has_a_remainder(device):
    params, _ = make(device, BF16, [(4,)])
    params[0].grad = torch.full_like(params[0], math.nan)
    FusedAdam(params, master_weights=True, store_param_remainders=True).step()
    assert params[0].isnan().all()


@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 8), (FP16, 11), (FP8, 4)])
def test_narrow_moments_follow_torch_at_any_scale_of_gradients(device, dtype, bits):
    params, twins = make(device, shapes=[(2, 2100)])
    start = twins[0].detach().clone()
    options = {"betas": (0.9, 0.95), "eps": 1e-20}
    ours = FusedAdam(params, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype, **options)
    theirs = torch.optim.Adam(twins, **options)
    for step in range(100):
        give_gradients(step, params, twins, size=1e-9)
        ours.step()
        theirs.step()
    assert ours.state[params[0]]["exp_avg_sq"].dtype == dtype
    # Each rounding errs by under 2^(1 - bits), without bias, and a moment remembers some ten of them.
    assert (params[0].cpu() - twins[0]).norm() < 2 * 2.0**-bits * (twins[0] - start).norm()


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_a_narrow_moment_decays_by_less_than_its_precision(device, dtype):
    params, _ = make(device, shapes=[(4096,)])
    ours = FusedAdam(params, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    ours.set_scaled_state(params[0], "exp_avg_sq", torch.full((4096,), 1.25))
    params[0].grad = torch.zeros_like(params[0])
    for _ in range(100):
        ours.step()
    assert ours.get_unscaled_state(params[0], "exp_avg_sq").mean().item() == pytest.approx(1.25 * 0.999**100, rel=0.01)


def test_a_second_moment_far_below_its_neighbours_does_not_become_zero(device):
    params, twins = make(device, shapes=[(128,)])
    ours = FusedAdam(params, exp_avg_dtype=FP8, exp_avg_sq_dtype=FP8)
    params[0].grad = torch.tensor([1.0] + [1e-4] * 127, device=device)
    ours.step()
    params[0].grad.zero_()
    ours.step()
    assert (params[0].cpu() - twins[0]).abs().max() < 2e-3  # Two steps, of at most the rate.


@pytest.mark.parametrize("case", [*FORMATS, "sgd"])
def test_a_state_dict_resumes_bit_for_bit(device, case):
    dtype, options = FORMATS.get(case, (BF16, {"master_weights": True, "momentum": 0.9, "dampening": 0.5}))
    kind = FusedSGD if case == "sgd" else FusedAdam
    params, _ = make(device, dtype)
    first = kind(params, 0.01, **options)
    run(range(5), params, first)
    torch.save(first.state_dict(), file := io.BytesIO())
    resumed = copy.deepcopy(params)
    second = kind(resumed, 0.5, **options)
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    assert saved["version"] == 1
    second.load_state_dict(saved)
    copied, third = copy.deepcopy((params, first))
    for members, optimizer in (params, first), (resumed, second), (copied, third):
        run(range(5, 10), members, optimizer)
    for other, optimizer in (resumed, second), (copied, third):
        torch.testing.assert_close(other, params, rtol=0, atol=0)
        torch.testing.assert_close(optimizer.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


def test_adam_continues_from_torchs_state_dict(device):
    params, twins = make(device)
    theirs = torch.optim.AdamW(twins, lr=0.01)
    run(range(5), twins, theirs)
    for param, twin in zip(params, twins, strict=True):
        param.data.copy_(twin)
    ours = FusedAdam(params)
    ours.load_state_dict(theirs.state_dict())
    run(range(5, 10), params, ours, twins, theirs)
    assert_follows(params, twins)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(version=2), "version is 2, and this release reads version 1. Upgrade"),
        (lambda saved: saved["state"][4].update(exp_avg=torch.ones(3)), r"exp_avg of parameter 4 .* shape \[3\]"),
        (lambda saved: saved["state"][3].pop("exp_avg_sq"), "exp_avg_sq of parameter 3 is None"),
        (lambda saved: saved["param_groups"][0].update(weight_decay=0.1, decoupled_weight_decay=False), "adam_w_mode"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"groups of \[4\] parameters"),
        (lambda saved: saved["param_groups"][0].update(betas=(0.9, 1.0)), r"betas is \(0.9, 1.0\)"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(damage, message):
    params, twins = make("cpu")
    ours, theirs = FusedAdam(params), torch.optim.Adam(twins)
    run([0], params, ours, twins, theirs)
    saved = copy.deepcopy(ours.state_dict())
    run([1], params, ours, twins, theirs)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    run([2], params, ours, twins, theirs)
    assert_follows(params, twins)


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_max_grad_norm_clips_over_all_groups(device, limit):
    params, twins = make(device)
    ours, theirs = FusedSGD(two_groups(params), 0.1, max_grad_norm=limit), torch.optim.SGD(two_groups(twins), 0.1)
    give_gradients(0, params, twins)
    norm = torch.nn.utils.clip_grad_norm_(twins, limit)
    ours.step()
    theirs.step()
    assert_follows([*params, ours.grad_norm], [*twins, norm])


@pytest.mark.parametrize("capturable", [False, True])
def test_grad_scaler_unscales_and_skips(device, capturable):
    params, twins = make(device)
    ours, theirs = FusedAdam(params, eps=1.0, capturable=capturable, max_grad_norm=30), torch.optim.Adam(twins, eps=1.0)
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=1024)
    for step in range(4):
        give_gradients(step, params, twins)
        for param in params:
            param.grad = scaler.scale(param.grad)
        if step == 1:
            params[-1].grad[1, 7] = math.inf
        else:
            torch.nn.utils.clip_grad_norm_(twins, 30)
            theirs.step()
        scaler.step(ours)
        scaler.update()
    assert_follows(params, twins)
    assert int(ours.param_groups[0]["step"]) == 3


def test_decoupled_gradients_may_be_wider_than_their_parameters(device):
    params, twins = make(device, BF16)
    ours = FusedAdam(params, master_weights=True, use_decoupled_grad=True)
    give_gradients(0, twins)
    for param, twin in zip(params, twins, strict=True):
        param.decoupled_grad = twin.grad.float().to(device)
    ours.step()
    torch.optim.Adam(twins).step()
    assert_follows([ours.state[param]["master_param"] for param in params], twins)
    ours.zero_grad()
    assert params[0].decoupled_grad is None


@pytest.mark.parametrize("recipe", [ng.recipe.Float8CurrentScaling(), ng.recipe.MXFP8BlockScaling()])
def test_a_quantized_weight_is_the_rounding_of_its_master(device, recipe):
    with ng.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        weight = ng.Linear(32, 64, params_dtype=BF16, device=device).weight
    twins = [torch.nn.Parameter(weight.get_high_precision_init_val().double())]
    ours = FusedAdam([weight], master_weights=True)
    run(range(10), [weight], ours, twins, torch.optim.Adam(twins))
    assert_follows([ours.state[weight]["master_param"]], twins)
    assert isinstance(weight, ng.QuantizedTensor)
    torch.testing.assert_close(weight.float().cpu().double(), twins[0].detach(), rtol=2**-4 + 2**-7, atol=1e-5)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_state_that_is_cleared_starts_again(steps):
    params, twins = make("cpu")
    ours, theirs = FusedSGD(params, 0.1, 0.9, 0.5), torch.optim.SGD(twins, 0.1, 0.9, 0.5)
    run(range(steps), params, ours, twins, theirs)
    ours.state[params[1]].clear()
    theirs.state[twins[1]].clear()
    run(range(2), params, ours, twins, theirs)
    assert_follows(params, twins)


def test_a_step_between_forward_and_backward_is_caught():
    params, _ = make("cpu", shapes=[(4,)])
    loss = (params[0] ** 2).sum()
    run([0], params, FusedAdam(params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"lr": -1.0}, "FusedAdam: lr is -1.0"),
        (FusedAdam, {"eps": math.nan}, "FusedAdam: eps is nan"),
        (FusedAdam, {"betas": 0.9}, "betas is 0.9. Pass 2 numbers"),
        (FusedAdam, {"amsgrad": True}, "amsgrad is True"),
        (FusedAdam, {"exp_avg_dtype": torch.int8}, "exp_avg_dtype is torch.int8"),
        (FusedAdam, {"store_param_remainders": True}, "Pass master_weights=True"),
        (FusedSGD, {"lr": 0.1, "nesterov": True}, "FusedSGD: nesterov is True, with momentum 0"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        kind(make("cpu")[0], **options)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (torch.ones(5), r"the gradient of b has shape \[5\]"),
        (torch.ones(4).double(), "the gradient of b has dtype float64"),
        (torch.ones(4).to_sparse(), "the gradient of b is sparse"),
    ],
)
def test_a_bad_gradient_is_named_and_nothing_moves(gradient, message):
    params, twins = make("cpu", shapes=[(4,), (4,)])
    ours = FusedAdam(zip("ab", params, strict=True), use_decoupled_grad=True)
    params[0].decoupled_grad, params[1].decoupled_grad = torch.ones(4), gradient
    with pytest.raises(ValueError, match=message):
        ours.step()
    assert_follows(params, twins, 0)
    assert ours.param_groups[0]["step"] == 0


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_captured_step_counts_and_reads_its_rate_on_the_device():
    params, twins = make("cuda")
    ours, theirs = FusedAdam(params, capturable=True), torch.optim.Adam(twins)
    run([0], params, ours, twins, theirs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for rate in 0.01, 0.02, 0.005:
        ours.param_groups[0]["lr"].fill_(rate)
        theirs.param_groups[0]["lr"] = rate
        graph.replay()
        theirs.step()
    assert_follows(params, twins)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["remainders", "narrow"])
def test_a_gpu_rounds_as_the_cpu_does(case):
    dtype, options = FORMATS[case]
    results = []
    for device in "cpu", "cuda":
        params, _ = make(device, dtype)
        run(range(3), params, ours := FusedAdam(params, **options))
        results.append(ours.get_unscaled_state(params[-1], "exp_avg_sq").cpu())
    assert (results[0] != results[1]).float().mean() < 0.01  # A GPU fuses multiplies with adds.


@pytest.mark.gpu
@pytest.mark.huge
def test_a_parameter_of_more_than_four_billion_elements():
    param = torch.nn.Parameter(torch.zeros(2**32 + 5, dtype=BF16, device="cuda"))
    param.grad = torch.zeros_like(param)
    param.grad[-3:] = 2
    ours = FusedAdam([param], lr=0.25, exp_avg_dtype=FP8, exp_avg_sq_dtype=FP8, max_grad_norm=100)
    ours.step()
    assert param[-4:].tolist() == [0, -0.25, -0.25, -0.25]
    assert not param[: 2**20].any()
    assert ours.grad_norm.item() == pytest.approx(math.sqrt(12))
