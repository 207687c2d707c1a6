"""The command line of `narrowgauge train`, short of training."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import narrowgauge.cli
from narrowgauge.cli import main
from narrowgauge.cli.train.flags import for_new_run
from narrowgauge.cli.train.settings import Settings


def run_without_torch(*arguments, cwd):
    """Run `python -m narrowgauge` where torch cannot be imported."""
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('narrowgauge', {}, '__main__')"
    environment = {**os.environ, "PYTHONPATH": str(Path(narrowgauge.cli.__file__).parents[2])}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, check=False)


@pytest.mark.parametrize(("arguments", "shown"), [(["--help"], "train"), (["train", "--help"], "--recipe")])
def test_help_needs_no_torch(tmp_path, arguments, shown):
    result = run_without_torch(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert shown in result.stdout


def test_missing_torch_names_the_extra(tmp_path):
    result = run_without_torch("train", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr == "narrowgauge train: torch is not installed. Run: pip install 'narrowgauge[torch]'\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps: expected a whole number from 1"),
        ("--batch -4", "--batch: expected a whole number from 1"),
        ("--layers two", "got 'two'"),
        ("--seed -1", "--seed: expected a whole number from 0"),
        ("--lr nan", "--lr: expected a number above 0"),
        ("--checkpoint-every 0", "--checkpoint-every: expected a number above 0"),
        ("--recipe fp8", "invalid choice: 'fp8'"),
        ("--model mamba", "invalid choice: 'mamba'"),
        ("--resume --overwrite", "not allowed with"),
    ],
)
def test_bad_flag_is_one_line(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.fa", "missing.fa does not exist"),
        ("--data empty.fa", "empty.fa is empty"),
        ("--data short.fa --out new", "short.fa is too short: it has 4 bases"),
        ("--hidden 64 --heads 3", "--hidden 64 does not split into --heads 3"),
        ("--hidden 36 --heads 4", "--hidden 36 does not split into --heads 4 of an even size"),
        ("--model hyena --hidden 64 --heads 3", "--hidden 64 does not split into --heads 3"),
        ("--no-attention", "--no-attention would leave a Transformer without layers. Add --model hyena"),
        ("--model hyena --no-attention --heads 2", "--heads 2 has no effect: a model with --no-attention has no"),
        ("--model hyena --layers 3 --attention", "--attention has no effect: a Hyena model of --layers 3 has no"),
        ("--topk 2", "--topk 2 has no effect: the model has no experts"),
        ("--experts 2 --topk 3", "--topk 3 cannot be chosen from --experts 2"),
        ("--experts 1025", "--experts 1025 is out of range"),
        ("--layers 1025", "--layers 1025 is out of range. Pass from 1 to 1024"),
        ("--hidden 1048576 --data missing.fa", "this run needs over "),
        ("--batch 2147483647 --data missing.fa", "this run needs over "),
        ("--device tpu", "--device 'tpu' is not a device"),
        ("--device cuda:99", "--device cuda:99: "),
        ("--out short.fa", "cannot make the folder short.fa"),
        ("--overwrite", "--overwrite needs --out"),
        ("--resume", "no checkpoint under runs/"),
        ("--resume --out new", "no checkpoint.safetensors in new"),
    ],
)
def test_bad_request_is_one_line_and_leaves_no_run(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.fa").touch()
    Path("short.fa").write_text(">x\nACGT\n")
    assert main(["train", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name for path in tmp_path.rglob("*")} <= {"empty.fa", "short.fa", "runs"}


def test_gpu_default_is_the_reference_model():
    assert for_new_run({}, "cuda") == Settings(
        layers=6, hidden=384, ffn=1024, heads=6, context=512, batch=32, steps=2000, lr=1e-3, recipe="delayed"
    )


def test_hyena_stripes_are_those_of_evo_2():
    kinds = list(for_new_run({"model": "hyena", "layers": 32}, "cuda").layer_kinds())
    assert [index for index, kind in enumerate(kinds) if kind == "attention"] == [3, 10, 17, 24, 31]
    assert [kind for kind in kinds if kind != "attention"] == ["short", "medium", "long"] * 9


def test_model_without_attention_has_only_mixers_and_any_width():
    chosen = for_new_run({"model": "hyena", "attention": False, "layers": 5, "hidden": 33}, "cpu")
    assert list(chosen.layer_kinds()) == ["short", "medium", "long", "short", "medium"]


@pytest.mark.parametrize(
    ("flags", "ffn", "heads"),
    [
        ({"hidden": 768}, 2048, 12),
        ({"hidden": 32}, 128, 1),
        ({"hidden": 768, "experts": 8}, 1024, 12),
        ({"hidden": 768, "experts": 1}, 2048, 12),
        ({"hidden": 200}, 576, 2),
        ({"hidden": 768, "ffn": 100, "heads": 4}, 100, 4),
    ],
)
def test_ffn_and_heads_follow_hidden_unless_given(flags, ffn, heads):
    chosen = for_new_run(flags, "cuda")
    assert (chosen.ffn, chosen.heads) == (ffn, heads)
