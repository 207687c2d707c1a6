"""The settings that define a run: their checks, and their defaults on each device."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from narrowgauge.cli.errors import UserError
from narrowgauge.cli.recipes import RECIPES

MODELS = {"transformer": "Transformer", "hyena": "StripedHyena 2"}
OPTIMIZERS = {"adam": "AdamW", "muonclip": "MuonClip"}

# Evo 2's stripes: the fourth layer of every seven is attention, and the others take the mixers in turn.
_MIXERS = ("short", "medium", "long")
FIRST_ATTENTION, _ATTENTION_PERIOD = 3, 7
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
        return self.attention and (self.model == "transformer" or self.layers > FIRST_ATTENTION)

    def layer_kinds(self) -> Iterator[str]:
        """For each layer, "attention" or the kind of its Hyena mixer."""
        mixers = itertools.cycle(_MIXERS)
        for index in range(self.layers):
            striped = self.attention and index % _ATTENTION_PERIOD == FIRST_ATTENTION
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


def defaults_of(model: str, device_type: str) -> Settings:
    return dataclasses.replace(DEFAULTS[device_type], **(_HYENA_DEFAULTS[device_type] if model == "hyena" else {}))
