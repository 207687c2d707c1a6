"""One file as a stream of text, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

CHUNK_BYTES = 1 << 20

# Bytes that are not UTF-8 pass through as lone surrogates, and `to_bytes` restores them.
_KEEP_BYTES = "surrogateescape"

_SAMPLE_BYTES = 8192
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_GZIP_LAYERS = 4  # Some web servers compress a .gz file again on its way. Some files unpack to themselves.
_FORMATS = {
    f"compressed more than {_MOST_GZIP_LAYERS} times": re.escape(_GZIP_MAGIC),
    "a zip archive": rb"PK\x03\x04",
    "a bzip2 file": rb"BZh[1-9]1AY&SY",
    "an xz file": rb"\xfd7zXZ\x00",
    "a Zstandard file": rb"\x28\xb5\x2f\xfd",
    "a tar archive": rb".{257}ustar(\x00|  \x00)",
    "a PDF document": rb"%PDF-",
    "an RTF document": rb"\{\\rtf1",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_MOST_CONTROL_ONE_IN = 25  # Random bytes have one in 13.


class DataError(ValueError):
    """A file cannot be read as text or FASTA. The message names it, the cause and the remedy."""


class BinaryFileError(DataError):
    """The file does not hold text."""


def to_bytes(text: str) -> bytes:
    """Text from `read_chunks` in UTF-8, with any bytes of a legacy encoding as the file had them."""
    return text.encode("utf-8", _KEEP_BYTES)


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text in non-empty pieces, without a byte-order mark and with LF line ends."""
    try:
        with contextlib.ExitStack() as stack:
            stream: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            for _ in range(_MOST_GZIP_LAYERS):
                if stream.peek(2).startswith(_GZIP_MAGIC):
                    stream = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))
            data = stream.read(CHUNK_BYTES)
            encoding = _encoding(path, data[:_SAMPLE_BYTES])
            errors = _KEEP_BYTES if encoding.startswith("utf-8") else "strict"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
            while data:
                following = stream.read(CHUNK_BYTES)
                if text := decoder.decode(data, final=not following):
                    yield text.replace("\x85", "\n").replace("\u2028", "\n")  # Unicode's own line ends.
                data = following
    except EOFError:
        raise DataError(f"{path} is a truncated gzip file. Download or copy it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is truncated or damaged {error.encoding.upper()} text ({error.reason}). "
            "Save it again, as UTF-8 if you can."
        ) from None


def _encoding(path: Path, sample: bytes) -> str:
    for name, magic in _FORMATS.items():
        if re.match(magic, sample, re.DOTALL):
            raise BinaryFileError(f"{path} is {name}. Extract its text or FASTA; only gzip is read as it is.")
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark) and "\0" not in sample.decode(encoding, "replace"):
            return encoding
    if b"\0" not in sample:
        controls = _CONTROL.findall(sample.decode("latin-1"))
        if _MOST_CONTROL_ONE_IN * len(controls) <= len(sample):
            return "utf-8"
        cause = f"{len(controls):,} of its first {len(sample):,} bytes are control characters"
    else:
        # Without a mark: most high bytes are zero, and it decodes to no control characters.
        for encoding, high_bytes in _high_bytes(sample).items():
            if 2 * high_bytes.count(0) > len(high_bytes) and _reads_as_text(sample, encoding):
                return encoding
        cause = f"byte {sample.index(0):,} is NUL"
    raise BinaryFileError(
        f"{path} is a binary file: {cause}. Use a FASTA file or a text file. "
        "If this is UTF-16 text, save it with a byte-order mark or as UTF-8."
    )


def _high_bytes(sample: bytes) -> dict[str, bytes]:
    return {"utf-16-le": sample[1::2], "utf-16-be": sample[::2], "utf-32-le": sample[3::4], "utf-32-be": sample[::4]}


def _reads_as_text(sample: bytes, encoding: str) -> bool:
    """The sample may end inside a character."""
    try:
        return not _CONTROL.search(codecs.getincrementaldecoder(encoding)().decode(sample))
    except UnicodeDecodeError:
        return False
