"""What a run says of itself, before and after its progress bar."""

import shlex
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from narrowgauge.cli.train import folder, settings
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.report import Metrics
from narrowgauge.cli.train.trainer import Trainer
from narrowgauge.data import GENOME

_QUICKLY_SCORED = 1_000_000


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({_count(torch.get_num_threads(), 'thread')})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _say(label: str, text: str) -> None:
    # A file's name need not be valid in the terminal's encoding.
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{label:<10}{text}".encode(encoding, "backslashreplace").decode(encoding), flush=True)


def announce(corpus: Corpus, trainer: Trainer, device: torch.device) -> None:
    chosen = trainer.settings
    kinds = {"FASTA": corpus.fasta_files, "text": corpus.text_files}
    files = " and ".join(_count(n, f"{kind} file") for kind, n in kinds.items() if n)
    source = "E. coli K-12 MG1655" if corpus.source == GENOME else corpus.source
    _say("Data", f"{source}: {len(corpus.tokens):,} {corpus.unit}s from {files}")
    for line in corpus.describe_skipped():
        _say("Skipped", line)
    _say(
        "Model",
        f"{settings.MODELS[chosen.model]} of {trainer.parameter_count:,} parameters: layers {chosen.layers}, "
        f"hidden {chosen.hidden}, FFN {chosen.ffn}" + (f", heads {chosen.heads}" if chosen.has_attention else ""),
    )
    if chosen.experts:
        _say("Experts", f"{chosen.experts} in each layer, {chosen.topk} for each token")
    if chosen.model == "hyena":
        _say("Layers", ", ".join(chosen.layer_kinds()))
    _say(
        "Training",
        f"{_count(chosen.steps, 'step')} of {chosen.batch} x {chosen.context} tokens, "
        f"{chosen.precision}, {settings.OPTIMIZERS[chosen.optimizer]}, on {device_name(device)}",
    )
    if (group := trainer.mesh.everyone) is not None:
        layout = trainer.mesh.layout
        _say(
            "Ranks",
            f"{layout.ranks} over {dist.get_backend(group)}: "
            f"data {layout.data} x context {layout.context} x tensor {layout.tensor}",
        )


def announce_resumed(trainer: Trainer, saved: settings.Settings, out: Path) -> None:
    _say("Resuming", f"{out} after step {trainer.steps_done:,}")
    if trainer.settings.steps != saved.steps:
        _say("Extending", f"from {saved.steps:,} steps, on the longer run's learning-rate schedule")


def announce_stop(trainer: Trainer, out: Path) -> None:
    where = "" if trainer.mesh.everyone is None else ", under torchrun or alone,"
    print(
        f"Saved step {trainer.steps_done:,} of {trainer.settings.steps:,}. "
        f"Continue{where} with: narrowgauge train --resume --out {shlex.quote(str(out))}",
        file=sys.stderr,
    )


def announce_scoring(trainer: Trainer) -> None:
    if (count := trainer.batches.scored_tokens) > _QUICKLY_SCORED:
        _say("Scoring", f"{count:,} held-out tokens")


def announce_result(metrics: Metrics, out: Path) -> None:
    scored, held_out = metrics.scored_tokens, metrics.held_out_tokens
    part = f"{scored:,} of " if scored < held_out else ""
    _say("Held out", f"{metrics.held_out_bits:.4f} bits a {metrics.unit}, on {part}the last {held_out:,}")
    _say("Speed", f"{metrics.tokens_per_second:,.0f} tokens a second")
    _say("Wrote", f"{folder.PLOT}, {folder.METRICS} and {folder.CHECKPOINT} in {out}")
