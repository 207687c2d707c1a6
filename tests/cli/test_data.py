"""Files and folders as people save them, read into tokens."""

import codecs
import gzip
import io
import lzma
import os
import random
import textwrap
import tracemalloc
import zipfile

import pytest

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import fasta, text
from narrowgauge.cli.train.data import GENOME, Corpus

BASES = "".join(random.Random(0).choices("ACGT", k=300))
PROSE = "> To be, or not to be\n\nThat is the question — whether ’tis nobler\nin the mind to suffer.\n"


def records(width=60, bases=BASES):
    parts = (bases[:100], bases[100:101], bases[101:])
    return "".join(f">chr{n} résumé > 1\n{textwrap.fill(part, width)}\n" for n, part in enumerate(parts))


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
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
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
    "empty-records": ">none\n" + records() + ">none\n",
    "aligned": records(bases=BASES.replace("AC", "A--C").replace("GG", "G.G")),
    "numbered": ">x\n"
    + "".join(f"{n + 1:9} {BASES[n : n + 10]} {BASES[n + 10 : n + 20]}\n" for n in range(0, 300, 20)),
    "dos-end-of-file": records() + "\x1a",
}


def test_packaged_genome():
    corpus = Corpus.read(GENOME)
    _header, *lines = gzip.decompress(GENOME.read_bytes()).split(b"\n")
    assert corpus.tokens == b"".join(lines)
    assert (len(corpus.tokens), corpus.held_out, corpus.unit) == (4_639_675, 231_983, "base")


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("content", "tokens", "unit"), [(records(), BASES, "base"), (PROSE, PROSE, "byte")], ids=["fasta", "text"]
)
def test_how_a_file_is_saved_does_not_change_its_tokens(read, form, content, tokens, unit):
    corpus = read(SAVED_AS[form](content))
    assert (corpus.tokens, corpus.unit) == (tokens.encode(), unit)


@pytest.mark.parametrize("form", TYPED_AS)
def test_fasta_layout_does_not_change_its_tokens(read, form):
    assert read(TYPED_AS[form]).tokens == BASES.encode()


@pytest.mark.parametrize("form", TYPED_AS)
@pytest.mark.parametrize("size", [1, 2, 7, 61])
def test_fasta_may_be_cut_anywhere(form, size):
    content = TYPED_AS[form]
    chunks = (content[start : start + size] for start in range(0, len(content), size))
    assert b"".join(fasta.read_bases("x.fa", chunks)) == BASES.encode()


@pytest.mark.parametrize("form", ["crlf", "utf-16-le-bom", "gzip-utf-16-crlf"])
@pytest.mark.parametrize("size", range(40, 44))
def test_text_may_be_cut_inside_a_character_or_line_end(read, monkeypatch, form, size):
    monkeypatch.setattr(text, "CHUNK_BYTES", size)
    content = "plain words to open the file with\n" + "é\n—🧬\n" * 50
    assert read(SAVED_AS[form](content)).tokens == content.encode()


def test_protein_and_ambiguous_bases_are_kept(read):
    assert read(">p\nMKRISTTITTTITITTGNGAG*\n>d\nacgtnRYKM\n").tokens == b"MKRISTTITTTITITTGNGAGACGTNRYKM"


def test_legacy_encodings_keep_their_bytes(read):
    assert read(records().encode("latin-1")).tokens == BASES.encode()
    assert read("déjà vu, café".encode("latin-1")).tokens == b"d\xe9j\xe0 vu, caf\xe9"


@pytest.mark.parametrize(
    "content",
    [
        "; settings\n[main]\nname = cat\n",
        ">>> 1 + 1\n2\n",
        "# Notes\n\nA record looks like this, with its header first:\n\n>chr1\nACGT\n",
    ],
)
def test_text_that_resembles_fasta_stays_text(read, content):
    assert read(content).tokens == content.encode()


GZIPPED = gzip.compress(records().encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (gzip.compress(b""), "is empty"),
        (">chr1 E. coli\n", "is empty"),
        (GZIPPED[:5], "truncated gzip"),
        (GZIPPED[:-40], "truncated gzip"),
        (GZIPPED[:-1], "truncated gzip"),
        (GZIPPED[:-8] + bytes(8), "damaged gzip"),
        (GZIPPED[:10] + b"\xff" * 40, "damaged gzip"),
        (records().encode("utf-16")[:-1], "truncated or damaged UTF-16"),
        (records() + ">chr", "truncated: it ends inside the header on line 11"),
        (records().rstrip() + records(), "line 10: '>' is not a base"),
        (records().replace("\n>chr1", "?\n>chr1"), r"line 3: '\?' is not a base"),
        ("\nMy genome\n" + records(), "line 2: 'My genome' comes before the first FASTA header"),
        (zipped(records()), "is a zip archive"),
        (lzma.compress(records().encode()), "is an xz file"),
        (random.Random(0).randbytes(4096), "is a binary file"),
        (bytes(range(256)).decode("latin-1").encode("utf-16-le"), "is a binary file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_file_is_refused_by_name(read, tmp_path, content, message):
    with pytest.raises(UserError, match=message) as error:
        read(content)
    assert str(error.value).startswith(str(tmp_path / "data"))


def test_line_numbers_count_across_chunks():
    with pytest.raises(UserError, match="line 4: '!'"):
        list(fasta.read_bases("x.fa", [">a\nAC", "GT\n\nA", "C!\n"]))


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

    assert (corpus.tokens, corpus.text_files) == (b"first second third", 3)
    assert corpus.describe_skipped() == [
        ".git, b/.DS_Store (hidden)",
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
    assert (corpus.tokens, corpus.unit) == (b"ACGTacgt\n", "token")


def test_folder_errors(tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(16))
    with pytest.raises(UserError, match=r"no text or FASTA files; skipped weights\.bin \(binary\)"):
        Corpus.read(tmp_path)
    (tmp_path / "cut.gz").write_bytes(GZIPPED[:-40])
    with pytest.raises(UserError, match=r"cut\.gz is a truncated gzip"):
        Corpus.read(tmp_path)


def test_large_file_is_held_once(tmp_path):
    size = 32 << 20
    path = tmp_path / "one-line.fa.gz"
    path.write_bytes(gzip.compress(b">x\n" + b"acgt" * (size // 4), compresslevel=1))
    tracemalloc.start()
    try:
        corpus = Corpus.read(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(corpus.tokens) == size
    assert peak < 1.5 * size


def test_quoted_lines_are_text(read):
    content = "> To be, or not to be,\n> that is the question.\n"
    assert read(content).tokens == content.encode()


def test_a_run_in_its_data_folder_is_not_data(tmp_path):
    for name, content in (("genome.fa", records()), ("checkpoint.safetensors", "x"), ("metrics.json", "{}")):
        (tmp_path / name).write_text(content)
    assert Corpus.read(tmp_path).tokens == BASES.encode()
