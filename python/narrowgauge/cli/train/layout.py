"""How many ways a run is split: the flags, and the sizes that must divide."""

import argparse
import dataclasses
import math

from narrowgauge._conv import CHANNELS_PER_FILTER
from narrowgauge.cli import values
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "several processes",
        "Start them with torchrun. The ranks that these flags leave share each batch. A resumed run may change them.",
    )
    for name, meaning in (("tensor", "each layer's heads and features"), ("context", "each sequence")):
        group.add_argument(
            f"--{name}-parallel",
            type=values.count,
            default=1,
            metavar="N",
            help=f"ranks that share {meaning} (default: 1)",
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The ranks along each axis. In a rank's number `tensor` varies fastest, since its messages are the largest."""

    data: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, ranks: int, args: argparse.Namespace) -> "Layout":
        sizes = {"tensor": args.tensor_parallel, "context": args.context_parallel}
        needed = math.prod(sizes.values())
        if ranks % needed:
            flags = " with ".join(f"--{name}-parallel {size}" for name, size in sizes.items() if size > 1)
            raise UserError(
                f"{flags} needs a multiple of {needed} ranks, and this run has {ranks}. "
                f"Start it with: torchrun --nproc-per-node {needed} -m narrowgauge train"
            )
        return cls(ranks // needed, **sizes)

    @property
    def ranks(self) -> int:
        return self.data * self.context * self.tensor

    def check(self, settings: Settings) -> None:
        if settings.batch % self.data:
            raise UserError(
                f"--batch {settings.batch} does not divide among {self.data} data-parallel ranks. "
                f"Make it a multiple of {self.data}, or give more of the ranks to --context-parallel."
            )
        if self.context > 1 and settings.context % (2 * self.context):
            raise UserError(
                f"--context {settings.context} does not divide into two chunks for each rank of --context-parallel "
                f"{self.context}. Make it a multiple of {2 * self.context}."
            )
        shared = {"heads": settings.has_attention, "hidden": True, "ffn": not settings.experts}
        for name in (name for name, is_shared in shared.items() if is_shared):
            if (size := getattr(settings, name)) % self.tensor:
                raise UserError(
                    f"--{name} {size} does not divide among --tensor-parallel {self.tensor}. "
                    f"Make it a multiple of {self.tensor}."
                )
        filters = settings.hidden // math.gcd(settings.hidden, CHANNELS_PER_FILTER)
        if settings.model == "hyena" and filters % self.tensor:
            raise UserError(
                f"--hidden {settings.hidden} gives a short Hyena layer {filters} filters, which do not divide among "
                f"--tensor-parallel {self.tensor}. Make it a multiple of {CHANNELS_PER_FILTER * self.tensor}."
            )
