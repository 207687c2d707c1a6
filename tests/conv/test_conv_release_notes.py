"""Faults that subquadratic-ops' release notes list as fixed, and the ranges that they promise."""

import pytest
import torch

import narrowgauge.torch as ng
from support import fft_conv
from support.direct_conv import check_rows, exact_b2b, exact_conv, in_order
from support.signals import REAL, normal

BF16, F16, F32, F64 = REAL


def problem(dtype, taps, length, order, channels=4):
    x = in_order(normal(dtype, 2, channels, length), order)
    return {"x": x, "weight": normal(dtype, channels, taps, scale=taps**-0.5), "bias": normal(dtype, channels)}


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("taps", [2, 64, 65, 66, 126, 127, 128])
def test_wide_float64_filters_on_channels_last(device, taps, activation):
    """There, SiLU was silently wrong from 66 taps and left its memory at 127."""
    check_rows(ng.causal_conv1d, exact_conv, device, problem(F64, taps, 300, "last"), activation=activation)


@pytest.fixture
def poisoned_allocations(monkeypatch):
    """PyTorch then fills what it allocates with NaN, and a workspace's bytes with 255, which are NaN too."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("taps", [4, 40])
def test_weight_gradients_read_nothing_that_was_not_written(device, taps, order):
    """There, they did for lengths that end inside a tile."""
    for length in (1, 3, 129, 515, 1031):
        check_rows(ng.causal_conv1d, exact_conv, device, problem(BF16, taps, length, order, 8), activation="silu")


@pytest.mark.parametrize("taps", [(2, 2), (5, 9), (31, 5), (9, 31), (32, 256)])
def test_back_to_back_widths_are_whole_ranges(device, taps):
    inputs = {
        "x": normal(F32, 1, 6, 300),
        "projection_weight": normal(F32, 6, taps[0], scale=taps[0] ** -0.5),
        "mixer_weight": normal(F32, 2, taps[1], scale=taps[1] ** -0.5),
        "skip": normal(F32, 2),
    }
    check_rows(ng.b2b_causal_conv1d, exact_b2b, device, inputs)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("length", [16, 4096])
def test_the_centred_convolution_in_every_type_at_both_ends_of_its_sizes(device, length, dtype):
    given = fft_conv.random_problem((1, 2, length), (2, length), dtype)
    results = fft_conv.differentiate(ng.fft_conv1d, device, *given)
    fft_conv.assert_all_close(results, fft_conv.scipy_reference(*given, centred=True))
