"""Each direction by itself, for callers such as mamba-ssm that have an autograd node of their own."""

import torch

from narrowgauge.compat._missing import missing

from ._buffers import fill
from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_bwd_function", "causal_conv1d_fwd_function", "causal_conv1d_update_function"]
__getattr__ = missing(__name__)


def _activation(silu_activation: bool) -> str | None:
    return "silu" if silu_activation else None


def causal_conv1d_fwd_function(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    seq_idx: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    final_states_out: torch.Tensor | None,
    silu_activation: bool,
) -> torch.Tensor:
    """`causal_conv1d_fn` without a gradient."""
    with torch.no_grad():
        y: torch.Tensor = causal_conv1d_fn(
            x, weight, bias, seq_idx, initial_states, False, final_states_out, _activation(silu_activation)
        )
    return y


def causal_conv1d_bwd_function(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dout: torch.Tensor,
    seq_idx: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    dfinal_states: torch.Tensor | None,
    dx: torch.Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of `x`, `weight`, `bias` and `initial_states`. The first is written to `dx`, if that is given.

    A backward pass is planned on its forward pass, so that runs again first.
    """
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[-1] - 1)
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    if bias is not None:
        bias = bias.detach().requires_grad_()
    if initial_states is not None:
        initial_states = initial_states.detach().requires_grad_(bool(return_dinitial_states))
    with torch.enable_grad():
        results = causal_conv1d_fn(
            x, weight, bias, seq_idx, initial_states, dfinal_states is not None, None, _activation(silu_activation)
        )
    leaves = [tensor for tensor in (x, weight, bias, initial_states) if tensor is not None and tensor.requires_grad]
    upstream = dout if dfinal_states is None else (dout, dfinal_states)
    grad_x, grad_weight, *others = torch.autograd.grad(results, leaves, upstream)
    return (
        grad_x if dx is None else fill("causal_conv1d_bwd_function", "dx", dx, grad_x),
        grad_weight,
        None if bias is None else others[0],
        others[-1] if return_dinitial_states else None,
    )


def causal_conv1d_update_function(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu_activation: bool,
    cache_seqlens: torch.Tensor | None,
    conv_state_indices: torch.Tensor | None,
) -> torch.Tensor:
    """`causal_conv1d_update`."""
    activation = _activation(silu_activation)
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
