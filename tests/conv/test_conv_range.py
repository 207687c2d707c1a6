"""FP16 signals and results, with filters and intermediate signals far outside FP16's range."""

import pytest
import torch

import narrowgauge.torch as ng
from support.direct_conv import check_rows, exact_b2b, exact_conv, in_order, run_both
from support.signals import assert_rows_close, normal

F16, F32 = torch.float16, torch.float32


def upstream(like, scale):
    return [normal(F16, *like.shape, scale=scale)]


@pytest.mark.parametrize(("signal", "taps_size"), [(1e-3, 1e6), (1e3, 1e-6)])
@pytest.mark.parametrize(("taps", "order"), [(32, "first"), (32, "last"), (300, "first")])
def test_filters_of_any_size(device, taps, order, signal, taps_size):
    inputs = {
        "x": in_order(normal(F16, 1, 16 if order == "last" else 2, 1100, scale=signal), order),
        "weight": normal(F32, 2, taps, scale=taps_size * taps**-0.5),
    }
    check_rows(ng.causal_conv1d, exact_conv, device, inputs, upstream(inputs["x"], signal))


@pytest.mark.parametrize("late", [1e-9, 1e9])
def test_a_filter_whose_pieces_differ_in_size(device, late):
    weight = normal(F32, 2, 600, scale=0.05 / max(late, 1))
    weight[:, 256:] *= late
    check_rows(ng.causal_conv1d, exact_conv, device, {"x": normal(F16, 1, 2, 1100), "weight": weight})


@pytest.mark.parametrize(("signal", "bias", "gradient"), [(1e-3, 0.0, 3e-7), (1.0, -16.0, 1e3)], ids=["tiny", "flat"])
@pytest.mark.parametrize(("order", "packed"), [("first", False), ("last", False), ("first", True)])
def test_small_gradients_through_silu(device, order, packed, signal, bias, gradient):
    """The product of the gradient and SiLU's slope is subnormal in FP16, or the slope alone is."""
    channels = 16 if order == "last" else 2
    inputs = {
        "x": in_order(normal(F16, 1, channels, 1100, scale=signal), order),
        "weight": normal(F32, channels, 32, scale=0.1 / signal),
        "bias": torch.full([channels], bias),
    }
    options = {"seq_idx": torch.arange(1100, dtype=torch.int32)[None] // 400} if packed else {}
    gradients = upstream(inputs["x"], gradient)
    actual, expected, _ = run_both(
        ng.causal_conv1d, exact_conv, device, inputs, options | {"activation": "silu"}, gradients
    )
    for name in ("grad_x", "grad_weight", "grad_bias"):
        assert_rows_close(actual[name], expected[name], 1e-3, name)


def mixer_inputs(taps, length, x, projection=(1.0, 1.0, 1.0), mixer=1.0):
    """`x` and `projection` are the sizes of the gate, the key and the value."""
    sizes = [torch.tensor(triple * 2)[:, None] for triple in (x, projection)]
    return {
        "x": (normal(F32, 1, 6, length) * sizes[0]).half(),
        "projection_weight": normal(F32, 6, 3, scale=0.6) * sizes[1],
        "mixer_weight": normal(F32, 2, taps, scale=mixer * taps**-0.5),
        "skip": normal(F32, 2, scale=0.5 * mixer),
    }


@pytest.mark.parametrize(
    ("sizes", "gradient"),
    [
        pytest.param({"x": (1e-3, 300.0, 300.0)}, 1e-2, id="large u"),
        pytest.param({"x": (1e3, 1e-3, 1e-3)}, 1e3, id="small u"),
        pytest.param({"x": (1.0, 1.0, 1.0), "projection": (1e-20, 1e4, 1e4), "mixer": 1e12}, 1.0, id="large mixer"),
        pytest.param({"x": (1.0, 1.0, 1.0), "projection": (1e20, 1e-4, 1e-4), "mixer": 1e-12}, 1.0, id="small mixer"),
    ],
)
@pytest.mark.parametrize("taps", [7, 128, 257])
def test_mixers_with_stages_of_any_size(device, taps, sizes, gradient):
    inputs = mixer_inputs(taps, 1100, **sizes)
    check_rows(ng.b2b_causal_conv1d, exact_b2b, device, inputs, upstream(inputs["x"][:, ::3], gradient))


@pytest.mark.parametrize("rising", [False, True])
def test_a_mixer_whose_stages_change_size_along_the_row(device, rising):
    """u goes from 1e-6 to 1e6, or back, while the gate and the gradient make up for half of that each."""
    inputs = mixer_inputs(7, 4100, (1.0, 1.0, 1.0))
    ramp = torch.logspace(-3, 3, 4100) ** (1 if rising else -1)
    inputs["x"] = (inputs["x"] * torch.stack([ramp**-1, ramp, ramp] * 2)).half()
    check_rows(ng.b2b_causal_conv1d, exact_b2b, device, inputs, [(normal(F32, 1, 2, 4100) / ramp).half()])


def test_an_infinity_does_not_turn_its_neighbours_into_wrong_numbers(device):
    inputs = mixer_inputs(7, 3000, (1.0, 1.0, 1.0))
    expected = exact_b2b(*(tensor.double() for tensor in inputs.values()))
    inputs["x"][0, 1, 500] = torch.inf
    y = ng.b2b_causal_conv1d(*(tensor.to(device) for tensor in inputs.values()), tap_order="fir").cpu()
    assert y[0, 0, 1100:].isfinite().all()
    assert y[0, 1].isfinite().all()
    assert_rows_close(torch.where(y.isfinite(), y.double(), expected), expected, 1e-3)
