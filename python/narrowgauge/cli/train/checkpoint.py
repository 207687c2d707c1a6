"""The checkpoint file: named tensors and JSON metadata in safetensors. docs/training.md has the format."""

import argparse
import contextlib
import dataclasses
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch

from narrowgauge._formats import TRAIN_CHECKPOINT
from narrowgauge.cli import devices
from narrowgauge.cli.errors import UserError, one_line
from narrowgauge.cli.train import folder
from narrowgauge.cli.train.flags import FLAG_TYPES
from narrowgauge.cli.train.settings import Settings

FORMAT = "narrowgauge-train"
_RECORDS = "settings", "data", "timing"

_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """Where a run's data was (None for the packaged genome), and how to recognise it."""

    path: str | None
    tokens: int
    sha256: str


@dataclasses.dataclass
class Timing:
    """The steps that were timed, and how long they took."""

    steps: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    data: DataRecord
    timing: Timing
    tensors: dict[str, torch.Tensor]


def _checksum(content: str | torch.Tensor) -> int:
    if isinstance(content, str):
        return zlib.crc32(content.encode())
    return zlib.crc32(content.reshape(-1).view(torch.uint8).numpy().data)


def save(path: Path, checkpoint: Checkpoint) -> None:
    """The report beside it goes, since it describes the earlier checkpoint."""
    records = {name: json.dumps(dataclasses.asdict(getattr(checkpoint, name))) for name in _RECORDS}
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in checkpoint.tensors.items()
    }
    contents: dict[str, str | torch.Tensor] = {**records, **tensors}
    checksums = {name: _checksum(content) for name, content in contents.items()}
    metadata = {"format": FORMAT, "format_version": str(TRAIN_CHECKPOINT.version), "crc32": json.dumps(checksums)}
    folder.write(path, safetensors.torch.save(tensors, metadata | records), folder.REPORT)


def load(path: Path, prefix: str = "") -> Checkpoint:
    """Reads the tensors whose names begin with `prefix`, and takes it off their names."""
    with restoring(path), safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        _check_format(path, metadata)
        names = list(file.keys())
        tensors = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
        if "crc32" in metadata:
            _verify({name: metadata[name] for name in _RECORDS} | tensors, names, json.loads(metadata["crc32"]))
        settings = _settings(path, metadata["settings"], sum(math.prod(file.get_slice(n).get_shape()) for n in names))
        timing = _record(Timing, metadata["timing"])
        if not (0 <= timing.steps < 2**63 and 0 <= timing.seconds < math.inf):
            raise ValueError(f"its timing is {timing.steps} steps in {timing.seconds} seconds")
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        return Checkpoint(settings, _record(DataRecord, metadata["data"]), timing, tensors)


@contextlib.contextmanager
def restoring(path: Path) -> Iterator[None]:
    """Blames the checkpoint for what goes wrong inside."""
    try:
        yield
    except (safetensors.SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if devices.is_out_of_memory(error):
            raise
        detail = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise UserError(
            f"{path} is truncated or damaged ({detail}). Restore it from a copy, or train again with --overwrite."
        ) from None


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise UserError(f"{path} was not written by narrowgauge train. Check the path.")
    version = int(metadata["format_version"])
    try:
        TRAIN_CHECKPOINT.check(version, f"{path}: format_version")
    except ValueError as error:
        raise UserError(str(error)) from None


def _verify(contents: dict[str, Any], tensor_names: list[str], checksums: Any) -> None:
    if not isinstance(checksums, dict):
        raise TypeError("crc32 is no JSON object")
    for name in sorted(checksums.keys() - {*_RECORDS, *tensor_names}):
        raise KeyError(name)
    for name, content in contents.items():
        if checksums.get(name) != _checksum(content):
            raise ValueError(f"{name} does not match its entry in crc32")


def _settings(path: Path, encoded: str, stored_values: int) -> Settings:
    """Checked before a model is built from them."""
    try:
        settings = _record(Settings, encoded)
    except UserError as error:
        raise UserError(f"{path} has settings that this release cannot use: {error}") from None
    if settings.least_parameters() > stored_values:
        raise ValueError(f"its settings need {settings.least_parameters():,} weights, and it has {stored_values:,}")
    return settings


def _record(kind: type[_Record], encoded: str) -> _Record:
    """A setting must be one that its flag would take."""
    values = json.loads(encoded)
    for name, expected in kind.__annotations__.items():
        value = values[name]
        if not isinstance(value, expected) or isinstance(value, bool) != (expected is bool):
            raise TypeError(f"{name} is {value!r}")
        if kind is Settings and name in FLAG_TYPES:
            try:
                FLAG_TYPES[name](str(value))
            except argparse.ArgumentTypeError as error:
                raise ValueError(f"{name}: {error}") from None
    return kind(**values)
