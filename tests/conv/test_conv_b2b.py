"""b2b_causal_conv1d."""

import pytest
import scipy.signal
import torch

import narrowgauge.torch as ng
from support.bounds import assert_same_bits
from support.direct_conv import ORDERS, check_rows, differentiate, exact_b2b, in_order
from support.signals import BOUNDS, REAL, assert_rows_close, normal

BF16, F16, F32, F64 = REAL


def make(dtype, taps, length, order="first", batch=2, channels=4, groups=None, state=False, skip=True, weights=None):
    inputs = {
        "x": in_order(normal(dtype, batch, 3 * channels, length), order),
        "projection_weight": normal(weights or dtype, 3 * channels, taps[0], scale=taps[0] ** -0.5),
        "mixer_weight": normal(weights or dtype, groups or channels, taps[1], scale=taps[1] ** -0.5),
    }
    if skip:
        inputs["skip"] = normal(weights or dtype, channels, scale=0.5)
    if state:
        inputs["initial_state"] = normal(dtype, batch, 3 * channels, sum(taps) - 2)
    return inputs


def check(device, inputs, **options):
    check_rows(ng.b2b_causal_conv1d, exact_b2b, device, inputs, **options)


def on(device, inputs):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@pytest.mark.parametrize("length", [1, 2, 9, 255, 257, 512, 513, 1023, 1024, 1025, 2049, 4097, 8194])
@pytest.mark.parametrize(("dtype", "taps"), [(BF16, (3, 128)), (F32, (3, 7))])
def test_every_length(device, dtype, taps, length):
    check(device, make(dtype, taps, length))


@pytest.mark.parametrize(
    ("dtype", "taps"),
    [
        (BF16, (1, 1)),
        (BF16, (3, 7)),
        (F16, (2, 17)),
        (F16, (10, 65)),
        (BF16, (32, 256)),
        (F32, (9, 256)),
        (F64, (3, 33)),
        (BF16, (33, 7)),
        (F16, (3, 257)),
        (F32, (3, 600)),
    ],
)
@pytest.mark.parametrize("state", [False, True])
def test_every_width_and_type(device, dtype, taps, state):
    check(device, make(dtype, taps, 1100, batch=1, state=state, skip=state), return_state=state)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_a_state_longer_than_the_input(device, length):
    check(device, make(F32, (3, 7), length, state=True), return_state=True)


@pytest.mark.parametrize("order", ORDERS)
def test_grouped_fp32_filters_in_every_layout(device, order):
    inputs = make(BF16, (3, 7), 300, order, channels=8, groups=2, weights=F32)
    check(device, inputs)
    actual, _ = differentiate(ng.b2b_causal_conv1d, on(device, inputs), {"tap_order": "fir"})
    assert actual["y"].permute(ORDERS[order]).is_contiguous()
    assert actual["grad_x"].stride() == inputs["x"].stride()


@pytest.mark.parametrize(
    ("dtype", "taps", "channels", "length", "state"),
    [
        (BF16, (3, 7), 24, 1025, True),
        (BF16, (3, 7), 17, 2, True),
        (BF16, (3, 128), 16, 4200, False),
        (BF16, (3, 128), 19, 1100, True),
        (F16, (10, 20), 10, 1100, True),
        (BF16, (1, 256), 20, 1300, False),
    ],
)
def test_teams_of_channels_last(device, dtype, taps, channels, length, state):
    """Vectors of each width, a last team that overlaps the one before, and teams that shared memory makes smaller."""
    batch = 1 if length > 1200 else 2
    check(device, make(dtype, taps, length, "last", batch, channels, state=state), return_state=state)


@pytest.mark.parametrize("gradient_order", ["first", "time_major"])
def test_a_team_takes_a_slice_of_channels_and_a_gradient_in_another_order(device, gradient_order):
    inputs = make(BF16, (3, 7), 300, "last", channels=16)
    wider = in_order(normal(BF16, 2, 56, 300), "last").to(device)
    inputs["x"] = wider[:, 1:49]
    check(device, inputs, upstream=[in_order(normal(BF16, 2, 16, 300), gradient_order)])


def test_correlation_order_against_scipy(device):
    inputs = make(F64, (3, 33), 200, batch=1, channels=1)
    x, projection, mixer, skip = (tensor.numpy() for tensor in inputs.values())

    def correlate(signal, taps):
        return scipy.signal.correlate(signal, taps, method="direct")[: len(signal)]

    gate, key, value = map(correlate, x[0], projection)
    expected = gate * (correlate(key * value, mixer[0]) + skip * key * value)
    actual, upstream = differentiate(ng.b2b_causal_conv1d, on(device, inputs), {"tap_order": "correlation"})
    assert_rows_close(actual["y"][0, 0], torch.from_numpy(expected), BOUNDS[F64])

    def exact(projection_weight, mixer_weight, **others):
        return exact_b2b(projection_weight=projection_weight.flip(-1), mixer_weight=mixer_weight.flip(-1), **others)

    for name, value in differentiate(exact, inputs, {}, [upstream[0].cpu()])[0].items():
        assert_rows_close(actual[name], value, BOUNDS[F64], name)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_chunks_of_any_size_give_one_pass(device, dtype):
    inputs = make(dtype, (3, 128) if dtype == BF16 else (3, 7), 1500)
    x, *parameters = on(device, inputs).values()
    state, pieces = None, []
    for chunk in x.split([1, 2, 0, 1100, 1, 396], -1):
        y, state = ng.b2b_causal_conv1d(chunk, *parameters, tap_order="fir", initial_state=state, return_state=True)
        pieces.append(y)
    assert_rows_close(torch.cat(pieces, -1), exact_b2b(*(t.double() for t in inputs.values())), BOUNDS[dtype])


def test_results_repeat_and_a_nan_stays_in_its_row(device):
    inputs = on(device, make(BF16, (3, 128), 5000))
    clean, upstream = differentiate(ng.b2b_causal_conv1d, inputs, {"tap_order": "fir"})
    inputs["x"][1, 9:] = torch.nan
    actual, _ = differentiate(ng.b2b_causal_conv1d, inputs, {"tap_order": "fir"}, upstream)
    assert actual["y"][1, 3].isnan().all()
    for name, value in actual.items():
        if value.dim() == 3:
            assert_same_bits(value[0].detach(), clean[name][0].detach(), name)
        value, expected = (t.detach()[1] if t.dim() == 3 else t for t in (value, clean[name]))
        assert_same_bits(value[: len(value) * 3 // 4], expected[: len(value) * 3 // 4], name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 11, 9)}, r"x has shape \[2, 11, 9\]. Pass three interleaved channels"),
        ({"projection_weight": torch.ones(5, 3)}, r"projection_weight has shape \[5, 3\], but there are 12 channels"),
        ({"mixer_weight": torch.ones(12, 7)}, r"mixer_weight has shape \[12, 7\], but there are 4 channels"),
        ({"skip": torch.ones(2)}, r"skip has shape \[2\]"),
        ({"initial_state": torch.ones(2, 12, 6)}, r"initial_state has shape \[2, 12, 6\]. .* \[2, 12, 8\]"),
        ({"initial_state": torch.ones(2, 12, 8, dtype=F16)}, "initial_state has dtype float16"),
    ],
)
def test_bad_input_is_named(device, changes, message):
    with pytest.raises(ValueError, match=f"b2b_causal_conv1d: {message}"):
        ng.b2b_causal_conv1d(**on(device, make(F32, (3, 7), 9) | changes), tap_order="fir")
