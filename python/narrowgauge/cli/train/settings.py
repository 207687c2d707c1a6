"""The settings that define a run: their flags, their defaults on each device and their checks."""

import argparse
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from narrowgauge.cli import values
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.recipes import RECIPES

MODELS = {"transformer": "Transformer", "hyena": "StripedHyena 2"}
OPTIMIZERS = {"adam": "AdamW", "muonclip": "MuonClip"}

# Evo 2's stripes: the fourth layer of every seven is attention, and the others take the mixers in turn.
_MIXERS = ("short", "medium", "long")
_FIRST_ATTENTION, _ATTENTION_PERIOD = 3, 7
_TOPK = 2
# Of the settings that are numbers and are never left out.
FLAG_TYPES: dict[str, Callable[[str], float]] = {
    **dict.fromkeys(("layers", "hidden", "ffn", "heads", "context", "batch", "steps"), values.count),
    "lr": values.positive_number,
    "seed": values.seed,
}
_MOST = {"layers": 1024, "experts": 1024}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything but the data that decides a run's result. Each field has a flag of its name."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    context: int
    batch: int
    steps: int
    lr: float
    recipe: str = "delayed"
    seed: int = 0
    deterministic: bool = False
    model: str = "transformer"
    attention: bool = True
    optimizer: str = "adam"
    experts: int = 0  # In each layer; with none, it has a plain MLP.
    topk: int = 0

    @property
    def precision(self) -> str:
        return RECIPES[self.recipe].title

    @property
    def has_attention(self) -> bool:
        return self.attention and (self.model == "transformer" or self.layers > _FIRST_ATTENTION)

    def layer_kinds(self) -> Iterator[str]:
        """For each layer, "attention" or the kind of its Hyena mixer."""
        mixers = itertools.cycle(_MIXERS)
        for index in range(self.layers):
            striped = self.attention and index % _ATTENTION_PERIOD == _FIRST_ATTENTION
            yield "attention" if self.model == "transformer" or striped else next(mixers)

    def least_parameters(self) -> int:
        """Those of the layers' products, which are all but a few."""
        return self.layers * self.hidden * (4 * self.hidden + 3 * self.ffn * max(self.experts, 1))

    def __post_init__(self) -> None:
        for name, known in (("recipe", RECIPES), ("model", MODELS), ("optimizer", OPTIMIZERS)):
            if (choice := getattr(self, name)) not in known:
                raise UserError(f"the {name} {choice!r} is not one of {', '.join(known)}. Upgrade narrowgauge.")
        for name, most in _MOST.items():
            if not 0 <= (number := getattr(self, name)) <= most:
                raise UserError(f"--{name} {number} is out of range. Pass from 1 to {most}.")
        if self.topk and not self.experts:
            raise UserError(f"--topk {self.topk} has no effect: the model has no experts. Add --experts.")
        if self.experts and not 1 <= self.topk <= self.experts:
            raise UserError(
                f"--topk {self.topk} cannot be chosen from --experts {self.experts}. Pass from 1 to {self.experts}."
            )
        if self.model == "transformer" and not self.attention:
            raise UserError("--no-attention would leave a Transformer without layers. Add --model hyena.")
        if self.has_attention and self.hidden % (2 * self.heads):
            raise UserError(
                f"--hidden {self.hidden} does not split into --heads {self.heads} of an even size, "
                f"which rotary embeddings need. Make --hidden a multiple of {2 * self.heads}, "
                "or change --heads."
            )


DEFAULTS = {
    "cpu": Settings(layers=2, hidden=64, ffn=192, heads=4, context=64, batch=32, steps=700, lr=3e-3),
    "cuda": Settings(layers=6, hidden=384, ffn=1024, heads=6, context=512, batch=32, steps=2000, lr=1e-3),
}
# Where a Hyena model's defaults differ. It takes four layers to have one of each kind, and it learns fast
# enough that a GPU's 2,000 steps would have it memorize the genome.
_HYENA_DEFAULTS: dict[str, dict[str, Any]] = {"cpu": {"layers": 4, "steps": 400}, "cuda": {"steps": 600}}


def _defaults(model: str, device_type: str) -> Settings:
    return dataclasses.replace(DEFAULTS[device_type], **(_HYENA_DEFAULTS[device_type] if model == "hyena" else {}))


def _describe_default(name: str, device_type: str) -> str:
    transformer, hyena = (getattr(_defaults(model, device_type), name) for model in MODELS)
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
    defaults = _defaults(flags.get("model", Settings.model), device_type)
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
            f"Leave it out, or train {_FIRST_ATTENTION + 1} layers or more with attention."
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
