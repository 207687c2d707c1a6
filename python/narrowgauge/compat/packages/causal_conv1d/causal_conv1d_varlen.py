"""The states that packed sequences leave for decoding."""

import torch

import narrowgauge.torch as ng
from narrowgauge import _arguments
from narrowgauge.compat._missing import missing

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
__getattr__ = missing(__name__)


def causal_conv1d_varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """The last `state_len` samples of each sequence of `x`, [tokens, channels], with zeros before a short one.

    The result is [sequences, channels, state_len], with the channels innermost. It has no gradient.
    """
    op = "causal_conv1d_varlen_states"
    slots = _arguments.count(op, "state_len", state_len)
    if x.dim() != 2:
        raise ValueError(f"{op}: x has shape {list(x.shape)}. Pass [tokens, channels].")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{op}: cu_seqlens is {cu_seqlens.dtype} {list(cu_seqlens.shape)}. Pass int32 or int64 [sequences + 1]."
        )
    # The kernel that brings tokens back from their experts gathers rows, and gives zeros for row -1.
    offsets = cu_seqlens.to(x.device, torch.int32)
    rows = offsets[1:, None] + torch.arange(-slots, 0, dtype=torch.int32, device=x.device)
    rows.masked_fill_(rows < offsets[:-1, None], -1)
    states = ng.moe_unpermute(x.detach(), rows.flatten(), map_type="index")
    return states.view(*rows.shape, x.shape[1]).mT


causal_conv1d_varlen_states_ref = causal_conv1d_varlen_states
