"""Hyena's long filter."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["implicit_filter"]
__getattr__ = missing(__name__)


@also_an_operator
def implicit_filter(glogp: torch.Tensor, R: torch.Tensor, L: int) -> torch.Tensor:
    """h[d, t] is the sum over s of R[d, s] * exp(glogp[d, s] * t), for t from 0 to L - 1."""
    return ng.implicit_filter(glogp, R, L)
