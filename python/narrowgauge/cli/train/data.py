"""Read a file, or a folder of files, into one sequence of byte tokens."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import folder
from narrowgauge.cli.train.tokens import Tokens
from narrowgauge.data import DataError, _fasta, _text

_HELD_OUT_ONE_IN = 20


@dataclasses.dataclass
class Corpus:
    """The tokens of `source`, and what went into them."""

    source: Path
    tokens: Tokens = dataclasses.field(default_factory=Tokens, repr=False)
    fasta_files: int = 0
    text_files: int = 0
    skipped: dict[str, list[Path]] = dataclasses.field(default_factory=dict)

    @property
    def unit(self) -> str:
        """What a token is."""
        if self.fasta_files and self.text_files:
            return "token"
        return "base" if self.fasta_files else "byte"

    @property
    def held_out(self) -> int:
        """How many tokens, at the end, are kept from training."""
        return len(self.tokens) // _HELD_OUT_ONE_IN

    def require_context(self, context: int) -> None:
        """Refuse data whose held-out part would not fill one sequence."""
        if self.held_out < context:
            remedy = f", or --context {self.held_out} or less" if self.held_out else ""
            raise UserError(
                f"{self.source} is too short: it has {len(self.tokens):,} {self.unit}s, and --context "
                f"{context} needs {_HELD_OUT_ONE_IN * context:,}. Use more data{remedy}."
            )

    def describe_skipped(self) -> list[str]:
        """One line for each reason to skip, with the first few names."""
        lines = []
        for reason, paths in self.skipped.items():
            names = ", ".join(str(path.relative_to(self.source)) for path in paths[:3])
            more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
            lines.append(f"{names}{more} ({reason})")
        return lines

    def _skip(self, path: Path, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(path)

    def _add_file(self, path: Path) -> bool:
        """Append the file's tokens, and say whether it had any."""
        size = len(self.tokens)
        chunks = _text.read_chunks(path)
        start = next(chunks, "")
        is_fasta = _fasta.is_fasta(path, start)
        chunks = itertools.chain([start], chunks)
        self.tokens.extend(_fasta.bases_of(_fasta.parse(path, chunks)) if is_fasta else map(_text.to_bytes, chunks))
        if len(self.tokens) == size:
            return False
        self.fasta_files += is_fasta
        self.text_files += not is_fasta
        return True

    def _walk(self, directory: Path, seen: set[Path]) -> Iterator[Path]:
        seen.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if reason := _reason_to_skip(path, seen):
                self._skip(path, reason)
            elif path.is_file():
                yield path
            else:
                yield from self._walk(path, seen)

    def _add_folder(self) -> None:
        for path in self._walk(self.source, set()):
            try:
                if not self._add_file(path):
                    self._skip(path, "empty")
            except _text.BinaryFileError:
                self._skip(path, "binary")
        if not self.tokens:
            skipped = "".join(f"; skipped {line}" for line in self.describe_skipped())
            raise UserError(f"{self.source} has no text or FASTA files{skipped}. Give --data another folder.")

    @classmethod
    def read(cls, source: Path) -> "Corpus":
        """Streams `source`, in memory that does not grow with it."""
        corpus = cls(source)
        if not source.exists():
            raise UserError(f"{source} does not exist. Give --data a FASTA file, a text file or a folder.")
        try:
            if source.is_dir():
                corpus._add_folder()
            elif not corpus._add_file(source):
                raise UserError(f"{source} is empty: it has no text or bases. Give --data another file.")
        except DataError as error:
            raise UserError(str(error)) from None
        return corpus


def _reason_to_skip(path: Path, seen: set[Path]) -> str | None:
    if path.name.startswith(".") or path.name.lower() == "desktop.ini":  # Windows hides that one.
        return "hidden"
    if path.name.endswith(("~", ".fai")) and Path(str(path).removesuffix("~").removesuffix(".fai")).is_file():
        return "a backup or an index"
    # A run inside its own data must not change that data.
    if ((path.parent if path.name in folder.FILES else path) / folder.CHECKPOINT).exists():
        return "a training run"
    if path.is_dir():
        return "already read" if path.resolve() in seen else None
    return None if path.is_file() else "not a regular file"
