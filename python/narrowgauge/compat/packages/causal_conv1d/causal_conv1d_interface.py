"""The short causal convolution, over sequences and in decoding. The last tap multiplies the current sample.

Every parameter is spelled out: transformers drops the keywords that a signature does not name.
"""

from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

from ._buffers import fill

__all__ = ["causal_conv1d_fn", "causal_conv1d_ref", "causal_conv1d_update", "causal_conv1d_update_ref"]
__getattr__ = missing(__name__)


def _check_activation(op: str, activation: str | None) -> None:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"{op}: activation is {activation!r}. Pass None, 'silu' or 'swish'.")


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: torch.Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """activation(conv(x, weight) + bias), for `x` of [batch, channels, length] with any strides.

    States are [batch, channels, taps - 1], oldest first. With `return_final_states` the result is `(y, final_states)`.
    """
    op = "causal_conv1d_fn"
    _check_activation(op, activation)
    results = ng.causal_conv1d(
        x,
        weight,
        bias,
        tap_order="correlation",
        activation=activation,
        seq_idx=seq_idx,
        initial_state=initial_states,
        return_state=return_final_states or final_states_out is not None,
    )
    if final_states_out is None:
        return results
    y, final_states = results
    final_states = fill(op, "final_states_out", final_states_out, final_states)
    return (y, final_states) if return_final_states else y


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: torch.Tensor | None = None,
    conv_state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Continues from `conv_state`, [rows, channels, slots], and changes it in place. The result has no gradient.

    With `cache_seqlens` the state is a ring, and `conv_state_indices` pick its rows.
    """
    _check_activation("causal_conv1d_update", activation)
    return ng.causal_conv1d_update(
        x,
        conv_state.detach() if conv_state.requires_grad else conv_state,  # A cache that was filled outside no_grad.
        weight,
        bias,
        tap_order="correlation",
        activation=activation,
        positions=cache_seqlens,
        state_indices=conv_state_indices,
    )


def causal_conv1d_ref(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: torch.Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The original's path for the CPU. Here it is `causal_conv1d_fn`, and so no independent check of that."""
    return causal_conv1d_fn(x, weight, bias, None, initial_states, return_final_states, final_states_out, activation)


def causal_conv1d_update_ref(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """Likewise `causal_conv1d_update`."""
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens)
