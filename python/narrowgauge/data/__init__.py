"""Reads FASTA files however they were saved, as `narrowgauge train` does. It needs no framework."""

import os
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.data import _fasta, _text
from narrowgauge.data._text import DataError

__all__ = ["GENOME", "DataError", "read_bases", "read_records"]

GENOME = Path(__file__).with_name("ecoli-k12-mg1655.fasta.gz")


def _parse(path: str | os.PathLike[str]) -> Iterator[str | bytes]:
    return _fasta.parse(Path(path), _text.read_chunks(Path(path)))


def read_bases(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The upper-cased letters of all records, in pieces of at most a mebibyte. Raises DataError at a fault."""
    return _fasta.bases_of(_parse(path))


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[str, bytearray]]:
    """Each record's header, without its '>', and its upper-cased letters. Raises DataError at a fault."""
    header, bases = None, bytearray()
    for part in _parse(path):
        if isinstance(part, bytes):
            bases += part
            continue
        if header is not None:
            yield header, bases
        header, bases = part, bytearray()
    if header is not None:
        yield header, bases
