"""Quantize."""

import torch

from narrowgauge import _specs
from narrowgauge._specs import chain
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import _autocast, _custom, _recompute
from narrowgauge.torch._blocks import Blocks, Product
from narrowgauge.torch._module import resolve_device
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["Quantize"]


class Quantize(RecipeModule, NativeOperation):
    """Inside `autocast`, rounds the input, or with `backward` its gradient, as the recipe rounds a product's.

    The result is a plain tensor. A `BasicLinear` that would read the rounded values quantizes them itself, just once.
    """

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__(1, None, None)
        self.quantize_forward = forward
        self.quantize_backward = backward
        self._custom_recipe: tuple[CustomRecipe, _specs.Recipe] | None = None

    def _is_view(self) -> bool:
        return self._does_nothing(_recompute.mode_for(self))

    def _does_nothing(self, mode: _autocast.Mode) -> bool:
        return mode.recipe is None or not (self.quantize_forward or self.quantize_backward)

    def _state_device(self) -> torch.device:
        state = self.fp8_meta.get("scaling_fwd")
        return resolve_device(None if state is None else state.scale.device)

    def _stage(self, blocks: Blocks) -> chain.Options | None:
        mode = blocks.mode
        self._check_recomputation(mode)
        self._enter(mode, blocks.device)
        if self._does_nothing(mode):
            return None
        recipe = mode.spec
        if recipe and isinstance(mode.recipe, CustomRecipe):
            if self._custom_recipe is None or self._custom_recipe[0] != mode.recipe:
                self._custom_recipe = mode.recipe, _custom.describe(mode.recipe)
            recipe = self._custom_recipe[1]
        forward = recipe.input if recipe and self.quantize_forward else _specs.UNQUANTIZED
        backward = recipe.grad_output if recipe and self.quantize_backward else _specs.UNQUANTIZED
        state, backward_state = self._describe_states(blocks, mode)
        blocks.add_product(Product((), backward_state, None, backward.stochastic, False, None))
        noise = blocks.random_state() if forward.stochastic else None
        return chain.Quantize(forward, backward, state if self.quantize_forward else None, noise)

    def extra_repr(self) -> str:
        return f"forward={self.quantize_forward}, backward={self.quantize_backward}"
