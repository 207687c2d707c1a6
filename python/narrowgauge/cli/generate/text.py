"""From a prompt to tokens, and from a stream of tokens to text that never breaks a character."""

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from narrowgauge.cli.errors import UserError


class Prompt(NamedTuple):
    text: str
    chat: bool = False
    system: str | None = None


class Vocabulary(Protocol):
    @property
    def end_tokens(self) -> frozenset[int]: ...

    def encode(self, prompt: Prompt) -> list[int]: ...

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, which follow `prompt`, each piece as soon as it is certain."""


class Bytes:
    """The tokens of `narrowgauge train`."""

    end_tokens = frozenset[int]()

    def encode(self, prompt: Prompt) -> list[int]:
        if prompt.chat:
            raise UserError("a model of narrowgauge train has no chat template. Leave out --chat and --system.")
        return list(os.fsencode(prompt.text))

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(bytes(prompt))  # It may end inside a character.
        for token in tokens:
            yield decoder.decode(bytes([token]))
        yield decoder.decode(b"", final=True)
