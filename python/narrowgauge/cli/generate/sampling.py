"""The choice of each next token."""

import argparse
import dataclasses
import math
import secrets
from collections.abc import Callable

import torch

from narrowgauge.cli.errors import UserError

# From logits to a token, both on the device, without waiting for it.
Chooser = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(32))

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "Sampling | None":
        """None is greedy decoding."""
        flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(cls)}
        given = {name: value for name, value in flags.items() if value is not None}
        if given.get("temperature") != 0:
            return cls(**given) if given else None
        for name in sorted(given.keys() - {"temperature"}):
            raise UserError(f"--{name.replace('_', '-')} has no effect: --temperature 0 is greedy. Leave one out.")
        return None

    def chooser(self, device: torch.device) -> Chooser:
        generator = torch.Generator(device).manual_seed(self.seed)

        def draw(logits: torch.Tensor) -> torch.Tensor:
            # The first of independent exponential clocks to ring is drawn in proportion to its rate.
            clocks = torch.empty_like(logits, dtype=torch.float64).exponential_(generator=generator)
            return (self._scores(logits) - clocks.log().clamp(min=-math.log(2) * 1074)).argmax()

        return draw

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Log probabilities but for a constant, and -inf for the tokens that are cut."""
        logits = logits.double()
        scores = (logits - logits.max()) / self.temperature
        if self.top_k is None and self.top_p is None:
            return scores
        best, tokens = scores.topk(min(self.top_k or len(scores), len(scores)))
        if self.top_p is not None:
            probabilities = best.softmax(0)
            best = best.masked_fill(probabilities.cumsum(0) - probabilities >= self.top_p, -math.inf)
        return torch.full_like(scores, -math.inf).scatter_(0, tokens, best)
