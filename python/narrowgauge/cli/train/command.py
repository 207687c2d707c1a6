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
from narrowgauge.cli.train import checkpoint, flags, folder, loop, messages, report
from narrowgauge.cli.train.checkpoint import Checkpoint, DataRecord, Timing
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.layout import Layout
from narrowgauge.cli.train.mesh import Mesh
from narrowgauge.cli.train.model import VOCABULARY
from narrowgauge.cli.train.settings import Settings
from narrowgauge.cli.train.trainer import Trainer
from narrowgauge.cli.train.world import World, joined
from narrowgauge.data import GENOME

_SMALLER = "Lower --batch, --context, --hidden or --layers."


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
        with devices.memory_errors(device, _SMALLER):
            return _train(args, world, layout, device, world.gather(out)[0])


def _train(args: argparse.Namespace, world: World, layout: Layout, device: torch.device, out: Path) -> int:
    with world.together():
        saved = checkpoint.load(out / folder.CHECKPOINT) if args.resume else None
        given = flags.given(args)
        chosen = flags.for_resumed_run(given, saved.settings) if saved else flags.for_new_run(given, device.type)
        layout.check(chosen)
        _require_room(chosen, layout, device)
        corpus, data = _read_data(args.data, saved.data if saved else None)
        corpus.require_context(chosen.context)
    named = {f"--{name}": value for name, value in dataclasses.asdict(chosen).items()}
    world.require_alike(named | {"the data's SHA-256": data.sha256})

    trainer = Trainer(corpus, chosen, device, Mesh.connect(world, layout, device))
    timing = saved.timing if saved else Timing()
    with world.together():
        if saved:
            with checkpoint.restoring(out / folder.CHECKPOINT):
                trainer.restore(saved.tensors)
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

    with _deterministic(chosen.deterministic):
        if stop := loop.run(trainer, world, timing, save, args.checkpoint_every):
            if world.leads:
                messages.announce_stop(trainer, out)
            return 128 + stop
        if world.leads:
            messages.announce_scoring(trainer)
        bits = trainer.held_out_bits()
    with world.together():
        if world.leads:
            _finish(corpus, trainer, timing, device, bits, out)
    return 0


def _require_room(chosen: Settings, layout: Layout, device: torch.device) -> None:
    """A host would swap for minutes, and then kill the process without a word."""
    weights = 4 * chosen.least_parameters()
    # A rank builds its layers before it shards them. Then it has a gradient and at least one state for each weight.
    state = max(weights // layout.tensor, 3 * weights // layout.ranks)
    tokens = chosen.batch * chosen.context // (layout.data * layout.context)
    activations = 2 * tokens * (VOCABULARY + chosen.layers * chosen.hidden)  # The logits, and each layer's input.
    if (needed := max(state, activations) + 4 * chosen.steps) > (memory := devices.memory_of(device)):
        raise UserError(
            f"this run needs over {needed / 2**30:,.0f} GiB, and {device} has {memory / 2**30:,.0f} GiB. {_SMALLER}"
        )


def _read_data(path: Path | None, saved: DataRecord | None) -> tuple[Corpus, DataRecord]:
    """The data that `--data` names, or else the resumed run's, or else the genome."""
    if path is None and saved and saved.path:
        path = Path(saved.path)
        if not path.exists():
            raise UserError(f"the run's data, {path}, is gone. Say where it is now with --data.")
    corpus = Corpus.read(path or GENOME)
    record = DataRecord(str(path.absolute()) if path else None, len(corpus.tokens), corpus.tokens.sha256())
    if saved and record.sha256 != saved.sha256:
        raise UserError(
            f"--data {corpus.source} ({record.tokens:,} tokens) differs from what the run was trained on, "
            f"{saved.path or GENOME.name} ({saved.tokens:,} tokens then). "
            "Give --data the original, or start a new run without --resume."
        )
    return corpus, record


def _finish(corpus: Corpus, trainer: Trainer, timing: Timing, device: torch.device, bits: float, out: Path) -> None:
    if not math.isfinite(bits):
        raise loop.diverged(f"the held-out loss is {bits}", trainer)
    metrics = report.Metrics(
        tokens=len(corpus.tokens),
        held_out_bits=bits,
        tokens_per_second=loop.tokens_per_second(trainer, timing),
        held_out_tokens=corpus.held_out,
        scored_tokens=trainer.batches.scored_tokens,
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
