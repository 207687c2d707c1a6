"""A Hugging Face model's weights, in one safetensors file or in shards."""

from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
import torch

from narrowgauge.cli.errors import UserError, one_line
from narrowgauge.cli.generate.config import Fields

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_WIDE = "F16", "BF16", "F32", "F64"


def file_names(folder: Path) -> list[str]:
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    shards = Fields.read(folder / INDEX).section("weight_map")
    for tensor in shards.values:
        name = shards.typed(tensor, str)
        if PurePosixPath(name).name != name:
            shards.reject(tensor, "the name of a file in the same folder")
    return sorted(set(shards.values.values()))


class Weights:
    """Reads each tensor when it is taken, so that a model is never whole in the host's memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for name in file_names(folder):
            path = folder / name
            if not path.is_file():
                remedy = "Save the model as safetensors: pickles are not read" if name == SINGLE else "Restore it"
                raise UserError(f"{folder} has no {name}. {remedy}.")
            try:
                file = safetensors.safe_open(path, framework="pt")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is truncated or damaged ({one_line(error)}). Restore it.") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def check(self, shapes: dict[str, tuple[int, ...]], may_have: tuple[str, ...]) -> None:
        """Requires these tensors. Any other must have one of the endings `may_have`."""
        for name, shape in shapes.items():
            if name not in self._files:
                raise UserError(
                    f"the weights in {self._folder} lack {name}. Check that they belong to its config.json."
                )
            stored = self._files[name].get_slice(name)
            if stored.get_dtype() not in _WIDE:
                raise UserError(
                    f"{name} in {self._folder} has dtype {stored.get_dtype()}, which is not supported. "
                    "Use the unquantized model, with --recipe."
                )
            if tuple(stored.get_shape()) != shape:
                raise UserError(
                    f"{name} in {self._folder} has shape {stored.get_shape()}, but its config.json implies "
                    f"{list(shape)}. Check that the two belong together."
                )
        for name in sorted(self._files.keys() - shapes.keys()):
            if not name.endswith(may_have):
                raise UserError(
                    f"the weights in {self._folder} have {name}, for which its config.json has no use. "
                    "Check that the two belong together."
                )

    def take(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor
