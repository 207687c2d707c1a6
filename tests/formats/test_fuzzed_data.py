"""Data files with any content give their tokens, or one line that names them."""

import gzip
import re
from pathlib import Path

import pytest

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train.data import Corpus
from narrowgauge.data import DataError, _fasta, _text
from support.fuzzing import damaged, fuzz

ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"
WORDS = ["to", "be", "a", "cat", "question", "naïve", "—", "🧬", "1.5"]


def some_fasta(draw):
    lines, bases = [], ""
    for number in range(draw.randint(1, 4)):
        letters = "".join(draw.choices(draw.choice(("ACGT", "acgtN", "ACDEFGHIKLMNPQRSTVWY")), k=draw.randint(40, 200)))
        width = draw.choice((20, 60, 1000))
        lines += draw.choice(([], [""], ["; a note"], ["# v2", " "]))
        lines += [
            f">{number} {draw.choice(WORDS)}",
            *(letters[at : at + width] for at in range(0, len(letters), width)),
        ]
        bases += letters.upper()
    return "\n".join(lines) + draw.choice(("", "\n")), bases


def some_prose(draw):
    lines = [" ".join(draw.choices(WORDS, k=draw.choice((1, 1, 9)))) for _ in range(draw.randint(0, 9))]
    text = draw.choice(("", "> Brevity is the soul of wit\n")) + "\n".join(["It is what it is, they say.", *lines])
    return text, text


def saved(draw, text):
    content = text.replace("\n", draw.choice(("\n", "\r\n", "\r"))).encode(draw.choice(ENCODINGS))
    return gzip.compress(content, mtime=0) if draw.random() < 0.3 else content


def test_a_clean_file_gives_its_tokens_and_a_damaged_one_at_worst_a_message(tmp_path, monkeypatch):
    path = tmp_path / "data"

    def tokens_of(content):
        path.write_bytes(content)
        tokens = Corpus.read(path).tokens
        return tokens.read([0], len(tokens))

    def check(draw):
        monkeypatch.setattr(_text, "CHUNK_BYTES", 1 << 13)
        text, tokens = draw.choice((some_fasta, some_prose))(draw)
        content = saved(draw, text)
        assert tokens_of(content) == tokens.encode()
        try:
            found, message = tokens_of(damaged(draw, content)), None
        except UserError as error:
            message = str(error)
        if message is None:
            assert found
        else:
            assert re.fullmatch(rf"{re.escape(str(path))}[ ,].+\. [A-Z].+\.", message)
        return message is None

    fuzz(check, 500)


def line_by_line(text):
    """The records, or else the number of the first faulty line."""
    records, header_line = [], None
    for number, line in enumerate((line.strip(" \t\ufeff") for line in text.split("\n")), 1):
        if line.startswith(">"):
            records.append([line[1:].strip(" \t\ufeff"), b""])
            header_line = number
        elif line and line[0] not in ";#":
            if not records or re.search("[>;#é!]", line):
                return number
            records[-1][1] += re.sub("[^A-Z]", "", line.upper()).encode()
    return records if records and records[-1][1] else header_line


def test_the_parser_agrees_with_a_plain_one_wherever_the_text_is_cut():
    pieces = {"\n>": 6, "\n": 12, "ac": 20, "GT": 20, " ": 4, "\t": 1, "\ufeff": 1, "-": 2, "7": 1, "\n;": 2, "\n #": 1}
    pieces |= dict.fromkeys(">;é!", 0.3)

    def check(draw):
        text = draw.choice((">", ">", "")) + "".join(draw.choices([*pieces], [*pieces.values()], k=draw.randint(0, 40)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.choice((0, 3, 50))))
        parts = _fasta.parse(Path("x"), (text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)))
        wanted, records = line_by_line(text), []
        if not isinstance(wanted, list):
            with pytest.raises(DataError, match=rf"line {wanted}\b" if wanted else "no FASTA record"):
                list(parts)
            return False
        for part in parts:
            if isinstance(part, str):
                records.append([part, b""])
            else:
                records[-1][1] += part
        assert records == wanted
        return True

    fuzz(check, 2000)
