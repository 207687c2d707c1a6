"""The checkpoint file: named tensors and JSON metadata in safetensors. docs/training.md has the format."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import folder
from narrowgauge.cli.train.settings import Settings

FORMAT = "narrowgauge-train"
VERSION = 4
# The settings that each version added, with the values that earlier ones imply.
_ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"model": "transformer", "attention": True},
    3: {"optimizer": "adam"},
    4: {"experts": 0, "topk": 0},
}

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


def save(path: Path, checkpoint: Checkpoint) -> None:
    metadata = {"format": FORMAT, "format_version": str(VERSION)}
    for name in ("settings", "data", "timing"):
        metadata[name] = json.dumps(dataclasses.asdict(getattr(checkpoint, name)))
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in checkpoint.tensors.items()
    }
    folder.write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(path: Path, prefix: str = "") -> Checkpoint:
    """Reads the tensors whose names begin with `prefix`, and takes it off their names."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            version = _format_version(path, metadata)
            implied = {
                name: value
                for since, added in _ADDED_SETTINGS.items()
                for name, value in added.items()
                if version < since
            }
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            return Checkpoint(
                settings=_record(Settings, metadata["settings"], **implied),
                data=_record(DataRecord, metadata["data"]),
                timing=_record(Timing, metadata["timing"]),
                tensors={name.removeprefix(prefix): file.get_tensor(name) for name in names},
            )
    except (safetensors.SafetensorError, ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, cause: Exception) -> UserError:
    detail = f"it lacks {cause}" if isinstance(cause, KeyError) else " ".join(str(cause).split())
    return UserError(
        f"{path} is truncated or damaged ({detail}). Restore it from a copy, or train again with --overwrite."
    )


def _format_version(path: Path, metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise UserError(f"{path} was not written by narrowgauge train. Check the path.")
    version = int(metadata["format_version"])
    if version > VERSION:
        raise UserError(
            f"{path} has format version {version}, and this narrowgauge reads up to version {VERSION}. "
            "Upgrade narrowgauge to read it."
        )
    return version


def _record(kind: type[_Record], encoded: str, **implied: Any) -> _Record:
    values: dict[str, Any] = implied | json.loads(encoded)
    for name, expected in kind.__annotations__.items():
        if not isinstance(values[name], expected):
            raise TypeError(f"{name} is {values[name]!r}")
    return kind(**values)
