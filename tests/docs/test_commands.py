"""The manual's shell commands. Those of `train`, `generate` and `doctor` run, at small sizes.

The others install, download, need a GPU or take minutes, so only their files, flags and targets are checked.
"""

import random
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from narrowgauge.cli import _parser, main
from support import manual

PROJECT = tomllib.loads((manual.ROOT / "pyproject.toml").read_text())["project"]
MAKEFILE = (manual.ROOT / "Makefile").read_text()
MAKEFILE += "".join((manual.ROOT / path).read_text() for path in re.findall(r"(?m)^include (\S+)", MAKEFILE))
TARGETS = re.findall(r"(?m)^([a-z][a-z\d-]*):", MAKEFILE)
SMALL = {"--hidden": "32", "--context": "16", "--batch": "4", "--steps": "2", "--data": "genome.fa"}
SHELL_PAGES = [page for page in manual.PAGES if manual.blocks(page, "sh")]


def commands(page):
    lines = "".join(block.text for block in manual.blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(re.sub(r"^(\w+=\S+ )+| [<>|] .*", "", line), comments=True) for line in lines)
    return [each for each in words if each]


def ours(words):
    """The arguments of a command of ours, even under torchrun."""
    if words[0] == "narrowgauge" or "-m narrowgauge" in " ".join(words):
        return words[words.index("narrowgauge") + 1 :]
    return None


def check_names(words):
    text = " ".join(words)
    if words[0] == "make":
        assert {word for word in words[1:] if re.fullmatch(r"[a-z][a-z\d-]*", word)} <= set(TARGETS), text
    for extras in re.findall(r"(?:\.|narrowgauge|\.whl)\[([a-z,]+)\]", text):
        assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys(), text
    if words[0] == "python" and len(words) > 1 and re.match(r"(benchmarks|examples|scripts|tests)/", words[1]):
        source = (manual.ROOT / words[1]).read_text()
        assert all(f'"{word}"' in source for word in words[2:] if word.startswith("--")), text


@pytest.mark.parametrize("page", manual.PAGES)
def test_commands_name_what_exists(page):
    for words in commands(page):
        check_names(words)
        if arguments := ours(words):
            _parser().parse_args(arguments)
    for span in manual.spans(page, "code_inline"):
        check_names(span.content.split())


def test_the_blocks_are_valid_shell():
    script = "".join(block.text for page in SHELL_PAGES for block in manual.blocks(page, "sh"))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def write_genome(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f">genome\n{''.join(random.Random(0).choices('ACGT', k=2000))}\n")


def train(arguments):
    given = _parser().parse_args(arguments)
    small = {} if given.resume else dict(SMALL)
    if given.data:
        small.pop("--data", None)
        data = Path(given.data)
        write_genome(data if data.suffix else data / "genome.fa")
    return main([*arguments, *(word for pair in small.items() for word in pair)])


def generate(arguments):
    if not Path(arguments[1]).exists():
        assert train(["train", "--out", arguments[1]]) == 0
    return main([*arguments, "--max-tokens", "4"])


def runner(words):
    match words:
        case ["narrowgauge", "train", *_]:
            return train
        case ["narrowgauge", "generate", model, *_] if model.startswith("runs/"):
            return generate
        case ["narrowgauge", "doctor", *_]:
            return main
    return None


@pytest.mark.parametrize("page", [page for page in SHELL_PAGES if any(map(runner, commands(page)))])
def test_a_pages_commands_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_genome(Path(SMALL["--data"]))
    for words in filter(runner, commands(page)):
        assert runner(words)(words[1:]) == 0, " ".join(words)
