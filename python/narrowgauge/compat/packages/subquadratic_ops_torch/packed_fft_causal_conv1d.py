"""The causal convolution of packed sequences. The original's name and order of arguments are not public."""

import torch

import narrowgauge.torch as ng
from narrowgauge import _arguments
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["packed_fft_causal_conv1d"]
__getattr__ = missing(__name__)


@also_an_operator
def packed_fft_causal_conv1d(
    x: torch.Tensor, weight: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, min_seqlen: int = 1
) -> torch.Tensor:
    """`fft_causal_conv1d` of each sequence of `x`, [channels, tokens], by itself.

    `min_seqlen` is a promise that changes no result. The kernels do not need it, and serve shorter sequences too.
    """
    op = "packed_fft_causal_conv1d"
    if _arguments.count(op, "min_seqlen", min_seqlen) > max(_arguments.count(op, "max_seqlen", max_seqlen), 1):
        raise ValueError(f"{op}: min_seqlen is {min_seqlen}. Pass at most max_seqlen, which is {max_seqlen}.")
    return ng.packed_fft_causal_conv1d(x, weight, cu_seqlens, max_seqlen, tap_order="fir")
