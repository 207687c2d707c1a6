"""Hyena's short and medium mixers."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["b2b_causal_conv1d"]
__getattr__ = missing(__name__)


@also_an_operator
def b2b_causal_conv1d(
    x: torch.Tensor, weight_proj: torch.Tensor, weight_mixer: torch.Tensor, skip_bias: torch.Tensor
) -> torch.Tensor:
    """From interleaved triples, [batch, 3 * channels, length], to [batch, channels, length].

    In both filters the last tap multiplies the current sample.
    """
    return ng.b2b_causal_conv1d(x, weight_proj, weight_mixer, skip_bias, tap_order="correlation")
