"""The copy between channel-first and sequence-first."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["rearrange"]
__getattr__ = missing(__name__)


@also_an_operator
def rearrange(x: torch.Tensor, bhl_to_lbh: bool) -> torch.Tensor:
    """From [batch, channels, length] to [length, batch, channels] if `bhl_to_lbh`, and otherwise the reverse."""
    return ng.rearrange(x, bhl_to_lbh)
