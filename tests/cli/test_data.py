"""Files and folders as people save them, read into tokens."""

import codecs
import functools
import gzip
import io
import lzma
import os
import random
import resource
import textwrap
import tracemalloc
import zipfile

import pytest

from narrowgauge import data
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import tokens as token_store
from narrowgauge.cli.train.data import Corpus
from narrowgauge.data import _fasta, _text

BASES = "".join(random.Random(0).choices("ACGT", k=300))
PROSE = "> To be, or not to be\n\nThat is the question — whether ’tis nobler\nin the mind to suffer.\n"


def records(width=60, bases=BASES):
    parts = (bases[:100], bases[100:101], bases[101:])
    return "".join(f">chr{n} résumé > 1\n{textwrap.fill(part, width)}\n" for n, part in enumerate(parts))


def tokens_of(corpus):
    return corpus.tokens.read([0], len(corpus.tokens))


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("genome.fa", content)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "data"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Corpus.read(path)

    return read


SAVED_AS = {
    "utf-8": str.encode,
    "utf-8-bom": lambda s: s.encode("utf-8-sig"),
    "utf-16-le-bom": lambda s: codecs.BOM_UTF16_LE + s.encode("utf-16-le"),
    "utf-16-be-bom": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-16-le": lambda s: s.encode("utf-16-le"),
    "utf-16-be": lambda s: s.encode("utf-16-be"),
    "utf-32-bom": lambda s: s.encode("utf-32"),
    "utf-32-le": lambda s: s.encode("utf-32-le"),
    "utf-32-be": lambda s: s.encode("utf-32-be"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "next-line": lambda s: s.replace("\n", "\x85").encode(),
    "line-separator": lambda s: s.replace("\n", "\u2028").encode("utf-16"),
    "gzip": lambda s: gzip.compress(s.encode()),
    "gzip-twice": lambda s: gzip.compress(gzip.compress(s.encode())),
    "gzip-members": lambda s: gzip.compress(s[:1].encode()) + gzip.compress(s[1:].encode()),
    "gzip-utf-16-crlf": lambda s: gzip.compress(s.replace("\n", "\r\n").encode("utf-16")),
}

TYPED_AS = {
    "lower-case": records(bases=BASES.lower()),
    "width-1": records(1),
    "unwrapped": records(1000),
    "blank-lines": "\n \n" + records().replace("\n", "\n\n"),
    "comments": "; from the lab\n# v2\n" + records().replace("\n>", "\n;GATTACA\n>"),
    "no-final-newline": records().rstrip(),
    "padded": textwrap.indent(records().replace("\n", " \t\xa0\n"), "  "),
    "concatenated-boms": records().replace(">chr", "\ufeff>chr"),
    "empty-records": ">none\n" + records().replace(">chr1", ">none\n>chr1"),
    "aligned": records(bases=BASES.replace("AC", "A--C").replace("GG", "G.G")),
    "numbered": ">x\n"
    + "".join(f"{n + 1:9} {BASES[n : n + 10]} {BASES[n + 10 : n + 20]}\n" for n in range(0, 300, 20)),
    "dos-end-of-file": records() + "\x1a",
}


def test_packaged_genome():
    corpus = Corpus.read(data.GENOME)
    _header, *lines = gzip.decompress(data.GENOME.read_bytes()).split(b"\n")
    assert tokens_of(corpus) == b"".join(lines)
    assert (len(corpus.tokens), corpus.held_out, corpus.unit) == (4_639_675, 231_983, "base")


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("content", "tokens", "unit"), [(records(), BASES, "base"), (PROSE, PROSE, "byte")], ids=["fasta", "text"]
)
def test_how_a_file_is_saved_does_not_change_its_tokens(read, form, content, tokens, unit):
    corpus = read(SAVED_AS[form](content))
    assert (tokens_of(corpus), corpus.unit) == (tokens.encode(), unit)


@pytest.mark.parametrize("form", TYPED_AS)
def test_fasta_layout_does_not_change_its_tokens(read, form):
    assert tokens_of(read(TYPED_AS[form])) == BASES.encode()


@pytest.mark.parametrize("form", TYPED_AS)
@pytest.mark.parametrize("size", [1, 2, 7, 61])
def test_fasta_may_be_cut_anywhere(form, size):
    content = TYPED_AS[form]
    chunks = (content[start : start + size] for start in range(0, len(content), size))
    assert b"".join(_fasta.bases_of(_fasta.parse("x.fa", chunks))) == BASES.encode()


