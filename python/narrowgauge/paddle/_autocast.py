"""The `fp8_autocast` context, and what it holds for the layers inside it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import paddle

from narrowgauge import _modes, _native
from narrowgauge.paddle import _parallel, _scaling
from narrowgauge.recipe import Recipe

T = TypeVar("T")


class Region(NamedTuple):
    mode: _modes.Mode = _modes.PLAIN
    group: Any = None  # Across which amax is reduced.
    is_open: bool = False


class Tape:
    """What the layers in a recomputed function read from state that moves on: scales, and cached weights."""

    def __init__(self, outer: "Tape | None") -> None:
        self._outer = outer
        self._values: list[Any] = []
        self._replayed: Iterator[Any] | None = None

    @property
    def is_repeat(self) -> bool:
        return self._replayed is not None or (self._outer is not None and self._outer.is_repeat)

    def rewind(self) -> None:
        self._replayed = iter(self._values)

    def read(self, look: Callable[[], T]) -> T:
        """What `look` returned at this point of the first run."""
        if self._replayed is None:
            self._values.append(value := self._outer.read(look) if self._outer else look())
            return value
        for value in self._replayed:
            return value
        raise RuntimeError("recompute: the function calls more layers than it did at first. Make it repeat itself.")


@dataclass
class _Thread(threading.local):
    region: Region = field(default_factory=Region)
    tape: Tape | None = None
    forward_states: _scaling.Pending = field(default_factory=dict)


current = _Thread()


@contextmanager
def within(region: Region, tape: Tape | None) -> Iterator[None]:
    outer = current.region, current.tape
    current.region, current.tape = region, tape
    try:
        yield
    finally:
        current.region, current.tape = outer


def _default_recipe() -> Recipe:
    kind, _, index = paddle.get_device().partition(":")
    capability = _native.library.device_info(int(index))["capability"] if kind == "gpu" else 0
    return _modes.default_recipe(int(capability) // 10)


@contextmanager
def fp8_autocast(
    enabled: bool = False, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: Any = None
) -> Iterator[None]:
    """With `enabled=True`, quantizes the products of the layers that this thread runs inside it.

    Under delayed scaling, forward scales are updated when the outermost context ends, if it is enabled and gradients
    are on, and gradients' scales when `backward()` ends. Before each update, amax is reduced across `fp8_group`, or
    all ranks if that is None. With `calibrating` alone, layers run unquantized and record amax.
    """
    op = "fp8_autocast"
    if isinstance(enabled, Recipe) or isinstance(calibrating, Recipe):
        raise TypeError(f"{op}: enabled or calibrating is a recipe. Pass it by name, as fp8_recipe=.")
    recipe = _default_recipe() if fp8_recipe is None else _modes.checked_recipe(op, "fp8_recipe", fp8_recipe)
    _parallel.check_group(op, "fp8_group", fp8_group)
    mode, is_outermost = _modes.mode_of(bool(enabled), bool(calibrating), recipe), not current.region.is_open
    if is_outermost:
        _scaling.gradients.begin_step()
    with within(Region(mode, fp8_group, True), current.tape):
        yield
    # Recomputation turns gradients off for a function's first run.
    if is_outermost and mode.spec and (paddle.is_grad_enabled() or current.tape):
        pending, current.forward_states = current.forward_states, {}
        _scaling.update(pending, True)
