"""Named random streams, and what modules draw from them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.torch._module import Device, Initializer, resolve_device
from narrowgauge.torch._repeats import LookUp

_OP = "CudaRNGStatesTracker"

# Returns a `CudaRNGStatesTracker`, or anything with its `fork`, `get_states` and `set_states`.
GetTracker = Callable[[], Any]
State = torch.Tensor | torch.Generator

_latest: dict[str, torch.Generator] = {}


def get_all_rng_states() -> dict[str, torch.Generator]:
    """The generators of the tracker that was changed last. A CUDA graph that draws from one must register it."""
    return _latest


class CudaRNGStatesTracker:
    """Random streams with names, each of which can stand in for the default generator of `device`.

    That is the current GPU where there is one, and otherwise the CPU.
    """

    def __init__(self, device: Device = None) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device is not None:
            self._device = resolve_device(device)
            _arguments.choose(_OP, "device", self._device.type, ("cpu", "cuda"))
        self.states_: dict[str, torch.Generator] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forgets every stream."""
        self.states_.clear()
        self.seeds_.clear()

    def add(self, name: str, seed: int) -> None:
        if name in self.states_:
            raise ValueError(f"{_OP}: name is {name!r}, which it has already. Pass another, or call reset().")
        if seed in self.seeds_:
            raise ValueError(f"{_OP}: seed is {seed}, which another stream has. Pass a seed of its own.")
        self.states_[name] = torch.Generator(self._device).manual_seed(seed)
        self.seeds_.add(seed)
        self._publish()

    def get_states(self) -> dict[str, torch.Tensor]:
        """Copies, which later draws do not change."""
        return {name: generator.get_state() for name, generator in self.states_.items()}

    def set_states(self, states: Mapping[str, State]) -> None:
        """Has just these streams from now on. Those that it had keep their generators, which a graph may hold."""
        for name, state in states.items():
            if not isinstance(state, State):
                raise TypeError(f"{_OP}: states[{name!r}] is {state!r}. Pass what get_states() returned.")
        generators = {name: self.states_.get(name) or torch.Generator(self._device) for name in states}
        for name, state in states.items():
            generators[name].set_state(_bytes_of(state))
        self.states_ = generators
        self._publish()

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, the default generator's draws come from this stream. Afterwards it goes on where it was."""
        if name not in self.states_:
            raise KeyError(f"{_OP}: name is {name!r}, but its streams are {list(self.states_)}. Call add() first.")
        stream = self.states_[name]
        if self._device.type == "cuda":  # Sharing the state, not copying it, is what a graph can replay.
            index = torch.cuda.current_device() if self._device.index is None else self._device.index
            torch.cuda.init()
            default = torch.cuda.default_generators[index]
            outer = default.graphsafe_get_state()
            default.graphsafe_set_state(stream)
            try:
                yield
            finally:
                default.graphsafe_set_state(outer)
            return
        with torch.random.fork_rng(devices=()):
            torch.set_rng_state(stream.get_state())
            try:
                yield
            finally:
                stream.set_state(torch.get_rng_state())

    def _publish(self) -> None:
        global _latest
        _latest = self.states_


def _bytes_of(state: State) -> torch.Tensor:
    return state.get_state() if isinstance(state, torch.Generator) else state


class Snapshot:
    """Where any tracker's streams stand. Its `get_states` may return copies, or the generators themselves."""

    def __init__(self, tracker: Any) -> None:
        self._tracker, self._states = tracker, dict(tracker.get_states())
        self._bytes = {name: _bytes_of(state).clone() for name, state in self._states.items()}

    def is_current(self) -> bool:
        now = self._tracker.get_states()
        return all(name in now and torch.equal(_bytes_of(now[name]), was) for name, was in self._bytes.items())

    def restore(self) -> None:
        self._tracker.set_states(
            {
                name: state.set_state(self._bytes[name]) if isinstance(state, torch.Generator) else state.clone()
                for name, state in self._states.items()
            }
        )


def check_tracker(op: str, get_tracker: GetTracker | None, name: str | None = None) -> None:
    _arguments.functions(op, get_rng_state_tracker=get_tracker)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{op}: rng_tracker_name is {name!r}. Pass the name of one of the tracker's streams.")


def initializing(initializer: Initializer, get_tracker: GetTracker, name: str | None) -> Initializer:
    """The same initializer, drawing from one of the tracker's streams."""
    return functools.partial(_initialize, initializer, get_tracker, name)


def _initialize(initializer: Initializer, get_tracker: GetTracker, name: str | None, weight: torch.Tensor) -> None:
    with get_tracker().fork() if name is None else get_tracker().fork(name):
        initializer(weight)


class TrackedKeys:
    """Looks `keys` up in the tracker's default stream."""

    def __init__(self, keys: Any, get_tracker: GetTracker) -> None:
        self._keys, self._get_tracker = keys, get_tracker

    def __getitem__(self, device: torch.device) -> Any:
        with self._get_tracker().fork():
            return self._keys[device]

    def drawn(self, look_up: LookUp) -> tuple[torch.Tensor, LookUp]:
        """As `_repeats.drawn`, if the checkpoint has rewound the tracker. One that knows of none must not move it."""
        before, key = Snapshot(self._get_tracker()), look_up()

        def again() -> torch.Tensor:
            if before.is_current():
                look_up()
            return key

        return key, again
