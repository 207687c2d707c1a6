"""Batches of inputs and next-token targets, read on the host and sent to the device without a wait."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.model import IGNORED_TARGET
from narrowgauge.cli.train.settings import Settings

Batch = tuple[torch.Tensor, torch.Tensor]

# Offsets are drawn on the host, so that every device sees the same order, and for this many steps at a time.
_STEPS_PER_DRAW = 1024
# Scoring all that a large file holds out would take longer than training.
MOST_SCORED = 1 << 22


class Batches:
    """A rank's share of [batch, context]. It is always of one shape, so that kernels are planned once."""

    def __init__(self, corpus: Corpus, settings: Settings, device: torch.device, mesh: Mesh = ALONE) -> None:
        self._settings = settings
        self._own: torch.Tensor | None = None  # The places of its tokens, which it would take a wait to find anew.
        if mesh.shares > 1:
            self._own = mesh.share_of(torch.arange(settings.batch * settings.context).view(settings.batch, -1)).to(
                device
            )
        self._tokens, self._device = corpus.tokens, device
        self._split = len(corpus.tokens) - corpus.held_out
        size, end = settings.batch * settings.context, len(corpus.tokens)
        self._scored_starts = range(self._split, end, size * max(1, math.ceil(corpus.held_out / MOST_SCORED)))
        self.scored_tokens = sum(min(size, end - start) for start in self._scored_starts)
        self._draw = -1
        self._offsets = np.empty((0, 0), np.int64)

    def _read(self, starts: Sequence[int], size: int) -> torch.Tensor:
        tokens = torch.frombuffer(self._tokens.read(starts, size), dtype=torch.uint8)
        if self._device.type == "cuda":
            tokens = tokens.pin_memory().to(self._device, non_blocking=True)
        return tokens.view(len(starts), -1)

    def _share_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self._own is None else whole.take(self._own)

    def training(self, step: int) -> Batch:
        """Random windows of the training part, which depend on the seed and `step` alone."""
        batch, context = self._settings.batch, self._settings.context
        draw, row = divmod(step, _STEPS_PER_DRAW)
        if draw != self._draw:
            generator = np.random.default_rng([self._settings.seed, draw])
            self._draw, self._offsets = draw, generator.integers(self._split - context, size=(_STEPS_PER_DRAW, batch))
        windows = self._read(self._offsets[row].tolist(), context + 1)
        return self._share_of(windows[:, :-1].long()), self._share_of(windows[:, 1:].long())

    def held_out(self) -> Iterator[Batch]:
        """Consecutive windows that make each held-out token a target once. The last batch is padded.

        Of more than MOST_SCORED tokens, it gives only evenly spaced batches.
        """
        shape = (self._settings.batch, self._settings.context)
        size = math.prod(shape)
        for start in self._scored_starts:
            span = self._read([start - 1], size + 1)[0].long()
            padding = (0, size + 1 - len(span))
            inputs = torch.nn.functional.pad(span[:-1], padding)
            targets = torch.nn.functional.pad(span[1:], padding, value=IGNORED_TARGET)
            yield self._share_of(inputs.view(shape)), self._share_of(targets.view(shape))
