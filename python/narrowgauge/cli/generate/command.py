"""`narrowgauge generate` from its parsed flags to its exit status."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator

import torch

from narrowgauge.cli import devices
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.generate import loop, sources
from narrowgauge.cli.generate.model import LanguageModel, Precision
from narrowgauge.cli.generate.sampling import Sampling
from narrowgauge.cli.generate.text import Prompt
from narrowgauge.cli.recipes import RECIPES

# The steps to the first tokens compile kernels and record a graph, so the speed is taken after them.
_WARM_UP_TOKENS = 3


def generate(args: argparse.Namespace) -> int:
    sampling = Sampling.from_flags(args)
    precision = _precision(args)
    source = sources.find(args.model, args.revision)
    text = _standard_input() if args.prompt == "-" else args.prompt
    prompt = source.vocabulary.encode(Prompt(text, args.chat or args.system is not None, args.system))
    if not prompt:
        raise UserError("the prompt is empty, and this model has no token that begins a text. Pass some text.")

    with devices.memory_errors(precision.device, "Lower --max-tokens, or make the weights smaller with --recipe."):
        model = source.load(precision)
        count = _room(model, prompt, args.max_tokens)
        choose = sampling.chooser(precision.device) if sampling else torch.argmax
        progress = _Progress(frozenset() if args.ignore_eos else source.vocabulary.end_tokens)
        tokens = progress.follow(loop.continuation(model, prompt, count, choose))
        try:
            _print(source.vocabulary.stream(prompt, tokens))
        except BrokenPipeError:
            # The reader has had enough. Python would fail again as it flushes on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE

    limit = "--max-tokens" if count == args.max_tokens else "the model's longest sequence"
    ending = f"Stopped at {'the end of the text' if progress.ended else limit}."
    print(progress.summary(len(prompt)), ending, *([f"Seed {sampling.seed}."] if sampling else []), file=sys.stderr)
    return 0


def _standard_input() -> str:
    if sys.stdin is None:
        raise UserError("PROMPT is -, but standard input is closed. Pipe the text in, or pass it as the argument.")
    return os.fsdecode(sys.stdin.buffer.read())


def _precision(args: argparse.Namespace) -> Precision:
    if args.recipe == "bf16" and args.dtype not in (None, "bfloat16"):
        raise UserError(f"--recipe bf16 contradicts --dtype {args.dtype}. Leave one out.")
    device = devices.choose(args.device)
    # The CPU multiplies in FP32, and would widen 16-bit weights again for every token.
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" or args.recipe == "bf16" else "float32")
    return Precision(device, getattr(torch, dtype), RECIPES[args.recipe or "bf16"].value)


def _room(model: LanguageModel, prompt: list[int], wanted: int) -> int:
    """How many tokens to make."""
    if max(prompt) >= len(model.embedding):
        raise UserError(
            f"the prompt has token {max(prompt)}, but the model has only {len(model.embedding)} tokens. "
            "Check that its tokenizer belongs to it."
        )
    most = model.most_tokens or 2**31 - 1
    if len(prompt) >= most:
        raise UserError(f"the prompt has {len(prompt):,} tokens, and the model takes {most:,} in all. Shorten it.")
    return min(wanted, most - len(prompt))


def _print(pieces: Iterable[str]) -> None:
    encoding, shown = sys.stdout.encoding or "utf-8", False
    try:
        for piece in filter(None, pieces):
            print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
            shown = True
    except (KeyboardInterrupt, UserError):
        print(end="\n" * shown, flush=True)
        raise
    print(flush=True)


class _Progress:
    """Times tokens as they pass, and ends them at an end-of-text token."""

    def __init__(self, end_tokens: frozenset[int]) -> None:
        self.ended = False
        self._end_tokens = end_tokens
        self._times: list[float] = []  # The start, and then when each token came.

    def follow(self, tokens: Iterable[int]) -> Iterator[int]:
        self._times.append(time.perf_counter())
        for token in tokens:
            self._times.append(time.perf_counter())
            if token in self._end_tokens:
                self.ended = True
                return
            yield token

    def summary(self, prompt_tokens: int) -> str:
        times, made = self._times, len(self._times) - 1
        skipped = min(_WARM_UP_TOKENS, made - 1)
        speed = (made - skipped) / (times[-1] - times[skipped])
        return (
            f"Read {prompt_tokens:,} token{'s' * (prompt_tokens != 1)} in {times[1] - times[0]:.2f} s, "
            f"and made {made:,} at {speed:,.1f} tokens a second."
        )
