"""The centred convolution of signals."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["fft_conv1d"]
__getattr__ = missing(__name__)


@also_an_operator
def fft_conv1d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """y[t] is the sum of weight[j] * x[t + taps // 2 - j], for `x` of [batch, channels, length]."""
    return ng.fft_conv1d(x, weight)
