"""Checks on options, whose messages name the op, the argument, the value and the remedy."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from numbers import Integral, Real
from typing import Any


def show(value: object) -> str:
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    shape = getattr(value, "shape", None)
    return repr(value) if shape is None else f"a tensor of shape {list(shape)}"


def refuse(op: str, **options: object) -> None:
    """Refuses each of these options, which are not implemented, unless it is None or False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{op}: {name} is {show(value)}, and that option is not supported. Leave it out.")


def choose(op: str, name: str, value: object, supported: Collection[object], known: Collection[object] = ()) -> None:
    """Requires one of the `supported` values. The `known` ones are meaningful, but not implemented."""
    if any(value == choice for choice in supported):
        return
    remedy = f"Pass {' or '.join(map(show, supported))}."
    if any(value == choice for choice in known):
        raise NotImplementedError(f"{op}: {name} is {show(value)}, which is not supported. {remedy}")
    raise ValueError(f"{op}: {name} is {show(value)}. {remedy}")


def only(op: str, name: str, value: object, supported: object) -> None:
    """Refuses an option that is implemented for one value alone."""
    if value != supported:
        choose(op, name, value, (supported,), (value,))


def no_second_derivative(op: str) -> NotImplementedError:
    """For a backward pass that finds gradients on."""
    return NotImplementedError(f"{op}: create_graph is True, but there is no second derivative. Leave it out.")


def count(op: str, name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        if type(value).__name__ == "SymInt" and value >= least:  # A size that an exported program leaves open.
            return value  # type: ignore[no-any-return]
        raise ValueError(f"{op}: {name} is {show(value)}. Pass an integer of {least} or more.")
    if int(value) >= 2**63:
        raise ValueError(f"{op}: {name} is {value}. Pass an integer below 2^63.")
    return int(value)


def number(op: str, name: str, value: Any, least: float = -float("inf"), most: float = float("inf")) -> float:
    overflows = isinstance(value, int) and not -(2**1023) < value < 2**1023
    if not isinstance(value, Real) or overflows or not least <= float(value) <= most:
        raise ValueError(f"{op}: {name} is {show(value)}. Pass a number from {least:g} to {most:g}.")
    return float(value)


def probability(op: str, name: str, value: Any) -> float:
    return number(op, name, value, 0, 1)


def functions(op: str, **options: object) -> None:
    """Requires each of these options to be callable or None."""
    for name, value in options.items():
        if value is not None and not callable(value):
            raise TypeError(f"{op}: {name} is {show(value)}. Pass a function or None.")


@contextmanager
def on_behalf_of(op: str) -> Iterator[None]:
    """For a module that hands options to its children under the same names: their messages name `op`."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if child := re.match(r"\w+(?=: .+ is )", str(error)):
            error.args = (op + str(error)[child.end() :],)
        raise
