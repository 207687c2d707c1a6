"""The quantizers that a `CustomRecipe` chooses for one product."""

from narrowgauge import _specs
from narrowgauge.jax.quantize._quantizers import Quantizer
from narrowgauge.recipe import CustomRecipe


def _quantizer(recipe: CustomRecipe, role: str) -> Quantizer:
    quantizer = recipe.qfactory(role)
    if quantizer is None:
        return Quantizer(_specs.UNQUANTIZED)
    if not isinstance(quantizer, Quantizer):
        raise TypeError(
            f"CustomRecipe: qfactory('{role}') returned {quantizer!r}. Return a quantizer from QuantizerFactory, since "
            "Python cannot run inside a pass that XLA launches, or None to leave that operand unquantized."
        )
    return quantizer


def quantizers_of(recipe: CustomRecipe) -> list[Quantizer]:
    """For the input, the kernel and the output's gradient."""
    return [_quantizer(recipe, f"linear_{role}") for role in ("input", "weight", "grad_output")]
