"""Filters that are sums of real exponentials, and the long Hyena mixer that scans them."""

from typing import Literal, overload

import torch

from narrowgauge import _arguments
from narrowgauge._conv import TapOrder, is_correlation, modal_state
from narrowgauge._specs.modal import ImplicitFilterPass, ModalMixerPass
from narrowgauge.torch._call import Call

__all__ = ["implicit_filter", "modal_mixer"]

_State = tuple[torch.Tensor, torch.Tensor]


@overload
def modal_mixer(
    x: torch.Tensor,
    projection_weight: torch.Tensor,
    log_poles: torch.Tensor,
    residues: torch.Tensor,
    skip: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    initial_state: _State | None = None,
    return_state: Literal[False] = False,
) -> torch.Tensor: ...


@overload
def modal_mixer(
    x: torch.Tensor,
    projection_weight: torch.Tensor,
    log_poles: torch.Tensor,
    residues: torch.Tensor,
    skip: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    initial_state: _State | None = None,
    return_state: Literal[True],
) -> tuple[torch.Tensor, _State]: ...


def modal_mixer(
    x: torch.Tensor,
    projection_weight: torch.Tensor,
    log_poles: torch.Tensor,
    residues: torch.Tensor,
    skip: torch.Tensor | None = None,
    *,
    tap_order: TapOrder,
    initial_state: _State | None = None,
    return_state: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, _State]:
    """The long Hyena mixer, from `x` of [batch, 3 * channels, length] to [batch, channels, length].

    For channel d, where conv is a causal convolution and h is `implicit_filter(log_poles, residues, length)`:

        p_i = conv(x[3d + i], projection_weight[3d + i]),  i = 0, 1, 2
        u = p_1 * p_2
        y = p_0 * (conv(u, h[d]) + skip[d] * u)

    h is never stored. `projection_weight` is [groups, taps] in `tap_order`, and `log_poles` and `residues` are
    [groups, modes]; each has a row for every channel, or for each of some equal groups of them.

    A state is a pair: the last samples of `x`, [batch, 3 * channels, taps - 1], and the modes' values,
    [batch, channels, modes] in float32 (float64 if `x` is). With `return_state` the result is `(y, state)`, and
    passing that as the next call's `initial_state` continues the sequence. Gradients flow through both.
    """
    op = "modal_mixer"
    correlation = is_correlation(op, tap_order)
    call = Call(op, "x", x)
    history, modes = modal_state(call, initial_state)
    y, *state = call.results(
        ModalMixerPass(
            0,
            call.add("projection_weight", projection_weight),
            call.add("log_poles", log_poles),
            call.add("residues", residues),
            call.add_optional("skip", skip),
            history,
            modes,
            correlation,
            bool(return_state),
        )
    )
    return (y, (state[0], state[1])) if return_state else y


def implicit_filter(log_poles: torch.Tensor, residues: torch.Tensor, length: int) -> torch.Tensor:
    """h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s] * t), for t from 0 to length - 1.

    Both arguments are [channels, modes]. The result has their dtype, or float32 if they mix narrower ones.
    """
    op = "implicit_filter"
    call = Call(op, "log_poles", log_poles)
    return call(ImplicitFilterPass(0, call.add("residues", residues), _arguments.count(op, "length", length)))
