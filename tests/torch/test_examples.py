"""The Python examples, run as scripts."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from test_convert import MODELS

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(EXAMPLES / name, run_name="__main__")


def test_a_new_format_takes_under_40_lines_and_learns(monkeypatch, capsys):
    run("custom_format.py", monkeypatch)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len((EXAMPLES / "custom_format.py").read_text().splitlines()) < 40
    assert losses[-1] < losses[0] / 3


@pytest.fixture
def folder(tmp_path):
    """A tokenizer and a text in which each word decides the next."""
    words = [f"w{index}" for index in range(8)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(words * 40))
    return tmp_path


@pytest.mark.parametrize(("name", "layers"), [("llama", 14), ("gpt2", 8)])
def test_fine_tuning_a_tiny_model_under_every_recipe(name, layers, device, folder, monkeypatch, capsys):
    MODELS[name]().save_pretrained(folder)
    sizes = ["--steps", 6, "--held-out-batches", 1, "--length", 16, "--learning-rate", 1e-2]
    run("fine_tune.py", monkeypatch, "--model", folder, "--text", folder / "text", "--device", device, *sizes)

    output = capsys.readouterr().out
    assert f"{layers} of {layers + 1} linear layers converted" in output
    rows = {row[0]: row[1:] for row in re.findall(r"(?m)^(\w+) +([\d.]+) +\S+% +([\d.]+)", output)}
    assert list(rows) == ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"]
    tokens = torch.arange(16)[None] % 8
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder).double()(tokens, labels=tokens).loss.exp().item()
    for before, after in rows.values():
        assert float(before) == pytest.approx(exact, rel=0.05)
        assert float(after) < exact / 3
    assert len(set(rows.values())) > 3


def test_a_short_text_is_named(folder, monkeypatch):
    with pytest.raises(SystemExit, match="The text has 320 tokens"):
        run("fine_tune.py", monkeypatch, "--model", folder, "--text", folder / "text")
