"""Drive a trainer to its last step, with a progress bar, checkpoints and a clean stop on Ctrl-C."""

import contextlib
import math
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from tqdm import tqdm

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train.checkpoint import Timing
from narrowgauge.cli.train.trainer import Trainer
from narrowgauge.cli.train.world import World

# Reading the loss drains the GPU's queue, so it happens by the clock and not at each step.
_READ_BACK_SECONDS = 0.5
_LOGGED_BAR_SECONDS = 5.0
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


def tokens_per_second(trainer: Trainer, timing: Timing) -> float:
    return timing.steps * trainer.settings.batch * trainer.settings.context / max(timing.seconds, 1e-9)


def run(trainer: Trainer, world: World, timing: Timing, save: Callable[[], None], save_seconds: float) -> int:
    """Train and save, adding to `timing`. Returns the signal that stopped it early, or 0.

    Each rank has a clock and signals of its own, so whatever depends on those is agreed on.
    """
    first, last = trainer.steps_done, trainer.settings.steps
    refresh = 0.0 if sys.stderr.isatty() else _LOGGED_BAR_SECONDS
    with (
        _deferred_signals(not world.is_launched) as signals,
        tqdm(
            initial=first, total=last, bar_format=_BAR, mininterval=refresh, miniters=1, disable=not world.leads
        ) as bar,
    ):
        saved_at = time.perf_counter()
        while trainer.steps_done < last:
            start, started_at = trainer.steps_done, time.perf_counter()
            # The first step compiles kernels. It runs alone, and is timed only if there is no other.
            deadline = started_at + (0.0 if start == first else min(_READ_BACK_SECONDS, save_seconds))
            trainer.step()
            while trainer.steps_done < last and not world.any(bool(signals) or time.perf_counter() >= deadline):
                trainer.step()
            losses = trainer.losses(start)
            now = time.perf_counter()
            with world.together():
                for step, loss in enumerate(losses, start + 1):
                    if not math.isfinite(loss):
                        raise diverged(f"the loss is {loss} at step {step}", trainer)

            status = f"loss {statistics.fmean(losses):.3f} bits"
            if start != first or trainer.steps_done == last:
                timing.steps += len(losses)
                timing.seconds += now - started_at
                status += f", {tokens_per_second(trainer, timing):,.0f} tokens/s"
            bar.set_postfix_str(status, refresh=False)
            bar.update(len(losses))

            stop = world.largest(max(signals, default=0))
            if stop or trainer.steps_done == last or world.any(now - saved_at >= save_seconds):
                if world.any(not trainer.weights_are_finite()):
                    raise diverged(f"the weights are not finite after step {trainer.steps_done}", trainer)
                save()
                saved_at = time.perf_counter()
            if stop:
                return stop
    return world.largest(max(signals, default=0))


def diverged(symptom: str, trainer: Trainer) -> UserError:
    return UserError(f"training diverged: {symptom}. Start again with --lr below {trainer.settings.lr:g}.")


@contextlib.contextmanager
def _deferred_signals(second_interrupts: bool) -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM in the yielded list.

    A rank can get one signal twice, from a scheduler and from torchrun, which kills it in the end anyway.
    """
    received: list[int] = []

    def record(number: int, _frame: FrameType | None) -> None:
        if received and second_interrupts:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, record))
        yield received
