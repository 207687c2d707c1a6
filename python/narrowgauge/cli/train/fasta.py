"""Recognise FASTA, and reduce it to its bases."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowgauge.cli.errors import UserError

_SAMPLE_CHARACTERS = 1 << 16

# Besides white space: a no-break space, a zero-width space, the byte-order mark that concatenating
# files leaves inside one, and DOS's end-of-file mark.
_BLANKS = " \t\f\v\xa0\u200b\ufeff\x1a"
# What a sequence line may hold besides bases: position numbers, gaps and stops.
_FILLER = _BLANKS + "\n0123456789.*-"

_NOTE = re.compile(f"^[{_BLANKS}]*([>;#]).*", re.MULTILINE)
_HEADER = re.compile(f"^[{_BLANKS}]*>", re.MULTILINE)
_STRAY = re.compile(f"[^A-Za-z{_FILLER}]")
_WITHOUT_FILLER = str.maketrans("", "", _FILLER)
_RESIDUES = re.compile(r"[A-Za-z*-]+|(\d+ +)?([A-Za-z]{10} +)+[A-Za-z]{1,10}")


def is_fasta(start: str) -> bool:
    """Whether a file that starts so has a header, and mostly sequence on its other lines.

    The second condition tells FASTA from prose that opens with a quotation.
    """
    sample = start.lstrip(_BLANKS + "\n")[:_SAMPLE_CHARACTERS]
    if not _HEADER.search(sample):
        return False
    lines = [line.strip(_BLANKS) for line in _NOTE.sub("", sample).split("\n")]
    if not any(lines):
        return len(_HEADER.findall(sample)) == 1  # Many are quoted lines.
    return 2 * sum(len(line) for line in lines if _is_sequence(line)) >= sum(map(len, lines))


def _is_sequence(line: str) -> bool:
    letters = line.translate(_WITHOUT_FILLER).upper()
    nucleotides = sum(map(letters.count, "ACGTUN"))
    return nucleotides > 0.8 * len(letters) or _RESIDUES.fullmatch(line) is not None


def read_bases(path: Path, chunks: Iterable[str]) -> Iterator[bytes]:
    """The upper-cased bases of every record. `chunks` may be cut anywhere; `path` is for messages."""
    line = 1
    in_record = False
    # One character that stands for the line which the last chunk left open: a header's or comment's
    # marker, a gap for a sequence line, nothing for a line that is blank so far.
    open_line = ""
    for chunk in chunks:
        text = open_line + chunk
        if not in_record:
            in_record = _find_first_record(path, text, line)
        sequence = _NOTE.sub("", text)
        if stray := _STRAY.search(sequence):
            line += sequence.count("\n", 0, stray.start())
            raise UserError(
                f"{path}, line {line}: {stray.group()!r} is not a base. "
                "Remove it; a header ('>') or a comment (';') needs a line of its own."
            )
        yield sequence.encode("ascii", "ignore").translate(None, _FILLER.encode("ascii", "ignore")).upper()
        line += text.count("\n")
        last = text.rpartition("\n")[2]
        note = _NOTE.match(last)
        open_line = note.group(1) if note else "-" if last.strip(_BLANKS) else ""
    if open_line == ">":
        raise UserError(f"{path} is truncated: it ends inside the header on line {line}. Download or copy it again.")


def _find_first_record(path: Path, text: str, line: int) -> bool:
    """Whether `text`, which starts on `line`, has a header. Only comments may come before it."""
    header = _HEADER.search(text)
    preamble = _NOTE.sub("", text[: header.start()] if header else text)
    for number, content in enumerate(preamble.split("\n"), line):
        if content.strip(_BLANKS):
            raise UserError(
                f"{path}, line {number}: {content[:40]!r} comes before the first FASTA header. "
                "Remove it, start it with ';' if it is a comment, or put a '>' line above it."
            )
    return header is not None
