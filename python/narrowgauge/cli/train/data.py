"""Read a file, or a folder of files, into one buffer of byte tokens."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import fasta, folder, text

GENOME = Path(__file__).parents[2] / "data" / "ecoli-k12-mg1655.fasta.gz"

_HELD_OUT_ONE_IN = 20


@dataclasses.dataclass
class Corpus:
    """The tokens of `source`, and what went into them."""

    source: Path
    tokens: bytearray = dataclasses.field(default_factory=bytearray, repr=False)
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

    def sha256(self) -> str:
        return hashlib.sha256(self.tokens).hexdigest()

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
        chunks = text.read_chunks(path)
        start = next(chunks, "")
        is_fasta = fasta.is_fasta(start)
        chunks = itertools.chain([start], chunks)
        for piece in fasta.read_bases(path, chunks) if is_fasta else map(text.to_bytes, chunks):
            self.tokens += piece
        if len(self.tokens) == size:
            return False
        self.fasta_files += is_fasta
        self.text_files += not is_fasta
        return True

    def _walk(self, directory: Path, seen: set[Path]) -> Iterator[Path]:
        seen.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                self._skip(path, "hidden")
            elif (
                path.name in (folder.CHECKPOINT, folder.METRICS, folder.PLOT)
                and (directory / folder.CHECKPOINT).exists()
            ):
                self._skip(path, "a training run")
            elif path.is_file():
                yield path
            elif not path.is_dir():
                self._skip(path, "not a regular file")
            elif path.resolve() in seen:
                self._skip(path, "already read")
            elif (path / folder.CHECKPOINT).exists():
                # A run inside its own data must not change that data.
                self._skip(path, "a training run")
            else:
                yield from self._walk(path, seen)

    @classmethod
    def read(cls, source: Path) -> "Corpus":
        """Stream `source` into memory, so that only the tokens themselves take room."""
        corpus = cls(source)
        if not source.exists():
            raise UserError(f"{source} does not exist. Give --data a FASTA file, a text file or a folder.")
        if not source.is_dir():
            if not corpus._add_file(source):
                raise UserError(f"{source} is empty: it has no text or bases. Give --data another file.")
            return corpus
        for path in corpus._walk(source, set()):
            try:
                if not corpus._add_file(path):
                    corpus._skip(path, "empty")
            except text.BinaryFileError:
                corpus._skip(path, "binary")
        if not corpus.tokens:
            skipped = "".join(f"; skipped {line}" for line in corpus.describe_skipped())
            raise UserError(f"{source} has no text or FASTA files{skipped}. Give --data another folder.")
        return corpus
