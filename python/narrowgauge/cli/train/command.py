"""`narrowgauge train` from its parsed flags to its exit status."""

import argparse
import contextlib
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from narrowgauge.cli import devices
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import checkpoint, folder, loop, report, settings
from narrowgauge.cli.train.checkpoint import Checkpoint, DataRecord, Timing
from narrowgauge.cli.train.data import GENOME, Corpus
from narrowgauge.cli.train.trainer import Trainer


def train(args: argparse.Namespace) -> int:
    if args.overwrite and args.out is None:
        raise UserError("--overwrite needs --out, to name the run that it replaces.")
    device = devices.choose(args.device)
    out = folder.to_resume(args.out) if args.resume else args.out
    with (
        folder.claim(out, may_hold_run=args.resume or args.overwrite) as out,
        devices.memory_errors(device, "Lower --batch, --context, --hidden or --layers, or use less data."),
    ):
        saved = checkpoint.load(out / folder.CHECKPOINT) if args.resume else None
        flags = settings.given(args)
        chosen = settings.for_resumed_run(flags, saved.settings) if saved else settings.for_new_run(flags, device.type)
        corpus, data = _read_data(args.data, saved.data if saved else None)
        corpus.require_context(chosen.context)

        trainer = Trainer(corpus, chosen, device)
        timing = saved.timing if saved else Timing()
        _announce(corpus, trainer, device)
        if saved:
            _restore(trainer, saved, out)
            del saved

        def save() -> None:
            checkpoint.save(out / folder.CHECKPOINT, Checkpoint(chosen, data, timing, trainer.state()))
            report.remove(out)

        with _deterministic(chosen.deterministic):
            if stop := loop.run(trainer, timing, save, args.checkpoint_every):
                print(
                    f"Saved step {trainer.steps_done:,} of {chosen.steps:,}. "
                    f"Continue with: narrowgauge train --resume --out {shlex.quote(str(out))}",
                    file=sys.stderr,
                )
                return 128 + stop
            _finish(corpus, trainer, timing, device, out)
    return 0


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({_count(torch.get_num_threads(), 'thread')})"


def _read_data(path: Path | None, saved: DataRecord | None) -> tuple[Corpus, DataRecord]:
    """The data that `--data` names, or else the resumed run's, or else the genome."""
    if path is None and saved and saved.path:
        path = Path(saved.path)
        if not path.exists():
            raise UserError(f"the run's data, {path}, is gone. Say where it is now with --data.")
    corpus = Corpus.read(path or GENOME)
    record = DataRecord(str(path.absolute()) if path else None, len(corpus.tokens), corpus.sha256())
    if saved and record.sha256 != saved.sha256:
        raise UserError(
            f"--data {corpus.source} ({record.tokens:,} tokens) differs from what the run was trained on, "
            f"{saved.path or GENOME.name} ({saved.tokens:,} tokens then). "
            "Give --data the original, or start a new run without --resume."
        )
    return corpus, record


def _restore(trainer: Trainer, saved: Checkpoint, out: Path) -> None:
    try:
        trainer.restore(saved.tensors)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError, ValueError) as error:
        raise checkpoint.damaged(out / folder.CHECKPOINT, error) from None
    _say("Resuming", f"{out} after step {trainer.steps_done:,}")
    if trainer.settings.steps != saved.settings.steps:
        _say("Extending", f"from {saved.settings.steps:,} steps, on the longer run's learning-rate schedule")


def _parameters(trainer: Trainer) -> int:
    return sum(parameter.numel() for parameter in trainer.model.parameters())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _say(label: str, text: str) -> None:
    # A file's name need not be valid in the terminal's encoding.
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{label:<10}{text}".encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _announce(corpus: Corpus, trainer: Trainer, device: torch.device) -> None:
    chosen = trainer.settings
    kinds = {"FASTA": corpus.fasta_files, "text": corpus.text_files}
    files = " and ".join(_count(n, f"{kind} file") for kind, n in kinds.items() if n)
    source = "E. coli K-12 MG1655" if corpus.source == GENOME else corpus.source
    _say("Data", f"{source}: {len(corpus.tokens):,} {corpus.unit}s from {files}")
    for line in corpus.describe_skipped():
        _say("Skipped", line)
    _say(
        "Model",
        f"{settings.MODELS[chosen.model]} of {_parameters(trainer):,} parameters: layers {chosen.layers}, "
        f"hidden {chosen.hidden}, FFN {chosen.ffn}" + (f", heads {chosen.heads}" if chosen.has_attention else ""),
    )
    if chosen.experts:
        _say("Experts", f"{chosen.experts} in each layer, {chosen.topk} for each token")
    if chosen.model == "hyena":
        _say("Layers", ", ".join(chosen.layer_kinds()))
    _say(
        "Training",
        f"{_count(chosen.steps, 'step')} of {chosen.batch} x {chosen.context} tokens, "
        f"{chosen.precision}, {settings.OPTIMIZERS[chosen.optimizer]}, on {_device_name(device)}",
    )


def _finish(corpus: Corpus, trainer: Trainer, timing: Timing, device: torch.device, out: Path) -> None:
    bits = trainer.held_out_bits()
    if not math.isfinite(bits):
        raise loop.diverged(f"the held-out loss is {bits}", trainer)
    metrics = report.Metrics(
        tokens=len(corpus.tokens),
        held_out_bits=bits,
        tokens_per_second=loop.tokens_per_second(trainer, timing),
        held_out_tokens=corpus.held_out,
        unit=corpus.unit,
        data=str(corpus.source.absolute()),
        device=_device_name(device),
        parameters=_parameters(trainer),
        settings=trainer.settings,
    )
    report.write(out, metrics, trainer.losses())
    _say("Held out", f"{bits:.4f} bits a {corpus.unit}, on the last {corpus.held_out:,}")
    _say("Speed", f"{metrics.tokens_per_second:,.0f} tokens a second")
    _say("Wrote", f"{folder.PLOT}, {folder.METRICS} and {folder.CHECKPOINT} in {out}")


@contextlib.contextmanager
def _deterministic(enabled: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if enabled and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield
