"""Times two steps against each other."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Step = Callable[[], object]

_ROUNDS = 11
_ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    ms: float  # The median round's, for one call.
    spread: float  # The interquartile range over the median.


def seconds_per_call(step: Step, calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait(device)
    return (time.perf_counter() - start) / calls


def time_in_turn(
    ours: Step, baseline: Step, device: torch.device, round_seconds: float | None = None, round_count: int | None = None
) -> tuple[Timing, Timing]:
    """Wall time. Rounds alternate, because a GPU slows as it warms and a host's speed drifts."""
    steps = ours, baseline
    for step in steps:
        seconds_per_call(step, 3, device)
    calls = [max(3, round((round_seconds or _ROUND_SECONDS) / seconds_per_call(step, 3, device))) for step in steps]
    rounds: tuple[list[float], list[float]] = [], []
    for _ in range(round_count or _ROUNDS):
        for step, count, seconds in zip(steps, calls, rounds, strict=True):
            seconds.append(seconds_per_call(step, count, device))
    return _summarize(rounds[0]), _summarize(rounds[1])


def _summarize(seconds: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(seconds, n=4)
    return Timing(1e3 * median, (upper - lower) / median)


def replayed(step: Step, repeats: int, device: torch.device) -> Step:
    """`repeats` calls of `step`, as one CUDA graph on a GPU, so that the host's time does not count."""

    def repeat() -> None:
        for _ in range(repeats):
            step()

    if device.type != "cuda":
        return repeat
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeat()

    def replay(kept: Step = step) -> None:
        """The graph holds only the addresses of its tensors, which `kept` keeps alive."""
        graph.replay()

    return replay


def kernel_times(step: Step, calls: int = 5) -> list[tuple[float, float, str]]:
    """Each GPU kernel's milliseconds, launches and name in one call of `step`, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    events = (event for event in profile.key_averages() if event.device_time_total > 0)
    return sorted(((e.device_time_total / 1e3 / calls, e.count / calls, e.key) for e in events), reverse=True)
