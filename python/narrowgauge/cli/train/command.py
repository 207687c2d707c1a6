"""`narrowgauge train` from its parsed flags to its exit status."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from narrowgauge.cli import devices
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.train import checkpoint, folder, loop, messages, report, settings
from narrowgauge.cli.train.checkpoint import Checkpoint, DataRecord, Timing
from narrowgauge.cli.train.data import GENOME, Corpus
from narrowgauge.cli.train.layout import Layout
from narrowgauge.cli.train.mesh import Mesh
from narrowgauge.cli.train.trainer import Trainer
from narrowgauge.cli.train.world import World, joined


def train(args: argparse.Namespace) -> int:
    with joined() as world, contextlib.ExitStack() as held:
        with world.together():
            if args.overwrite and args.out is None:
                raise UserError("--overwrite needs --out, to name the run that it replaces.")
            layout = Layout.of(world.size, args)
            device = devices.choose(args.device, world.local_rank)
            out = folder.to_resume(args.out) if args.resume else args.out
            if world.leads:
                out = held.enter_context(folder.claim(out, may_hold_run=args.resume or args.overwrite))
        world.require_alike({"the layout": layout, "the device": device.type, "--resume": args.resume})
        with devices.memory_errors(device, "Lower --batch, --context, --hidden or --layers, or use less data."):
            return _train(args, world, layout, device, world.gather(out)[0])


def _train(args: argparse.Namespace, world: World, layout: Layout, device: torch.device, out: Path) -> int:
    with world.together():
        saved = checkpoint.load(out / folder.CHECKPOINT) if args.resume else None
        flags = settings.given(args)
        chosen = settings.for_resumed_run(flags, saved.settings) if saved else settings.for_new_run(flags, device.type)
        layout.check(chosen)
        corpus, data = _read_data(args.data, saved.data if saved else None)
        corpus.require_context(chosen.context)
    named = {f"--{name}": value for name, value in dataclasses.asdict(chosen).items()}
    world.require_alike(named | {"the data's SHA-256": data.sha256})

    trainer = Trainer(corpus, chosen, device, Mesh.connect(world, layout, device))
    timing = saved.timing if saved else Timing()
    with world.together():
        if saved:
            _restore(trainer, saved, out)
        if world.leads:
            messages.announce(corpus, trainer, device)
        if world.leads and saved:
            messages.announce_resumed(trainer, saved.settings, out)
    world.require_alike({"the checkpoint's step": trainer.steps_done})
    del saved

    def save() -> None:
        state = trainer.state()
        with world.together():
            if world.leads:
                checkpoint.save(out / folder.CHECKPOINT, Checkpoint(chosen, data, timing, state))
                report.remove(out)

    with _deterministic(chosen.deterministic):
        if stop := loop.run(trainer, world, timing, save, args.checkpoint_every):
            if world.leads:
                messages.announce_stop(trainer, out)
            return 128 + stop
        bits = trainer.held_out_bits()
    with world.together():
        if world.leads:
            _finish(corpus, trainer, timing, device, bits, out)
    return 0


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


def _finish(corpus: Corpus, trainer: Trainer, timing: Timing, device: torch.device, bits: float, out: Path) -> None:
    if not math.isfinite(bits):
        raise loop.diverged(f"the held-out loss is {bits}", trainer)
    metrics = report.Metrics(
        tokens=len(corpus.tokens),
        held_out_bits=bits,
        tokens_per_second=loop.tokens_per_second(trainer, timing),
        held_out_tokens=corpus.held_out,
        unit=corpus.unit,
        data=str(corpus.source.absolute()),
        device=messages.device_name(device),
        parameters=trainer.parameter_count,
        settings=trainer.settings,
        ranks=trainer.mesh.layout,
    )
    report.write(out, metrics, trainer.losses())
    messages.announce_result(metrics, out)


@contextlib.contextmanager
def _deterministic(enabled: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if enabled and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield
