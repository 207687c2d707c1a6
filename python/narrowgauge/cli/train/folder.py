"""A run's folder: choosing it, keeping other runs out of it, and writing to it atomically."""

import contextlib
import errno
import fcntl
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowgauge import _files
from narrowgauge.cli.errors import UserError

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
PLOT = "loss.png"
REPORT = METRICS, PLOT
FILES = CHECKPOINT, *REPORT

_RUNS = Path("runs")


def to_resume(out: Path | None) -> Path:
    """`out`, or else the run under runs/ with the latest checkpoint."""
    if out is None:
        latest = max(_RUNS.glob(f"*/{CHECKPOINT}"), key=lambda path: path.stat().st_mtime_ns, default=None)
        if latest is None:
            raise UserError(f"--resume found no checkpoint under {_RUNS}/. Name the run's folder with --out.")
        return latest.parent
    if not (out / CHECKPOINT).is_file():
        raise UserError(
            f"--resume found no {CHECKPOINT} in {out}. Check --out, or leave out --resume if the run stopped "
            "before its first checkpoint."
        )
    return out


@contextlib.contextmanager
def claim(out: Path | None, *, may_hold_run: bool) -> Iterator[Path]:
    """Hold `out`, or a new folder under runs/, for this process. A new one left empty is removed."""
    is_new = out is None or not out.exists()
    try:
        out = out or _make_numbered()
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the folder {out or _RUNS} ({error.strerror}). Choose another with --out."
        ) from None
    if not os.access(out, os.W_OK | os.X_OK):
        raise UserError(f"the folder {out} is not writable. Choose another with --out.")
    with _locked(out):
        if not may_hold_run and any((out / name).exists() for name in FILES):
            raise UserError(
                f"{out} already holds a run. Continue it with --resume, replace it with --overwrite, "
                "or choose another --out."
            )
        try:
            yield out
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    out.rmdir()


def _make_numbered() -> Path:
    _RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        out = _RUNS / f"train-{next(numbers):03}"
        with contextlib.suppress(FileExistsError):
            out.mkdir()
            return out


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is a network file system without locks, which should not stop a run.
            if error.errno == errno.EWOULDBLOCK:
                raise UserError(
                    f"another run is writing to {directory}. Wait for it, or choose another --out."
                ) from None
        yield
    finally:
        os.close(descriptor)


def write(path: Path, content: bytes, outdated: Iterable[str] = ()) -> None:
    """Atomically. `outdated` names the files beside it that describe its old content, and go with that."""
    try:
        _files.write_atomically(path, content, map(path.with_name, outdated))
    except OSError as error:
        can_resume = path.with_name(CHECKPOINT).is_file()
        raise UserError(
            f"cannot write {path} ({error.strerror}). Put that right, and "
            f"{'go on from the last checkpoint with --resume' if can_resume else 'start again'}."
        ) from None