@pytest.mark.parametrize("form", ["crlf", "utf-16-le-bom", "gzip-utf-16-crlf"])
@pytest.mark.parametrize("size", range(40, 44))
def test_text_may_be_cut_inside_a_character_or_line_end(read, monkeypatch, form, size):
    monkeypatch.setattr(_text, "CHUNK_BYTES", size)
    content = "plain words to open the file with\n" + "é\n—🧬\n" * 50
    assert tokens_of(read(SAVED_AS[form](content))) == content.encode()


def test_protein_and_ambiguous_bases_are_kept(read):
    assert tokens_of(read(">p\nMKRISTTITTTITITTGNGAG*\n>d\nacgtnRYKM\n")) == b"MKRISTTITTTITITTGNGAGACGTNRYKM"


@pytest.mark.parametrize("content", ["> p1\nSIINFEKL\n> p2\nGILGF\n", ">p1\nsiinfekl\n>p2\ngilgf\n"])
def test_short_peptides_are_fasta(read, content):
    assert tokens_of(read(content)) == b"SIINFEKLGILGF"


def test_records_come_with_their_headers(tmp_path):
    (tmp_path / "genes").write_bytes(SAVED_AS["gzip-utf-16-crlf"](TYPED_AS["comments"]))
    parts = BASES[:100], BASES[100:101], BASES[101:]
    expected = [(f"chr{n} résumé > 1", part.encode()) for n, part in enumerate(parts)]
    assert list(data.read_records(tmp_path / "genes")) == expected
    assert b"".join(data.read_bases(str(tmp_path / "genes"))) == BASES.encode()


@pytest.mark.parametrize(("content", "message"), [("", "has no FASTA record"), ("ACGT\n", "before the first FASTA")])
def test_what_is_no_fasta_has_no_records(tmp_path, content, message):
    (tmp_path / "genes").write_text(content)
    with pytest.raises(data.DataError, match=message):
        list(data.read_records(tmp_path / "genes"))


def test_legacy_encodings_keep_their_bytes(read):
    assert tokens_of(read(records().encode("latin-1"))) == BASES.encode()
    assert tokens_of(read("déjà vu, café".encode("latin-1"))) == b"d\xe9j\xe0 vu, caf\xe9"


@pytest.mark.parametrize(
    "content",
    [
        "; settings\n[main]\nname = cat\n",
        ">>> 1 + 1\n2\n",
        "> Brevity is the soul of wit\nhello\nworld\nmississippi\n",
        ">Shopping\nAPPLES\nMILK\nBREAD\n",
        "> Did it work?\nYes\n> Every time?\nno\n",
        "> A quotation, and nothing else\n",
        "# Notes\n\nA record looks like this, with its header first:\n\n>chr1\nACGT\n",
    ],
)
def test_text_that_resembles_fasta_stays_text(read, content):
    assert tokens_of(read(content)) == content.encode()


