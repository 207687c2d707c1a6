"""Fetches a model from the Hugging Face Hub, through its client and into its cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from narrowgauge.cli.errors import UserError, one_line
from narrowgauge.cli.generate import llama, weights

_TOKENIZER = [
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]


def fetch_description(name: str, revision: str | None) -> Path:
    """The folder of a model, with all but its weights, which it may not be worth waiting for."""
    with _without_progress_bars():
        folder = _fetch(name, revision, [llama.CONFIG, llama.GENERATION_CONFIG, weights.INDEX, *_TOKENIZER])
    if not (folder / llama.CONFIG).is_file():
        raise UserError(f"{name} on Hugging Face has no {llama.CONFIG}. Name a model in transformers' format.")
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """The folder is named after its commit, which a branch may have left meanwhile."""
    if missing := [file for file in weights.file_names(folder) if not (folder / file).is_file()]:
        _fetch(name, folder.name, missing)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """The client draws one even for files that it has. A user's own setting stands."""
    with contextlib.ExitStack() as stack:
        if constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def _fetch(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        message = f"{name} is a gated model. Accept its terms on Hugging Face, and set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = (
            f"{name} is neither a path nor a model on Hugging Face. Check the name, or set HF_TOKEN if it is private."
        )
    except errors.RevisionNotFoundError:
        message = f"{name} has no revision {revision!r}. Check --revision."
    except Exception as error:  # A broken connection is an error of whichever HTTP library the client uses.
        message = f"cannot download {name} ({one_line(error)}). Check the name, --revision and the connection."
    raise UserError(message)
