"""Byte tokens, in memory while they are few and in a file without a name beyond that."""

import contextlib
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO

from narrowgauge.cli.errors import UserError

MOST_IN_MEMORY = 64 << 20


def _folder() -> str | None:
    """Many systems keep /tmp in memory, and /var/tmp on a disk. None leaves the choice to Python."""
    return None if os.environ.get("TMPDIR") or not os.access("/var/tmp", os.W_OK) else "/var/tmp"


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It would try a write again that has failed.
        file.close()


class Tokens:
    """They are all appended before any is read. The system frees the file however the process ends."""

    def __init__(self, content: bytes = b"") -> None:
        self._file = tempfile.SpooledTemporaryFile(MOST_IN_MEMORY, dir=_folder())  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._count = 0
        self._digest = hashlib.sha256()
        self.extend([content])

    def __len__(self) -> int:
        return self._count

    def sha256(self) -> str:
        return self._digest.hexdigest()

    def extend(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._digest.update(piece)
            self._count += len(piece)
            try:
                self._file.write(piece)
            except OSError as error:
                raise self._no_room(error) from None
        try:
            self._file.flush()
        except OSError as error:
            raise self._no_room(error) from None

    def _no_room(self, error: OSError) -> UserError:
        return UserError(
            f"cannot keep the data's tokens in {_folder() or tempfile.gettempdir()} ({error.strerror} at "
            f"{self._count:,} bytes). Free some room, set TMPDIR to a folder that has more, or use less data."
        )

    def read(self, starts: Iterable[int], size: int) -> bytearray:
        """The `size` tokens from each start, joined. There are fewer at the end."""
        joined = bytearray()
        for start in starts:
            self._file.seek(start)
            joined += self._file.read(size)
        return joined
