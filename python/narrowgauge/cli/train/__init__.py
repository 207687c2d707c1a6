"""Train a byte-level Transformer or StripedHyena 2 model on a genome or on text."""

import argparse
from pathlib import Path

from narrowgauge.cli import threads, values
from narrowgauge.cli.train import flags, layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a FASTA or text file, gzipped or not, or a folder of them (default: the E. coli genome)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU for each rank, if there are any)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="continue the run in --out, or the latest one under runs/"
    )
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument(
        "--checkpoint-every",
        type=values.positive_number,
        default=60.0,
        metavar="SECONDS",
        help="time between checkpoints (default: 60)",
    )
    layout.add_arguments(parser)
    flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    threads.share_cores()
    from narrowgauge.cli.train.command import train

    return train(args)
