"""What a later release has written is refused by its version, whatever else has changed in it."""

import json
import pickle
import shutil

import pytest
import safetensors.torch
import stored_files as stored
import torch
import torch.distributed.checkpoint
from stored_files import RECIPES, STORED, WIDTH

import narrowgauge.torch as ng
from narrowgauge import _formats
from narrowgauge.cli import main

UPGRADE = r"version.* is 2, and this release reads version 1\. Upgrade narrowgauge"


@pytest.mark.parametrize("command", ["train --resume --device cpu --out", "generate --device cpu"])
def test_a_training_run(command, tmp_path, capsys):
    metadata = {"format": "narrowgauge-train", "format_version": "5"}
    safetensors.torch.save_file({}, tmp_path / "checkpoint.safetensors", metadata)
    assert main([*command.split(), str(tmp_path), *(["prompt"] if "generate" in command else [])]) == 1
    assert "format_version is 5, and this release reads version 4. Upgrade narrowgauge" in capsys.readouterr().err


def test_the_state_dict_of_any_module():
    for module in stored.every_module("cpu").values():
        with pytest.raises(RuntimeError, match=UPGRADE):
            module.load_state_dict({"fp8_meta_version": torch.tensor(2)}, strict=False)


def test_an_extra_state():
    content = bytearray(pickle.dumps({"fp8_meta_version": 2, "forward": 0}))
    with pytest.raises(RuntimeError, match=UPGRADE):
        ng.Linear(2, 2, device="cpu").load_state_dict({"_extra_state": torch.frombuffer(content, dtype=torch.uint8)})


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
def test_an_optimizers_state_dict(name):
    with pytest.raises(ValueError, match=UPGRADE):
        stored.optimizer_for(name, torch.zeros(2, 2), lr=0.1)[1].load_state_dict({"version": 2})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint(tmp_path):
    shutil.copy(STORED / "distributed-1/run/latest", tmp_path)
    torch.distributed.checkpoint.save({"version": 2}, checkpoint_id=tmp_path / "checkpoint-1", no_dist=True)
    with pytest.raises(ValueError, match=UPGRADE):
        ng.distributed.load_checkpoint(tmp_path, *stored.small_training("cpu", lr=0.1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: RECIPES["current"],
        lambda: ng.TransformerLayer(WIDTH, WIDTH, 1, device="cpu"),
        lambda: stored.quantized_linear(RECIPES["mxfp8"], "cpu").weight,
        lambda: stored.optimizer_for("sgd", torch.zeros(2), lr=0.1)[1],
    ],
    ids=["recipe", "module", "quantized tensor", "optimizer"],
)
def test_a_pickle(make, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_formats, "PICKLE", _formats.Format(2))
        content = pickle.dumps(make())
    with pytest.raises(ValueError, match=UPGRADE):
        pickle.loads(content)


def test_an_exported_program():
    with pytest.raises(ValueError, match=UPGRADE):
        torch.ops.narrowgauge.run(json.dumps({"version": 2}), [torch.zeros(1)], [], [])
