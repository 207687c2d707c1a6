"""Finds what MODEL names. Its vocabulary comes at once, and its weights only when they are asked for."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.generate import llama, trained
from narrowgauge.cli.generate.model import LanguageModel, Precision
from narrowgauge.cli.generate.text import Bytes, Vocabulary
from narrowgauge.cli.train.folder import CHECKPOINT


class Source(NamedTuple):
    vocabulary: Vocabulary
    load: Callable[[Precision], LanguageModel]


def find(name: str, revision: str | None) -> Source:
    path = Path(name)
    if not name or not path.exists():
        # A mistyped run must not be taken for a stranger's model.
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir() or path.suffix == ".safetensors":
            raise UserError(
                f"{name!r} does not exist. Name a training run, a model's folder, or a Hugging Face model as "
                "owner/name, where no folder here has the owner's name."
            )
        return _on_hub(name, revision)
    if revision is not None:
        raise UserError(f"--revision is for a model on Hugging Face, but {name} is a path. Leave it out.")
    if (path / llama.CONFIG).is_file():
        return _in_folder(path)
    if path.is_file() and path.name != CHECKPOINT and path.with_name(llama.CONFIG).is_file():
        raise UserError(f"{name} is one file of a model. Name its folder, {path.parent}.")
    checkpoint = path / CHECKPOINT if path.is_dir() else path
    if not checkpoint.is_file():
        raise UserError(f"{name} has neither {CHECKPOINT} nor {llama.CONFIG}. Name a training run or a model's folder.")
    return Source(Bytes(), functools.partial(trained.load, checkpoint))


def _in_folder(folder: Path) -> Source:
    architecture = llama.Architecture.read(folder / llama.CONFIG)
    from narrowgauge.cli.generate.tokenizer import Tokenizer

    return Source(Tokenizer(folder, llama.end_tokens(folder)), functools.partial(llama.load, folder, architecture))


def _on_hub(name: str, revision: str | None) -> Source:
    from narrowgauge.cli.generate import hub

    folder = hub.fetch_description(name, revision)
    source = _in_folder(folder)

    def load(precision: Precision) -> LanguageModel:
        hub.fetch_weights(name, folder)
        return source.load(precision)

    return source._replace(load=load)
