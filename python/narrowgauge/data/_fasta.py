"""Recognise FASTA, and reduce it to its headers and bases."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowgauge.data._text import DataError

_SAMPLE_CHARACTERS = 1 << 16
_LONGEST_HEADER = 4096  # The rest of a longer one is dropped.

# Besides white space: a no-break space, a zero-width space, the byte-order mark that concatenating
# files leaves inside one, and DOS's end-of-file mark.
_BLANKS = " \t\f\v\xa0\u200b\ufeff\x1a"
# What a sequence line may hold besides bases: position numbers, gaps and stops.
_FILLER = _BLANKS + "\n0123456789.*-"
_MARKERS = ">;#"

_NOTE = re.compile(f"\n[{_BLANKS}]*([{_MARKERS}].*)")  # A header or a comment, with the line end before it.
_STRAY = re.compile(f"[^A-Za-z{_FILLER}]")
_UPPER_CASE = bytes.maketrans(string.ascii_lowercase.encode(), string.ascii_uppercase.encode())
_ASCII_FILLER = _FILLER.encode("ascii", "ignore")
_WITHOUT_FILLER = str.maketrans("", "", _FILLER)
# A run of letters that is too long for a word, or GenBank's groups of ten.
_RESIDUES = re.compile(r"[A-Za-z.*-]{20,}|(\d+ +)?([A-Za-z]{10} +)+[A-Za-z]{1,10}")
_FASTQ = re.compile(r"@.*\n[ACGTUNacgtun.]+\n\+.*\n")


def is_fasta(path: Path, start: str) -> bool:
    """Whether a file that starts so has a header, and mostly sequence on its other lines.

    The second condition tells FASTA from prose that has a quotation.
    """
    sample = start.lstrip(_BLANKS + "\n")[:_SAMPLE_CHARACTERS]
    if _FASTQ.match(sample):
        raise DataError(f"{path} is FASTQ, whose quality scores are not bases. Convert it to FASTA.")
    records: list[tuple[str, list[str]]] = [("", [])]  # The first has what comes before any header.
    for line in filter(None, (line.strip(_BLANKS) for line in sample.split("\n"))):
        if line[0] == ">":
            records.append((line, []))
        elif line[0] not in _MARKERS:
            records[-1][1].append(line)
    if len(records) == 1:
        return False
    total = sum(len(line) for _, lines in records for line in lines)
    if not total:
        return len(records) == 2 and _is_tight(records[1][0])  # Many are quoted lines.
    return 2 * sum(_sequence_characters(header, lines) for header, lines in records) >= total


def _is_tight(header: str) -> bool:
    """A quotation mostly has a space after its '>'."""
    return header[1:2].isalnum()


def _sequence_characters(header: str, lines: list[str]) -> int:
    is_one_word = header and len(lines) == 1 and re.fullmatch(r"[A-Za-z*-]+", lines[0])
    if is_one_word and (lines[0].isupper() or _is_tight(header)):  # A peptide.
        return len(lines[0])
    return sum(len(line) for line in lines if _is_nucleotides(line) or _RESIDUES.fullmatch(line))


def _is_nucleotides(line: str) -> bool:
    letters = line.translate(_WITHOUT_FILLER).upper()
    return sum(map(letters.count, "ACGTUN")) > 0.8 * len(letters)


def bases_of(parts: Iterable[str | bytes]) -> Iterator[bytes]:
    """What `parse` gives, without the headers."""
    return (part for part in parts if isinstance(part, bytes))


def parse(path: Path, chunks: Iterable[str]) -> Iterator[str | bytes]:
    """Each record's header, and then its upper-cased bases in pieces. `path` is for messages."""
    line, header_line, has_bases = 1, 0, False
    for text in _with_whole_notes(chunks):
        line -= 1  # The line end that is put before the text is not the file's.
        for index, part in enumerate(_NOTE.split(text) if any(map(text.__contains__, _MARKERS)) else [text]):
            if index % 2:
                line += 1
                if part[0] == ">":
                    header_line, has_bases = line, False
                    yield part[1:_LONGEST_HEADER].strip(_BLANKS)
                continue
            if not header_line:
                _require_blank(path, part, line)
            elif bases := _bases(path, part, line):
                has_bases = True
                yield bases
            line += part.count("\n")
    if not header_line:
        raise DataError(f"{path} has no FASTA record. Use a file with a line like '>name', and then a sequence.")
    if not has_bases:
        raise DataError(
            f"{path} is truncated: its last header, on line {header_line}, has no sequence. "
            "Download or copy it again, or remove that line."
        )


def _with_whole_notes(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut again so that no header or comment is split. Each piece gains a line end at its start."""
    held = ""  # Stands for the line that the last piece left open.
    for chunk in itertools.chain(chunks, ["\n"]):
        text = f"\n{held}{chunk}"
        start = text.rindex("\n") + 1
        last = text[start:].lstrip(_BLANKS)
        if last and last[0] not in _MARKERS:
            held = "-"  # A gap, so that a marker cannot pass for the start of its line.
            yield text
        else:
            held = last[:_LONGEST_HEADER]
            yield text[:start]


def _bases(path: Path, sequence: str, line: int) -> bytes:
    """`sequence` starts on `line`."""
    bases = sequence.encode("ascii", "ignore").translate(_UPPER_CASE, _ASCII_FILLER)
    if not (sequence.isascii() and bases.isalpha()) and (stray := _STRAY.search(sequence)):
        line += sequence.count("\n", 0, stray.start())
        raise DataError(
            f"{path}, line {line}: {stray.group()!r} is not a base. "
            "Remove it; a header ('>') or a comment (';') needs a line of its own."
        )
    return bases


def _require_blank(path: Path, preamble: str, line: int) -> None:
    for number, content in enumerate(preamble.split("\n"), line):
        if content.strip(_BLANKS):
            raise DataError(
                f"{path}, line {number}: {content[:40]!r} comes before the first FASTA header. "
                "Remove it, start it with ';' if it is a comment, or put a '>' line above it."
            )
