"""The recipes by their names on the command line."""

from typing import NamedTuple

from narrowgauge import recipe


class NamedRecipe(NamedTuple):
    title: str
    value: recipe.Recipe | None


RECIPES = {
    "bf16": NamedRecipe("BF16", None),
    "delayed": NamedRecipe("FP8 with delayed scaling", recipe.DelayedScaling()),
    "current": NamedRecipe("FP8 with current scaling", recipe.Float8CurrentScaling()),
    "block": NamedRecipe("FP8 with block scaling", recipe.Float8BlockScaling()),
    "mxfp8": NamedRecipe("MXFP8", recipe.MXFP8BlockScaling()),
    "nvfp4": NamedRecipe("NVFP4", recipe.NVFP4BlockScaling()),
}
