"""The checkpoint file's format, and what happens when it is foreign, damaged or cannot be written."""

import json
import os
import struct
import zlib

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
    "hidden": 2,
    "ffn": 1,
    "heads": 1,
    "context": 16,
    "batch": 4,
    "steps": 10,
    "lr": 0.01,
    "recipe": "current",
    "seed": 7,
    "deterministic": False,
    "model": "hyena",
    "attention": False,
    "optimizer": "muonclip",
    "experts": 4,
    "topk": 2,
}
RECORDS = {
    "settings": json.dumps(SETTINGS),
    "data": json.dumps({"path": None, "tokens": 1000, "sha256": "ab"}),
    "timing": json.dumps({"steps": 2, "seconds": 0.5}),
}
METADATA = {"format": "narrowgauge-train", "format_version": "4", **RECORDS}


def example(**tensors):
    return Checkpoint(Settings(**SETTINGS), DataRecord(None, 1000, "ab"), Timing(2, 0.5), tensors)


def with_settings(**changes):
    return METADATA | {"settings": json.dumps(SETTINGS | changes)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def test_writes_version_4_as_plain_safetensors(path):
    matrix = torch.arange(6.0).view(2, 3)
    checkpoint.save(path, example(strided=matrix.T, shared=matrix[1]))
    with safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata()
        contents = {name: text.encode() for name, text in RECORDS.items()}
        contents |= {"strided": struct.pack("<6f", 0, 3, 1, 4, 2, 5), "shared": struct.pack("<3f", 3, 4, 5)}
        assert json.loads(metadata.pop("crc32")) == {name: zlib.crc32(content) for name, content in contents.items()}
        assert metadata == METADATA
        assert file.get_tensor("strided").tolist() == [[0, 3], [1, 4], [2, 5]]
        assert file.get_tensor("shared").tolist() == [3, 4, 5]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not written by narrowgauge train"),
        ({"format": "pt"}, "not written by narrowgauge train"),
        (METADATA | {"format_version": "3"}, "format_version is 3, and this release reads version 4"),
        (METADATA | {"format_version": "one"}, "damaged"),
        (METADATA | {"settings": "{"}, "damaged"),
        (METADATA | {"settings": "[" * 100_000}, "damaged"),
        (METADATA | {"data": "{}"}, "damaged .it lacks 'path'"),
        (METADATA | {"timing": '{"steps": 2, "seconds": NaN}'}, "damaged .its timing is 2 steps in nan seconds"),
        (METADATA | {"crc32": '{"losses": 0, "gone": 0}'}, "damaged .it lacks 'gone'"),
        (METADATA | {"crc32": "{}"}, "damaged .settings does not match its entry in crc32"),
        (with_settings(model="mamba"), "cannot use: the model 'mamba' is not one of.*Upgrade"),
        (with_settings(steps="ten"), "damaged .steps is 'ten'"),
        (with_settings(batch=True), "damaged .batch is True"),
        (with_settings(heads=0), "damaged .heads: expected a whole number from 1"),
        (with_settings(lr=-1.0), "damaged .lr: expected a number above 0"),
        (with_settings(hidden=2**20), "damaged .its settings need 4,398,059,094,016 weights, and it has 100"),
    ],
)
def test_refuses_other_metadata(path, metadata, message):
    safetensors.torch.save_file({"losses": torch.zeros(100)}, path, metadata)
    with pytest.raises(UserError, match=message):
        checkpoint.load(path)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_refuses_a_truncated_file(path, kept):
    checkpoint.save(path, example(losses=torch.zeros(100)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is truncated or damaged"):
        checkpoint.load(path)


def test_refuses_a_tensor_whose_bits_have_changed(path):
    checkpoint.save(path, example(losses=torch.zeros(100)))
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match=r"damaged \(losses does not match its entry in crc32\)\. Restore"):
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
