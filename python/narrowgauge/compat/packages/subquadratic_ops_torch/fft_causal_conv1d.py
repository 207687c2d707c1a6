"""The causal convolution with a long filter."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["fft_causal_conv1d"]
__getattr__ = missing(__name__)


@also_an_operator
def fft_causal_conv1d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """y[t] is the sum of weight[j] * x[t - j], for `x` of [batch, channels, length] and `weight` [channels, taps]."""
    return ng.fft_causal_conv1d(x, weight, tap_order="fir")
