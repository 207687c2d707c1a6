"""The options of a norm."""

from collections.abc import Mapping
from typing import Any

from narrowgauge import _arguments, _sm_margins, _specs
from narrowgauge.jax._operands import Operands

# The multiprocessors that a norm's kernels leave for other work: one number, or one for each direction.
SmMargin = int | Mapping[str, int] | None

_TYPES = "layernorm", "rmsnorm"


def canonical_type(op: str, name: str, value: Any) -> str:
    """Case, hyphens and underscores do not count."""
    kind = value.lower().strip().replace("-", "").replace("_", "") if isinstance(value, str) else ""
    _arguments.choose(op, name, kind if kind in _TYPES else value, _TYPES)
    return kind


def describe(call: Operands, gamma: Any, beta: Any, norm_type: str, zero_centered: bool, epsilon: float) -> _specs.Norm:
    is_rms = canonical_type(call.op, "norm_type", norm_type) == "rmsnorm"
    if is_rms and beta is not None:
        raise ValueError(f"{call.op}: beta is {_arguments.show(beta)}, but RMSNorm has none. Pass None.")
    slots = call.add("gamma", gamma), call.add_optional("beta", beta)
    return _specs.Norm(is_rms, *slots, _arguments.number(call.op, "epsilon", epsilon, least=0), bool(zero_centered))


def sm_margins(op: str, given: SmMargin) -> tuple[int, int]:
    """Forward and backward. What is not given comes from the environment as it is while tracing."""
    directions = _sm_margins.VARIABLES
    margins = dict(given) if isinstance(given, Mapping) else dict.fromkeys(() if given is None else directions, given)
    for direction in margins:
        _arguments.choose(op, "a key of sm_margin", direction, directions)

    def margin(direction: str) -> int:
        if direction in margins:
            return _arguments.count(op, "sm_margin", margins[direction])
        return _sm_margins.from_environment(op, direction)

    return margin("forward"), margin("backward")
