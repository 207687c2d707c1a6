"""Batches of inputs and next-token targets, cut from tokens that stay on the device."""

from collections.abc import Iterator

import numpy as np
import torch

from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.model import IGNORED_TARGET
from narrowgauge.cli.train.settings import Settings

Batch = tuple[torch.Tensor, torch.Tensor]

# Offsets are drawn on the host, so that every device sees the same order. A copy to the device
# waits for it, so they go over for this many steps at a time.
_STEPS_PER_DRAW = 1024


class Batches:
    """A rank's share of [batch, context]. It is always of one shape, so that kernels are planned once."""

    def __init__(self, corpus: Corpus, settings: Settings, device: torch.device, mesh: Mesh = ALONE) -> None:
        self._settings = settings
        self._own: torch.Tensor | None = None  # The places of its tokens, which it would take a wait to find anew.
        if mesh.shares > 1:
            self._own = mesh.share_of(torch.arange(settings.batch * settings.context).view(settings.batch, -1)).to(
                device
            )
        self._tokens = torch.frombuffer(corpus.tokens, dtype=torch.uint8).to(device)
        self._split = len(corpus.tokens) - corpus.held_out
        self._windows = self._tokens[: self._split].unfold(0, settings.context + 1, 1)
        self._draw = -1
        self._offsets = torch.empty(0)

    def _share_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self._own is None else whole.take(self._own)

    def training(self, step: int) -> Batch:
        """Random windows of the training part, which depend on the seed and `step` alone."""
        draw, row = divmod(step, _STEPS_PER_DRAW)
        if draw != self._draw:
            generator = np.random.default_rng([self._settings.seed, draw])
            offsets = generator.integers(len(self._windows), size=(_STEPS_PER_DRAW, self._settings.batch))
            self._draw, self._offsets = draw, torch.from_numpy(offsets).to(self._tokens.device)
        windows = self._windows[self._offsets[row]]
        return self._share_of(windows[:, :-1].long()), self._share_of(windows[:, 1:].long())

    def held_out(self) -> Iterator[Batch]:
        """Consecutive windows that make each held-out token a target once. The last batch is padded."""
        shape = (self._settings.batch, self._settings.context)
        size = shape[0] * shape[1]
        for start in range(self._split, len(self._tokens), size):
            span = self._tokens[start - 1 : start + size].long()
            padding = (0, size + 1 - len(span))
            inputs = torch.nn.functional.pad(span[:-1], padding)
            targets = torch.nn.functional.pad(span[1:], padding, value=IGNORED_TARGET)
            yield self._share_of(inputs.view(shape)), self._share_of(targets.view(shape))
