"""The convolutions through PyTorch, with all their gradients, against direct sums in float64."""

import itertools
from functools import partial

import torch

import narrowgauge.torch as ng
from support import direct_conv, fft_conv, modal
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.cases import for_all
from support.signals import REAL, normal

FP32, FP64 = REAL[2:]


def signal_sizes(case, most=600):
    """A dtype, a batch and a length. Bounds on a row's norm leave 16 bits no room for a few samples that cancel."""
    dtype = case.dtype(REAL)
    batch, length = case.size(3), case.size(most)
    return dtype, batch, length + 64 if dtype.itemsize == 2 and length else length


def grouping(case, least=1):
    groups = case.between(least, least + 2)
    return groups * case.between(1, 3), groups


def many_taps(case, dtype, most):
    return case.size(most, 17 if dtype.itemsize == 2 else 1)


@for_all
def test_short_convolution(case):
    dtype, batch, (channels, groups), taps = case.dtype(REAL), case.size(3), grouping(case), case.pick([4, 1, 7])
    inputs = {"x": normal(dtype, batch, channels, case.size(600)), "weight": normal(dtype, groups, taps)}
    for name, shape in (("bias", [channels]), ("initial_state", [batch, channels, taps - 1])):
        inputs |= {name: normal(dtype, *shape)} if case.flag() else {}
    # The final state's gradient is added to one that is already rounded, which 16 bits would show.
    return_state = dtype.itemsize > 2 and bool(case.flag())
    direct_conv.check_elements(case.scattered(ng.causal_conv1d), case.device, inputs, return_state=return_state)


@for_all
def test_longer_convolution(case):
    (dtype, batch, length), (channels, groups) = signal_sizes(case), grouping(case)
    taps = many_taps(case, dtype, 130)
    inputs = {"x": normal(dtype, batch, channels, length), "weight": normal(dtype, groups, taps, scale=taps**-0.5)}
    direct_conv.check_rows(case.scattered(ng.causal_conv), direct_conv.exact_conv, case.device, inputs)


@for_all
def test_back_to_back(case):
    (dtype, batch, length), (channels, groups) = signal_sizes(case), grouping(case, 4)
    taps = many_taps(case, dtype, 70)
    inputs = {
        "x": normal(dtype, batch, 3 * channels, length),
        "projection_weight": normal(dtype, 3 * channels, 3, scale=0.6),
        "mixer_weight": normal(dtype, groups, taps, scale=taps**-0.5),
    }
    inputs |= {"initial_state": normal(dtype, batch, 3 * channels, taps + 1)} if case.flag() else {}
    direct_conv.check_rows(case.scattered(ng.b2b_causal_conv1d), direct_conv.exact_b2b, case.device, inputs)


@for_all
def test_decoding_steps(case):
    dtype, batch, channels, taps = case.dtype(REAL), case.size(3), case.size(130, 1), case.size(9, 1)
    x, weight = normal(dtype, batch, channels, case.size(9)), normal(dtype, channels, taps)
    history = normal(dtype, batch, channels, taps - 1)

    def step(x, state, weight):
        return ng.causal_conv1d_update(x, state, weight, tap_order="fir"), state

    y, state = case.scattered(step)(*(tensor.to(case.device, copy=True) for tensor in (x, history, weight)))

    exact, final = direct_conv.exact_conv(x.double(), weight.double(), None, history.double(), return_state=True)
    size = direct_conv.exact_conv(x.double().abs(), weight.double().abs(), None, history.double().abs())
    assert_within(y, exact, rounded(exact, 32 * (2.0**-53 if dtype == FP64 else U) * size, dtype))
    assert_same_bits(state, final.to(dtype))


@for_all
def test_fft_convolution(case):
    (dtype, batch, length), (channels, groups), centred = signal_sizes(case, 1100), grouping(case), case.flag()
    op = ng.fft_conv1d if centred else partial(ng.fft_causal_conv1d, tap_order="fir")
    taps = min(many_taps(case, dtype, 1100), max(length, 1))
    problem = fft_conv.random_problem((batch, channels, length), (groups, taps), dtype)
    results = fft_conv.differentiate(case.scattered(op), case.device, *problem)
    fft_conv.assert_all_close(results, fft_conv.reference(*problem, centred=centred))


@for_all
def test_fft_convolution_of_images(case):
    sizes = [case.size(20), case.size(20)]
    taps = [case.size(max(min(size, 5), 1), 1) for size in sizes]
    problem = fft_conv.random_problem((case.size(2), 2, *sizes), (case.between(1, 2), *taps), case.dtype([FP32, FP64]))
    results = fft_conv.differentiate(case.scattered(ng.fft_conv2d), case.device, *problem)
    fft_conv.assert_all_close(results, fft_conv.reference(*problem, centred=True), axes=2)


@for_all
def test_fft_convolution_of_packed_sequences(case):
    offsets = [0, *itertools.accumulate(case.size(300) for _ in range(case.size(4, 1)))]
    channels, groups = grouping(case)
    problem = fft_conv.random_problem((channels, offsets[-1]), (groups, case.size(300, 1)), case.dtype([FP32, FP64]))
    cu_seqlens = torch.tensor(offsets, dtype=case.pick([torch.int32, torch.int64]), device=case.device)
    op = partial(case.scattered(ng.packed_fft_causal_conv1d), cu_seqlens=cu_seqlens, tap_order="fir")
    results = fft_conv.differentiate(op, case.device, *problem)
    fft_conv.assert_all_close(results, fft_conv.packed_reference(*problem, offsets))


@for_all
def test_implicit_filter(case):
    dtype, length = case.dtype([FP32, FP64]), case.size(2100)
    log_poles, residues = modal.make_modes(case.size(4), case.size(20, 1), dtype, rates=(1e-4, 0.1))
    residues, grad = residues.abs(), normal(dtype, len(log_poles), length).abs()  # So that no sum cancels.
    inputs = {"log_poles": log_poles.to(case.device), "residues": residues.to(case.device)}
    op = case.scattered(ng.implicit_filter)
    (h,), gradients = modal.differentiate(lambda **modes: [op(**modes, length=length)], inputs, [grad])
    (exact,), exact_gradients = modal.exact_filter(log_poles, residues, grad)
    modal.assert_near(h, exact, modal.BOUNDS[dtype], "h")
    for name, gradient in gradients.items():
        modal.assert_near(gradient, exact_gradients[name], modal.BOUNDS[dtype], f"the gradient of {name}")


@for_all
def test_modal_mixer(case):
    def mixer(history, modes, **arguments):
        y, final = ng.modal_mixer(**arguments, tap_order="fir", initial_state=(history, modes), return_state=True)
        return y, *final

    dtype, batch, length = signal_sizes(case)
    channels = case.size(9, 6 if dtype.itemsize == 2 else 2)
    inputs = modal.make_inputs(dtype, length, batch, channels, modes=case.pick([16, 5]))
    upstream, on_device = modal.upstream_for(inputs), {name: x.to(case.device) for name, x in inputs.items()}
    exact = modal.differentiate(modal.exact_mixer, modal.in_float64(inputs), upstream)
    modal.assert_mixer_near(modal.differentiate(case.scattered(mixer), on_device, upstream), exact, dtype)
