"""Causal convolutions with explicit filters, and the Hyena mixer that is made of them.

`x` is [batch, channels, length] with any strides, and results and gradients keep its layout. A filter is
[groups, taps] in `tap_order`, with a row for every channel or for each of some equal groups of them.

A state is the last samples of `x`, oldest first. With `return_state` the result is `(y, state)`, and passing that as
the next call's `initial_state` continues the sequence. Gradients flow through both.
"""

from typing import Any

import torch

from narrowgauge._conv import TapOrder, is_correlation, is_silu
from narrowgauge._plans import span
from narrowgauge._specs.conv import B2bConvPass, ConvPass, ConvUpdatePass
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import is_tracing
from narrowgauge.torch.conv._offsets import checked_offsets

__all__ = ["b2b_causal_conv1d", "causal_conv", "causal_conv1d", "causal_conv1d_update"]

# Which of the two it is depends on `return_state`.
_Results = torch.Tensor | Any


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        return tensor.data_ptr() + span(tensor.shape, tensor.stride()) * tensor.itemsize

    if a.layout != torch.strided or b.layout != torch.strided or a.is_meta:  # The pass refuses these by name.
        return False
    shared = a.untyped_storage() is b.untyped_storage() and a.numel() > 0 and b.numel() > 0
    return shared and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _run(call: Call, spec: ConvPass | B2bConvPass) -> _Results:
    return call.results(spec) if spec.return_state else call(spec)


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    activation: str | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    initial_state: torch.Tensor | None = None,
    return_state: bool = False,
) -> _Results:
    """activation(conv(x, weight) + bias), as a direct sum. The state is [batch, channels, taps - 1].

    Packed sequences, which have no state, are given by one of two arguments. `seq_idx` is [batch, length] ids: a tap
    counts only if its token's id is the current token's, and a negative id gives 0. `cu_seqlens` holds the offsets of
    the sequences in a batch of 1; they are checked on the host, so passing them on the CPU spares a wait. In a
    CUDA graph they cannot be, and invalid ones make every result NaN.
    """
    op = "causal_conv1d"
    call = Call(op, "x", x)
    if cu_seqlens is not None and x.dim() == 3 and x.shape[0] == 1:  # The pass refuses any other shape.
        cu_seqlens, _ = checked_offsets(op, cu_seqlens, x)
    spec = ConvPass(
        0,
        call.add("weight", weight),
        call.add_optional("initial_state", initial_state),
        is_correlation(op, tap_order),
        bool(return_state),
        call.add_optional("bias", bias),
        call.add_optional("seq_idx", seq_idx),
        call.add_optional("cu_seqlens", cu_seqlens),
        is_silu(op, activation),
    )
    return _run(call, spec)


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    tap_order: TapOrder,
    initial_state: torch.Tensor | None = None,
    return_state: bool = False,
) -> _Results:
    """conv(x, weight), by the fastest algorithm for its width and length. The state is [batch, channels, taps - 1]."""
    op = "causal_conv"
    call = Call(op, "x", x)
    slots = call.add("weight", weight), call.add_optional("initial_state", initial_state)
    return _run(call, ConvPass(0, *slots, is_correlation(op, tap_order), bool(return_state), any_width=True))


def b2b_causal_conv1d(
    x: torch.Tensor,
    projection_weight: torch.Tensor,
    mixer_weight: torch.Tensor,
    skip: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    initial_state: torch.Tensor | None = None,
    return_state: bool = False,
) -> _Results:
    """The short and medium Hyena mixers, from [batch, 3 * channels, length] to [batch, channels, length].

        p_i = conv(x[3d + i], projection_weight[3d + i]),  i = 0, 1, 2
        u = p_1 * p_2
        y[d] = p_0 * (conv(u, mixer_weight[d]) + skip[d] * u)

    The state is [batch, 3 * channels, projection taps + mixer taps - 2].
    """
    op = "b2b_causal_conv1d"
    call = Call(op, "x", x)
    spec = B2bConvPass(
        0,
        call.add("projection_weight", projection_weight),
        call.add("mixer_weight", mixer_weight),
        call.add_optional("skip", skip),
        call.add_optional("initial_state", initial_state),
        is_correlation(op, tap_order),
        bool(return_state),
    )
    return _run(call, spec)


def causal_conv1d_update(
    x: torch.Tensor,
    state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    activation: str | None = None,
    positions: torch.Tensor | None = None,
    state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`causal_conv1d` for decoding: `x` may also be [batch, channels], and `state` is changed in place.

    `state` is [rows, channels, slots], with taps - 1 slots or more. It becomes the last samples of itself followed by
    `x`; or, given integer `positions` [batch], it is a ring in which sample i lands in slot (position + i) % slots,
    and the caller advances the positions. Integer `state_indices` [batch] pick distinct rows of a larger pool; a
    negative one gives zeros and changes nothing. The result has no gradient.
    """
    op = "causal_conv1d_update"
    call = Call(op, "x", x)
    spec = ConvUpdatePass(
        0,
        call.add("state", state),
        call.add("weight", weight),
        call.add_optional("bias", bias),
        call.add_optional("positions", positions),
        call.add_optional("state_indices", state_indices),
        is_correlation(op, tap_order),
        is_silu(op, activation),
    )
    call.written = spec.state
    is_traced = is_tracing()  # Its tensors have no addresses, and its operator tells autograd of the change.
    if (not is_traced and state.is_neg()) or (state.requires_grad and torch.is_grad_enabled()):
        raise ValueError(f"{op}: state is a negated view or requires a gradient, but is written. Pass a plain tensor.")
    if not is_traced and _may_overlap(x, state):
        raise ValueError(f"{op}: x and state share memory, and state is written. Pass x.clone().")
    with torch.no_grad():
        y = call(spec)
    if not (is_traced or state.is_inference()):
        torch.autograd.graph.increment_version(state)
    return y
