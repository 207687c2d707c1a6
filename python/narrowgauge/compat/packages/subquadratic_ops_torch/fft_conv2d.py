"""The centred convolution of images."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["fft_conv2d"]
__getattr__ = missing(__name__)


@also_an_operator
def fft_conv2d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`weight` is [channels, rows, columns], which 1 or the batch may precede. Each axis is centred on taps // 2."""
    return ng.fft_conv2d(x, weight)
