"""Options that the convolutions share."""

from typing import Any, Literal

from narrowgauge import _arguments
from narrowgauge._specs import Slot

TapOrder = Literal["fir", "correlation"]

# In a short or medium Hyena layer, by default.
CHANNELS_PER_FILTER = 16


def is_correlation(op: str, tap_order: TapOrder) -> bool:
    """Whether the last tap, and not the first, multiplies the current sample."""
    _arguments.choose(op, "tap_order", tap_order, ("fir", "correlation"))
    return tap_order == "correlation"


def is_silu(op: str, activation: str | None) -> bool:
    _arguments.choose(op, "activation", activation, (None, "identity", "silu", "swish"))
    return activation in ("silu", "swish")


def modal_state(call: Any, initial_state: object) -> tuple[Slot | None, Slot | None]:
    """The slots of the history and the modes in `call`, which is a front end's."""
    if initial_state is None:
        return None, None
    if not isinstance(initial_state, tuple | list) or len(initial_state) != 2:
        raise TypeError(f"{call.op}: initial_state is no pair of tensors. Pass what return_state gives, or None.")
    history, modes = initial_state
    return call.add("the initial state's history", history), call.add("the initial state's modes", modes)
