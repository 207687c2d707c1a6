"""Warms every sample up, and captures its graphs in the order of the schedule."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from narrowgauge.torch import _autocast, _inspection
from narrowgauge.torch.graphs import _randomness, _stages
from narrowgauge.torch.graphs._effects import Snapshot
from narrowgauge.torch.graphs._replay import Replay
from narrowgauge.torch.graphs._sample import Sample, Subject
from narrowgauge.torch.graphs._schedule import Schedule

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


def capture(
    subjects: Sequence[Subject], arguments: Sequence[Arguments], schedule: Schedule, passes: int, pool: Any, lends: bool
) -> list[Replay]:
    """One for each of `arguments`."""
    device = subjects[0].device
    generators = _randomness.tracked_generators(chain(*(each.parameters.modules.values() for each in subjects)), device)
    backend = _stages.for_device(device, pool, generators)
    samples = [Sample(subjects[index], *each) for index, each in zip(schedule.callables, arguments, strict=True)]
    with _without_debuggers(), _randomness.preserved(generators, device), backend.preparing():
        for subject in subjects:
            own = [(sample, each) for sample, each in zip(samples, arguments, strict=True) if sample.subject is subject]
            _warm_up(subject, own, passes)
        backend.release_cached_memory()
        replays = [Replay(sample, backend, _modes_for(sample.subject, subjects), lends) for sample in samples]
        for work, index in schedule.steps:
            replays[index].capture(work)
    return replays


@contextlib.contextmanager
def _without_debuggers() -> Iterator[None]:
    """Graphs are replayed only while none is on."""
    debuggers, _inspection.debuggers[:] = _inspection.debuggers[:], []
    try:
        yield
    finally:
        _inspection.debuggers[:] = debuggers


def _warm_up(subject: Subject, samples: list[tuple[Sample, Arguments]], passes: int) -> None:
    """Callables take turns, so that no more than one's `main_grad` is held twice."""
    snapshot = Snapshot()
    for tensor in subject.parameters.written_in_place():
        snapshot.add(tensor)
    try:
        for sample, arguments in samples:
            sample.warm_up(sample.signature.read(*arguments), passes, snapshot)
    finally:
        snapshot.restore()


def _modes_for(subject: Subject, subjects: Sequence[Subject]) -> set[_autocast.Mode]:
    """A callable that is left unquantized may be called in the context of those that are not."""
    return {each.autocast._mode for each in ([subject] if subject.autocast._mode.spec else subjects)}
