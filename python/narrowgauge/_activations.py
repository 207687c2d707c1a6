"""The activations that lie between an MLP's two products."""

from collections.abc import Mapping

from narrowgauge import _arguments

PLAIN = ("gelu", "qgelu", "relu", "srelu", "silu")
GATED = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "clamped_swiglu")


def checked_params(op: str, activation: str, params: Mapping[str, float] | None) -> dict[str, float]:
    """Checks the options `activation` and `activation_params`, and returns the second."""
    _arguments.choose(op, "activation", activation, PLAIN + GATED)
    if params and activation != "clamped_swiglu":
        raise ValueError(f"{op}: activation_params is {params!r}, but '{activation}' has none. Leave it out.")
    for key in params or ():
        _arguments.choose(op, "a key of activation_params", key, ("limit", "alpha"))
    return {key: _arguments.number(op, f"activation_params['{key}']", value) for key, value in (params or {}).items()}
