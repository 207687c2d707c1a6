"""What an autocast context means for the layers inside it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from narrowgauge import _specs
from narrowgauge.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe

_DELAYED = DelayedScaling()
_CURRENT = Float8CurrentScaling()
_MXFP8 = MXFP8BlockScaling()


@dataclass(frozen=True, eq=False)
class Mode:
    """How products are computed. Equal arguments give the same object, so layers compare by identity."""

    recipe: Recipe | None = None  # None if nothing is quantized or calibrated.
    spec: _specs.Recipe | None = None  # None if nothing is quantized.
    delayed: DelayedScaling | None = None  # The recipe, if it has state.
    calibrating: bool = False
    attention: _specs.Fp8Attention | None = None  # None if attention is neither quantized nor calibrated.
    amax_group: str | None = None  # The name of the process group across which amax is reduced, if it is.
    of_attention: "Mode | None" = None  # If that has a recipe of its own.

    @functools.cached_property
    def reducing(self) -> "Mode | None":
        """This or attention's, whichever reduces amax. At most one of them has delayed scaling."""
        return self if self.amax_group is not None else self.of_attention and self.of_attention.reducing


@functools.lru_cache(maxsize=256)
def mode_of(enabled: bool, calibrating: bool, recipe: Recipe, amax_group: str | None = None) -> Mode:
    spec = recipe._spec()
    delayed = recipe if isinstance(recipe, DelayedScaling) else None
    attention = recipe._attention_spec()
    if enabled:
        return Mode(recipe, spec, delayed, attention=attention, amax_group=amax_group)
    measured = (
        attention._replace(input=_specs.UNQUANTIZED, grad_output=_specs.UNQUANTIZED) if attention and delayed else None
    )
    return Mode(recipe, None, delayed, True, measured, amax_group) if calibrating else PLAIN


@functools.lru_cache(maxsize=256)
def with_attention(mode: Mode, of_attention: Mode) -> Mode:
    return replace(mode, attention=of_attention.attention, of_attention=of_attention)


PLAIN = Mode()


def checked_recipe(op: str, name: str, recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe) or type(recipe)._spec is Recipe._spec:
        raise TypeError(f"{op}: {name} is {recipe!r}. Pass one of the recipes in narrowgauge.recipe.")
    return recipe


def kept_custom_spec(
    kept: dict[int, tuple[CustomRecipe, _specs.Recipe]],
    product: int,
    recipe: CustomRecipe,
    describe: Callable[[CustomRecipe], _specs.Recipe],
) -> _specs.Recipe:
    """A product keeps its quantizers, which may have state, for as long as the recipe is the same."""
    if product not in kept or kept[product][0] != recipe:
        kept[product] = recipe, describe(recipe)
    return kept[product][1]


def default_recipe(major: int) -> Recipe:
    """For a GPU of this major compute capability, or 0 for none."""
    return _DELAYED if major < 10 else _MXFP8 if major < 12 else _CURRENT