GZIPPED = gzip.compress(records().encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (gzip.compress(b""), "is empty"),
        (">chr1 E. coli\n", "truncated: its last header, on line 1, has no sequence"),
        (records() + ">chr\n; to do\n\n", "truncated: its last header, on line 11, has no sequence"),
        ("@read\nACGT\n+\n>III\n", "is FASTQ"),
        ("{\\rtf1\\ansi >chr1\\par ACGT}", "is an RTF document"),
        (functools.reduce(lambda packed, _: gzip.compress(packed), range(4), GZIPPED), "compressed more than 4 times"),
        (bytes(range(1, 256)), "is a binary file: 18 of its first 255 bytes are control characters"),
        (GZIPPED[:5], "truncated gzip"),
        (GZIPPED[:-40], "truncated gzip"),
        (GZIPPED[:-1], "truncated gzip"),
        (GZIPPED[:-8] + bytes(8), "damaged gzip"),
        (GZIPPED[:10] + b"\xff" * 40, "damaged gzip"),
        (records().encode("utf-16")[:-1], "truncated or damaged UTF-16"),
        (records() + ">chr", "truncated: its last header, on line 11, has no sequence"),
        (records().rstrip() + records(), "line 10: '>' is not a base"),
        (records().replace("\n>chr1", "?\n>chr1"), r"line 3: '\?' is not a base"),
        ("\nMy genome\n" + records(), "line 2: 'My genome' comes before the first FASTA header"),
        (zipped(records()), "is a zip archive"),
        (lzma.compress(records().encode()), "is an xz file"),
        (random.Random(0).randbytes(4096), "is a binary file"),
        (("Краткость — сестра таланта\n" * 9).encode("utf-16-le"), "If this is UTF-16 text, save it with a byte-order"),
        (bytes(range(256)).decode("latin-1").encode("utf-16-le"), "is a binary file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_file_is_refused_by_name(read, tmp_path, content, message):
    with pytest.raises(UserError, match=message) as error:
        read(content)
    assert str(error.value).startswith(str(tmp_path / "data"))


def test_line_numbers_count_across_chunks():
    with pytest.raises(data.DataError, match="line 4: '!'"):
        list(_fasta.parse("x.fa", [">a\nAC", "GT\n\nA", "C!\n"]))


def test_shortest_data_fills_one_held_out_sequence(read):
    read("x" * 320).require_context(16)
    with pytest.raises(UserError, match=r"has 319 bytes, and --context 16 needs 320.* --context 15 or less"):
        read("x" * 319).require_context(16)


def test_folder_is_read_in_order_and_says_what_it_skips(tmp_path):
    files = {
        "c.txt": b"third",
        "b/deep/z.gz": gzip.compress(b"second "),
        "a.txt": b"first ",
        ".git/config": b"hidden",
        "b/.DS_Store": b"hidden",
        "b/image.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "b/desktop.ini": "[.ShellClassInfo]".encode("utf-16"),
        "a.txt~": b"frist ",
        "c.txt.fai": b"chr1\t300\t6\t60\t61\n",
        "empty.txt": b"",
        "run/checkpoint.safetensors": b"\0",
        "run/metrics.json": b"{}",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")

    corpus = Corpus.read(tmp_path)

    assert (tokens_of(corpus), corpus.text_files) == (b"first second third", 3)
    assert corpus.describe_skipped() == [
        ".git, b/.DS_Store, b/desktop.ini (hidden)",
        "a.txt~, c.txt.fai (a backup or an index)",
        "b/image.png (binary)",
        "b/loop (already read)",
        "empty.txt (empty)",
        "pipe (not a regular file)",
        "run (a training run)",
    ]


def test_folder_may_mix_fasta_and_text(tmp_path):
    (tmp_path / "a.fa").write_text(">a\nacgt\n")
    (tmp_path / "b.txt").write_text("acgt\n")
    corpus = Corpus.read(tmp_path)
    assert (tokens_of(corpus), corpus.unit) == (b"ACGTacgt\n", "token")


def test_folder_errors(tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(16))
    with pytest.raises(UserError, match=r"no text or FASTA files; skipped weights\.bin \(binary\)"):
        Corpus.read(tmp_path)
    (tmp_path / "cut.gz").write_bytes(GZIPPED[:-40])
    with pytest.raises(UserError, match=r"cut\.gz is a truncated gzip"):
        Corpus.read(tmp_path)


@pytest.mark.parametrize(
    ("start", "line", "tokens"),
    [(b">x\n", b"acgt", b"ACGT"), (b">", b"name", b""), (b"", b"to be\r\n", b"to be\n")],
    ids=["one line of bases", "one long header", "text"],
)
def test_memory_does_not_grow_with_a_file(read, tmp_path, monkeypatch, start, line, tokens):
    monkeypatch.setattr(token_store, "MOST_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(_text, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    count = (8 << 20) // len(line)
    content = gzip.compress(start + line * count + b"\nACGT", compresslevel=1)
    tracemalloc.start()
    try:
        corpus = read(content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    assert tokens_of(corpus) == tokens * count + (b"ACGT" if start else b"\nACGT")
    assert os.listdir(tmp_path) == ["data"]


def test_no_room_for_the_tokens_is_named(read, monkeypatch):
    monkeypatch.setattr(token_store, "MOST_IN_MEMORY", 1 << 10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot keep the data's tokens in /.*File too large.*set TMPDIR"):
            read(gzip.compress(b"to be " * 20_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_quoted_lines_are_text(read):
    content = "> To be, or not to be,\n> that is the question.\n"
    assert tokens_of(read(content)) == content.encode()


def test_a_run_in_its_data_folder_is_not_data(tmp_path):
    for name, content in (("genome.fa", records()), ("checkpoint.safetensors", "x"), ("metrics.json", "{}")):
        (tmp_path / name).write_text(content)
    assert tokens_of(Corpus.read(tmp_path)) == BASES.encode()
