"""Writes that survive a kill, a power cut or a full disk."""

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, content: bytes, outdated: Iterable[Path] = ()) -> None:
    """Leaves `path` with either its old content or all of the new, whenever the process stops.

    The `outdated` files describe the old content. They stay if the write fails, and are never beside the new.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for other in outdated:
            other.unlink(missing_ok=True)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Puts the names in it on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
