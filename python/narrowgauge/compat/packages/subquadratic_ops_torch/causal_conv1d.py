"""The direct causal convolution."""

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._operators import also_an_operator

__all__ = ["causal_conv1d"]
__getattr__ = missing(__name__)


@also_an_operator
def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str = "identity",
    channel_last: bool = False,
) -> torch.Tensor:
    """activation(conv(x, weight) + bias), where the last tap multiplies the current sample.

    `x` is [batch, channels, length] and `weight` [channels, taps]; with `channel_last`, [batch, length, channels] and
    [taps, channels].
    """
    if not channel_last:
        return ng.causal_conv1d(x, weight, bias, tap_order="correlation", activation=activation)
    if x.dim() != 3 or weight.dim() != 2 or x.shape[2] != weight.shape[1]:
        raise ValueError(
            f"causal_conv1d: x has shape {list(x.shape)} and weight {list(weight.shape)}. With channel_last, pass "
            "[batch, length, channels] and [taps, channels]."
        )
    return ng.causal_conv1d(x.mT, weight.mT, bias, tap_order="correlation", activation=activation).mT
