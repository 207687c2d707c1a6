"""The flags of a run's settings, and the settings that they give a new run or a resumed one."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from narrowgauge.cli import values
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.recipes import RECIPES
from narrowgauge.cli.train.settings import FIRST_ATTENTION, MODELS, OPTIMIZERS, Settings, defaults_of

_TOPK = 2
# Of the settings that are numbers and are never left out.
FLAG_TYPES: dict[str, Callable[[str], float]] = {
    **dict.fromkeys(("layers", "hidden", "ffn", "heads", "context", "batch", "steps"), values.count),
    "lr": values.positive_number,
    "seed": values.seed,
}


def _describe_default(name: str, device_type: str) -> str:
    transformer, hyena = (getattr(defaults_of(model, device_type), name) for model in MODELS)
    return f"{transformer}" if hyena == transformer else f"{transformer} (hyena: {hyena})"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting. One that is not given parses as None."""
    group = parser.add_argument_group("settings", "A resumed run takes these from its checkpoint.")
    group.add_argument(
        "--model", choices=MODELS, help="a Llama-style Transformer, or StripedHyena 2 (default: transformer)"
    )
    group.add_argument(
        "--attention",
        action=argparse.BooleanOptionalAction,
        help="whether the fourth of every seven layers of a Hyena model is attention (default: it is)",
    )
    group.add_argument(
        "--recipe",
        choices=RECIPES,
        help="BF16; FP8 with delayed, current or block scaling; MXFP8; or NVFP4 (default: delayed)",
    )
    group.add_argument(
        "--optimizer", choices=OPTIMIZERS, help="AdamW, or Muon with a clip on attention's scores (default: adam)"
    )
    group.add_argument(
        "--experts", type=values.count, metavar="N", help="make each MLP a mixture of N experts (default: plain MLPs)"
    )
    group.add_argument("--topk", type=values.count, metavar="N", help=f"experts for each token (default: {_TOPK})")
    group.add_argument("--seed", type=values.seed, metavar="N", help="seeds weights and data order (default: 0)")
    for name, meaning in (
        ("steps", "optimizer steps"),
        ("layers", "layers"),
        ("hidden", "hidden size"),
        ("ffn", "feed-forward size, of each expert if there are any; follows --hidden and --topk"),
        ("heads", "attention heads; follows --hidden"),
        ("context", "tokens in a sequence"),
        ("batch", "sequences in a step"),
        ("lr", "peak learning rate"),
    ):
        cpu, gpu = (_describe_default(name, device) for device in ("cpu", "cuda"))
        group.add_argument(
            f"--{name}",
            type=FLAG_TYPES[name],
            metavar="RATE" if name == "lr" else "N",
            help=f"{meaning} (default: {cpu} on a CPU, {gpu} on a GPU)",
        )
    group.add_argument(
        "--deterministic",
        action="store_true",
        default=None,
        help="use only algorithms that repeat bit for bit; a GPU's fastest attention does not",
    )


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the command line states."""
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in flags.items() if value is not None}


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}"


def for_new_run(flags: Mapping[str, Any], device_type: str) -> Settings:
    """The device's defaults under `flags`, with the feed-forward size and heads in scale with `hidden`."""
    defaults = defaults_of(flags.get("model", Settings.model), device_type)
    hidden = flags.get("hidden", defaults.hidden)
    most_heads = hidden * defaults.heads // defaults.hidden
    topk = flags.get("topk", min(_TOPK, flags.get("experts", 0)))
    scaled = {
        "topk": topk,
        "ffn": 64 * math.ceil(8 * hidden / (3 * 64 * max(topk, 1))),
        "heads": next((n for n in range(most_heads, 1, -1) if hidden % (2 * n) == 0), 1),
    }
    settings = dataclasses.replace(defaults, **{**scaled, **flags})
    if not settings.has_attention and ("heads" in flags or flags.get("attention")):
        name = "heads" if "heads" in flags else "attention"
        cause = f"a Hyena model of --layers {settings.layers}" if settings.attention else "a model with --no-attention"
        raise UserError(
            f"{_flag(name, flags[name])} has no effect: {cause} has no attention layer. "
            f"Leave it out, or train {FIRST_ATTENTION + 1} layers or more with attention."
        )
    return settings


def for_resumed_run(flags: Mapping[str, Any], saved: Settings) -> Settings:
    """The checkpoint's settings. Flags may repeat them or add steps, and nothing else."""
    settings = dataclasses.replace(saved, steps=max(saved.steps, flags.get("steps", 0)))
    conflicts = [
        f"{_flag(name, value)} (the run has {getattr(saved, name)})"
        for name, value in flags.items()
        if value != getattr(settings, name)
    ]
    if conflicts:
        raise UserError(
            f"--resume conflicts with {', '.join(conflicts)}. "
            "Leave out what differs, or start a new run without --resume."
        )
    return settings
