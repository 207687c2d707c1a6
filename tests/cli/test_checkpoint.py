"""The checkpoint file's format, and what happens when it is foreign, damaged or cannot be written."""

import json
import os

import pytest
import safetensors
import safetensors.torch
import torch

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.checkpoint import Checkpoint, DataRecord, Timing
from narrowgauge.cli.train.settings import Settings

SETTINGS = {
    "layers": 1,
    "hidden": 32,
    "ffn": 64,
    "heads": 2,
    "context": 16,
    "batch": 4,
    "steps": 10,
    "lr": 0.01,
    "recipe": "current",
    "seed": 7,
    "deterministic": False,
}
# Version 1 as docs/training.md states it. Files like this must load for ever.
VERSION_1 = {
    "format": "narrowgauge-train",
    "format_version": "1",
    "settings": json.dumps(SETTINGS),
    "data": json.dumps({"path": None, "tokens": 1000, "sha256": "ab"}),
    "timing": json.dumps({"steps": 2, "seconds": 0.5}),
}
HYENA_SETTINGS = {**SETTINGS, "model": "hyena", "attention": False}
VERSION_2 = {**VERSION_1, "format_version": "2", "settings": json.dumps(HYENA_SETTINGS)}
MUON_SETTINGS = {**HYENA_SETTINGS, "optimizer": "muonclip"}
VERSION_3 = {**VERSION_1, "format_version": "3", "settings": json.dumps(MUON_SETTINGS)}
EXPERT_SETTINGS = {**MUON_SETTINGS, "experts": 4, "topk": 2}
VERSION_4 = {**VERSION_1, "format_version": "4", "settings": json.dumps(EXPERT_SETTINGS)}


def example(**tensors):
    return Checkpoint(Settings(**EXPERT_SETTINGS), DataRecord(None, 1000, "ab"), Timing(2, 0.5), tensors)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def test_writes_version_4_as_plain_safetensors(path):
    matrix = torch.arange(6.0).view(2, 3)
    checkpoint.save(path, example(strided=matrix.T, shared=matrix[1]))
    with safetensors.safe_open(path, framework="pt") as file:
        assert file.metadata() == VERSION_4
        assert file.get_tensor("strided").tolist() == [[0, 3], [1, 4], [2, 5]]
        assert file.get_tensor("shared").tolist() == [3, 4, 5]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("metadata", "model", "attention", "optimizer", "experts", "topk"),
    [
        (VERSION_1, "transformer", True, "adam", 0, 0),
        (VERSION_2, "hyena", False, "adam", 0, 0),
        (VERSION_3, "hyena", False, "muonclip", 0, 0),
        (VERSION_4, "hyena", False, "muonclip", 4, 2),
    ],
)
def test_reads_every_version(path, metadata, model, attention, optimizer, experts, topk):
    safetensors.torch.save_file({"losses": torch.tensor([8.0, 7.5])}, path, metadata)
    loaded = checkpoint.load(path)
    expected = example()
    assert (loaded.settings, loaded.data, loaded.timing) == (
        Settings(**SETTINGS, model=model, attention=attention, optimizer=optimizer, experts=experts, topk=topk),
        expected.data,
        expected.timing,
    )
    assert loaded.tensors["losses"].tolist() == [8.0, 7.5]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not written by narrowgauge train"),
        ({"format": "pt"}, "not written by narrowgauge train"),
        (
            {"format": "narrowgauge-train", "format_version": "5"},
            "format version 5.*up to version 4.*Upgrade",
        ),
        ({**VERSION_1, "format_version": "one"}, "damaged"),
        ({**VERSION_1, "settings": "{"}, "damaged"),
        ({**VERSION_1, "format_version": "2"}, "damaged .it lacks 'model'"),
        ({**VERSION_2, "settings": json.dumps({**HYENA_SETTINGS, "model": "mamba"})}, "'mamba' is not one of.*Upgrade"),
        ({**VERSION_1, "data": "{}"}, "damaged .it lacks 'path'"),
        ({**VERSION_1, "settings": json.dumps({**SETTINGS, "steps": "ten"})}, "damaged .steps is 'ten'"),
    ],
)
def test_refuses_other_metadata(path, metadata, message):
    safetensors.torch.save_file({"losses": torch.zeros(1)}, path, metadata)
    with pytest.raises(UserError, match=message):
        checkpoint.load(path)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_refuses_a_truncated_file(path, kept):
    checkpoint.save(path, example(losses=torch.zeros(100)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is truncated or damaged"):
        checkpoint.load(path)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left on device"), UserError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_leaves_the_earlier_checkpoint(path, monkeypatch, fault, raised):
    checkpoint.save(path, example(losses=torch.zeros(1)))
    earlier = path.read_bytes()

    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        checkpoint.save(path, example(losses=torch.ones(2)))
    assert path.read_bytes() == earlier
    assert os.listdir(path.parent) == [path.name]
