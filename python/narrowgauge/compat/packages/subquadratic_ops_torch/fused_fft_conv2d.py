"""The convolution of small images, which is centred on half of an FFT's size."""

import torch

import narrowgauge.torch as ng
from narrowgauge import _arguments
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["fused_fft_conv2d"]
__getattr__ = missing(__name__)


@also_an_operator
def fused_fft_conv2d(x: torch.Tensor, weight: torch.Tensor, fft_size: int) -> torch.Tensor:
    """`fft_conv2d` where tap `fft_size // 2` of each axis multiplies the current pixel, however many taps there are."""
    op = "fused_fft_conv2d"
    _arguments.choose(op, "fft_size", fft_size, (8, 16, 32, 64, 128))
    if x.dim() != 4 or weight.dim() not in (3, 4):
        raise ValueError(
            f"{op}: x has shape {list(x.shape)} and weight {list(weight.shape)}. Pass [batch, channels, height, width] "
            "and [1 or batch, channels, rows, columns]."
        )
    if 2 * max(x.shape[2], x.shape[3]) > fft_size:
        raise ValueError(
            f"{op}: x has shape {list(x.shape)}, and fft_size is {fft_size}. Pass an fft_size of twice the height and "
            "width or more, or call fft_conv2d."
        )
    # A filter of fft_size taps has its centre there. Taps past those reach no output.
    rows, columns = fft_size - weight.shape[-2], fft_size - weight.shape[-1]
    return ng.fft_conv2d(x, torch.nn.functional.pad(weight, (0, columns, 0, rows)) if rows or columns else weight)
