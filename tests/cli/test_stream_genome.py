"""examples/stream_genome.py, on a tiny run."""

import gzip
import math
import random
import re
import runpy
from pathlib import Path

import pytest
import torch

from narrowgauge.cli import main
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.model import ByteModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "stream_genome.py"
TINY = "train --data genome.fa.gz --out run --model hyena --hidden 32 --context 16 --batch 16 --lr 0.01 --recipe bf16"
# A model that forgot the past at each chunk's start would lose its place in the triples.
BASES = "".join(random.Random(0).choices(["AAG", "AAC"], k=200))


@pytest.fixture(autouse=True)
def _in_folder_with_genome(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [BASES[start : start + 70] for start in range(0, len(BASES), 70)]
    Path("genome.fa.gz").write_bytes(gzip.compress("\n".join([">genome", *lines]).lower().encode()))


@pytest.fixture
def stream(monkeypatch, capsys):
    def run(flags):
        monkeypatch.setattr("sys.argv", ["stream_genome.py", *flags.split()])
        capsys.readouterr()
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_any_chunk_size_gives_the_loss_of_one_pass(device, stream):
    assert main(f"{TINY} --layers 3 --no-attention --steps 40 --device {device}".split()) == 0
    saved = checkpoint.load(Path("run/checkpoint.safetensors"))
    model = ByteModel(saved.settings, torch.device(device))
    model.load_state_dict({key[6:]: value for key, value in saved.tensors.items() if key.startswith("model.")})
    tokens = torch.tensor([list(BASES.encode())], device=device)
    expected = model(tokens[:, :-1], tokens[:, 1:]).mean().item() / math.log(2)

    for chunk in (5, 256):
        output = stream(f"run --fasta genome.fa.gz --chunk {chunk} --device {device}")
        assert f"599 bases in chunks of {chunk}," in output
        assert float(re.search(r"([\d.]+) bits a base", output)[1]) == pytest.approx(expected, abs=5e-3)
        assert re.search(r"Peak memory [\d,]+ MiB", output)


def test_refuses_a_model_with_attention_and_a_missing_run(stream):
    assert main(f"{TINY} --layers 4 --steps 1 --device cpu".split()) == 0
    with pytest.raises(SystemExit, match=r"run has attention layers.*--no-attention"):
        stream("run")
    with pytest.raises(SystemExit, match=r"missing/checkpoint\.safetensors"):
        stream("missing")
