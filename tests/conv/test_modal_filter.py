"""implicit_filter against float64 and SciPy."""

import pytest
import scipy.signal
import torch

from narrowgauge.torch import implicit_filter
from support.bounds import assert_same_bits
from support.modal import BOUNDS, assert_near, differentiate, exact_filter, make_modes, powers
from support.signals import REAL


def run(device, log_poles, residues, grad):
    inputs = {"log_poles": log_poles.to(device), "residues": residues.to(device)}
    return differentiate(lambda **modes: [implicit_filter(**modes, length=grad.shape[1])], inputs, [grad])


def check(device, log_poles, residues, length):
    dtype = torch.promote_types(log_poles.dtype, residues.dtype)
    grad = torch.randn(len(log_poles), length).to(dtype)
    if dtype == torch.float16:
        grad /= 64  # Keeps the poles' gradients in range.
    (h,), gradients = run(device, log_poles, residues, grad)
    (exact,), exact_gradients = exact_filter(log_poles, residues, grad)
    assert [t.dtype for t in (h, *gradients.values())] == [dtype, log_poles.dtype, residues.dtype]
    assert_near(h, exact, BOUNDS[dtype], "h")
    for name, gradient in gradients.items():
        assert_near(gradient, exact_gradients[name], BOUNDS[gradient.dtype], f"the gradient of {name}")


# Steps have 128 samples, and spans 2,048. Past 32 spans, another kernel sums their shares.
@pytest.mark.parametrize("length", [1, 128, 129, 2047, 2048, 2049, 8194, 65_540])
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_matches_float64(device, dtype, length):
    check(device, *make_modes(3, 16, dtype, rates=(1e-4, 0.1)), length)


@pytest.mark.parametrize("modes", [1, 17, 64, 100])
def test_any_number_of_modes(device, modes):
    check(device, *make_modes(2, modes), 2100)


@pytest.mark.parametrize("rates", [(1e-9, 1e-6), (0.3, 4), (1e-7, 1e30)], ids=str)
def test_slow_and_fast_poles(device, rates):
    check(device, *make_modes(2, 16, rates=rates), 20_000)


def test_a_growing_pole_overflows_only_where_the_filter_does(device):
    check(device, torch.tensor([[2.0, -0.1]]), torch.ones(1, 2), 30)


def test_mixed_types_give_float32(device):
    log_poles, residues = make_modes(2, 16)
    check(device, log_poles.half(), residues.bfloat16(), 300)


def test_is_the_impulse_response_that_scipy_finds(device):
    log_poles, residues = make_modes(1, 16)
    impulse = scipy.signal.unit_impulse(3000)
    modes = zip(residues[0].tolist(), log_poles[0].double().exp().tolist(), strict=True)
    exact = sum(scipy.signal.lfilter([residue], [1, -pole], impulse) for residue, pole in modes)
    h = implicit_filter(log_poles.to(device), residues.to(device), 3000)
    assert_near(h[0], torch.from_numpy(exact), BOUNDS[torch.float32], "h")


def test_strides_and_nans_in_other_channels_change_no_bit(device):
    log_poles, residues = make_modes(3, 16)
    grad = torch.randn(3, 2100)
    (h,), gradients = run(device, log_poles, residues, grad)
    log_poles[1, 0] = grad[1, 5] = torch.nan
    (other,), other_gradients = run(device, *(t.T.contiguous().T for t in (log_poles, residues, grad)))
    assert other[1].isnan().all()
    for ours, expected in zip([other, *other_gradients.values()], [h, *gradients.values()], strict=True):
        assert_same_bits(ours[::2], expected[::2])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty(device, shape):
    (h,), gradients = run(device, *make_modes(shape[0], 4), torch.zeros(shape))
    assert h.shape == shape
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4), torch.zeros(4), 5), "log_poles has shape .* 2 dimensions"),
        ((torch.zeros(2, 4), torch.zeros(2, 3), 5), r"residues has shape \[2, 3\]"),
        ((torch.zeros(2, 4).long(), torch.zeros(2, 4), 5), "log_poles has dtype int64"),
        ((torch.zeros(2, 4).double(), torch.zeros(2, 4), 5), "residues has dtype float32. Convert it to float64"),
        ((torch.zeros(2, 0), torch.zeros(2, 0), 5), "log_poles has shape .* one mode or more"),
        ((torch.zeros(2, 4), torch.zeros(2, 4), -1), "length is -1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"implicit_filter: {message}"):
        implicit_filter(*arguments)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_far_end_of_a_filter_past_2_to_the_32():
    log_poles, residues = make_modes(4097, 2, torch.bfloat16, rates=(1e-7, 1e-6))
    grad = torch.randn(4097, 2**20, dtype=torch.bfloat16, device="cuda")
    (h,), gradients = run("cuda", log_poles, residues, grad)
    decay = powers(log_poles[-1].double(), 2**20)
    assert_near(h[-1], residues[-1].double() @ decay, BOUNDS[torch.bfloat16], "h")
    assert_near(gradients["residues"][-1], decay @ grad[-1].cpu().double(), BOUNDS[torch.bfloat16], "the gradient")
