"""A Hugging Face model's tokenizer and chat template."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers

from narrowgauge.cli.errors import UserError, one_line
from narrowgauge.cli.generate.text import Prompt

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A token's text depends on those before it: a leading space is dropped at the start, and bytes join up.
_CONTEXT = 8


class Tokenizer:
    def __init__(self, folder: Path, end_tokens: Iterable[int]) -> None:
        self._folder = folder
        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json. Save the model's tokenizer there.")
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The parser of tokenizer.json raises nothing narrower.
            raise UserError(f"cannot load the tokenizer in {folder} ({one_line(error)}). Restore its files.") from None
        self.end_tokens = frozenset({*end_tokens, self._tokenizer.eos_token_id} - {None})

    def encode(self, prompt: Prompt) -> list[int]:
        text = self._as_chat(prompt) if prompt.chat else prompt.text
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError("the prompt is not valid UTF-8, which this model's tokenizer needs. Convert it.") from None
        # A chat template writes its own special tokens.
        return list(self._tokenizer.encode(text, add_special_tokens=not prompt.chat, verbose=False))

    def _as_chat(self, prompt: Prompt) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(f"the tokenizer in {self._folder} has no chat template. Leave out --chat and --system.")
        turns = ("system", prompt.system), ("user", prompt.text)
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            flag = "--chat" if prompt.system is None else "--system"
            raise UserError(f"the model's chat template fails ({one_line(error)}). Leave out {flag}.") from None

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        shown, held = list(prompt[-_CONTEXT:]), list[int]()
        for token in tokens:
            held.append(token)
            text = self._text_after(shown, held)
            if text and not text.endswith(_INCOMPLETE):
                yield text
                shown, held = held, []
        yield self._text_after(shown, held)

    def _text_after(self, before: list[int], tokens: list[int]) -> str:
        start, whole = self._decode(before), self._decode(before + tokens)
        # A run of byte tokens is decoded as one, so a bad byte can spoil those that were already shown.
        return whole[len(start) :] if whole.startswith(start) else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
