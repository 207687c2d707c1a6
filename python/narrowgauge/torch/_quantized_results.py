"""`fp8_output` and `fp8_grad`: a product's output, or its input's gradient, as a quantized tensor.

Each is one more pass over a result of the module's own, by the quantizer of the recipe's inputs or gradients. A
`CustomRecipe` has roles for them.
"""

import functools

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import _custom, _recompute, _regions
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch._scaling import ScalingState
from narrowgauge.torch.tensor.quantized_tensor import Quantizer
from narrowgauge.torch.tensor.quantizers import Float8Quantizer, from_spec

# Transformer Engine's slots of delayed scaling's state: a forward and a backward one.
_OUTPUT_SLOT, _INPUT_GRADIENT_SLOT = 2, 1

Scaling = tuple[torch.Tensor, torch.Tensor]  # The scale to read, and the amax to raise.


def run(
    module: ProductModule, inp: torch.Tensor, is_first_microbatch: bool | None, fp8_output: bool, fp8_grad: bool
) -> tuple[torch.Tensor, ...]:
    """The results of the module's pass. Its description is given the option "fp8_grad", if that is asked for."""
    recipe = _checked_recipe(module, fp8_output=fp8_output, fp8_grad=fp8_grad)
    custom = _recompute.mode_for(module).recipe
    out, *others = module._run_blocks(module._inputs(inp), is_first_microbatch, ("fp8_grad",) if fp8_grad else ())
    if fp8_output and isinstance(custom, CustomRecipe):
        quantizer = _custom_quantizer(module, custom, "linear_output")
        out = out if quantizer is None else quantizer(out)
    elif fp8_output:
        out = _quantize(out, recipe.input, _output_scaling(module) if recipe.input.scaling == "delayed" else None)
    return out, *others


def add_gradient_quantizer(module: ProductModule, blocks: Blocks) -> None:
    """It runs inside the pass's backward, so that the update which may end that has seen its amax."""
    if isinstance(blocks.mode.recipe, CustomRecipe):
        blocks.finish_input_gradient = _custom_quantizer(module, blocks.mode.recipe, "linear_grad_input")
    elif recipe := blocks.mode.spec:
        state = blocks.products[0].backward_state
        blocks.finish_input_gradient = functools.partial(_quantize_gradient, recipe.grad_output, state)


def _custom_quantizer(module: ProductModule, recipe: CustomRecipe, role: str) -> Quantizer | None:
    """A module keeps it for as long as the recipe is the same, as it does its operands'."""
    known = module._result_quantizers
    if role not in known or known[role][0] != recipe:
        if (quantizer := _custom.make_quantizer(recipe, role)) is not None:
            quantizer = quantizer.copy()  # The factory may have given it to an operand too.
            quantizer.set_usage(rowwise=True, columnwise=False)
            quantizer.internal = False
        known[role] = recipe, quantizer
    found: Quantizer | None = known[role][1]
    return found


def _checked_recipe(module: ProductModule, **options: bool) -> _specs.Recipe:
    for name, value in options.items():
        _arguments.choose(module._op, name, value, (False, True, None))
    asked = f"{module._op}: {next(name for name, value in options.items() if value)} is True"
    mode = _recompute.mode_for(module)
    if mode.spec is None:
        raise ValueError(f"{asked}, but the layer is not quantized. Call it in an enabled autocast, or pass False.")
    is_random = mode.spec.input.stochastic
    if options["fp8_output"] and isinstance(mode.recipe, CustomRecipe):
        is_random = getattr(_custom_quantizer(module, mode.recipe, "linear_output"), "stochastic_rounding", False)
    if options["fp8_output"] and is_random and _regions.phase():
        raise NotImplementedError(
            f"{asked} in a checkpoint, whose second run may not repeat stochastic rounding. Round inputs to nearest."
        )
    return mode.spec


def _slot(state: ScalingState, index: int) -> Scaling:
    return state.scale[index : index + 1], state.amax_history[0, index : index + 1]


def _output_scaling(module: ProductModule) -> Scaling:
    """A checkpoint's later run has the first one's scale, and its amax does not count again."""
    scale, amax = _slot(module.fp8_meta["scaling_fwd"], _OUTPUT_SLOT)
    if _regions.find() is None:
        return scale, amax
    own = (scale.clone(),)
    first = _recompute.as_at_first((module, "output scale"), own)
    return first[0], amax if first is own else torch.zeros_like(amax)


def _quantize_gradient(spec: _specs.Quantizer, state: ScalingState | None, gradient: torch.Tensor) -> torch.Tensor:
    return _quantize(gradient, spec, None if state is None else _slot(state, _INPUT_GRADIENT_SLOT))


def _quantize(tensor: torch.Tensor, spec: _specs.Quantizer, scaling: Scaling | None) -> torch.Tensor:
    stateless = from_spec(spec)
    stateless.set_usage(columnwise=False)
    quantizer = stateless if scaling is None else Float8Quantizer._of_state(*scaling, stateless.dtype)
    result = quantizer.quantize(tensor)
    # A later write, such as the sum of two gradients, must neither clip at the module's scale nor touch its history.
    result._quantizer = stateless
    return result  # type: ignore[no-any-return]
