"""The three products of a layer, in Transformer Engine's words, and the overrides that change one."""

from collections.abc import Mapping

from narrowgauge import _specs
from narrowgauge._specs.inspection import Override

# Each product's operands, and whether it reads them columnwise.
OPERANDS = {
    "fprop": {"activation": False, "weight": False},
    "dgrad": {"gradient": False, "weight": True},
    "wgrad": {"activation": True, "gradient": True},
}
RESULTS = {"fprop": "output", "dgrad": "dgrad", "wgrad": "wgrad"}

GEMMS = tuple(OPERANDS)
INPUTS = "activation", "weight", "gradient"  # In the order of a recipe's quantizers.
TENSORS = *INPUTS, *RESULTS.values()


def quantizer_of(recipe: _specs.Recipe | None, tensor: str) -> _specs.Quantizer:
    return (recipe.input, recipe.weight, recipe.grad_output)[INPUTS.index(tensor)] if recipe else _specs.UNQUANTIZED


def unquantized(gemm: str, fakes: Mapping[str, _specs.Quantizer]) -> list[Override]:
    """Runs a product in the activations' type. Those of its tensors that are in `fakes` pass through that format."""
    uses = OPERANDS[gemm] | ({RESULTS[gemm]: False} if RESULTS[gemm] in fakes else {})
    return [
        Override(tensor, columnwise, fakes.get(tensor, _specs.UNQUANTIZED), tensor in fakes)
        for tensor, columnwise in uses.items()
    ]
