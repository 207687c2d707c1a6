"""`_extra_state`: the pickle in which Transformer Engine's state dicts hold a module's recipe and scales."""

import dataclasses
import pickle
from typing import Any

import torch

from narrowgauge.torch import _stored_state
from narrowgauge.torch._loading import CheckedLoading
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch.attention._fp8 import Fp8AttentionModule

from ..common import recipe as recipes

_VARIABLE_TYPES = bool, int, float, str, tuple, list
_LONGEST_FRESH = 1 << 16  # A damaged recipe may ask for any history. The next pass fits it to its own recipe.


class ExtraState(CheckedLoading):
    """Gives a module the key. It holds an empty tensor, and may be absent from what is loaded."""

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if self._is_renewing and self._reads_extra_state():
            return  # `load_state_dict` takes it together with the weights, some of which are quantized by its scales.
        try:
            read = self._read_fp8_state({"_extra_state": state})
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from error
        self._load_fp8_state(read, {})

    def _reads_extra_state(self) -> bool:
        """False if a subclass does, which may keep something else there."""
        return type(self).set_extra_state is ExtraState.set_extra_state

    def _fp8_entries(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        entries = super()._fp8_entries(state_dict, prefix)
        if not self._reads_extra_state():
            entries.pop("_extra_state", None)
        return entries


class RecipeState(ExtraState, RecipeModule):
    """The pickle takes the place of narrowgauge's own entries, which are still read."""

    def get_extra_state(self) -> torch.Tensor:
        tensors = self._fp8_tensors()
        recipe = self._stored_recipe(tensors)
        if recipe is None:
            return super().get_extra_state()
        if not self.fp8_meta["fp8_checkpoint"]:  # Megatron splits the experts' state only if this says there is any.
            self.fp8_meta["fp8_checkpoint"] = True
        state: dict[str, Any] = {"recipe": recipe}
        if recipe.delayed():
            state |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        state["extra_fp8_variables"] = {
            name: value for name, value in self.fp8_meta.items() if isinstance(value, _VARIABLE_TYPES)
        }
        return torch.frombuffer(bytearray(pickle.dumps(self._arranged(state))), dtype=torch.uint8)

    def _arranged(self, state: dict[str, Any]) -> dict[str, Any]:
        """Fusible operations lay it out differently."""
        return state

    def _stored_recipe(self, tensors: dict[str, torch.Tensor]) -> Any:
        """The last one, without the caller's classes and functions, which no allow-list would let a reader load."""
        recipe = recipes._served(self.fp8_meta.get("recipe"))
        if recipe is None or recipe.custom():
            return None
        if not recipe.delayed():
            return recipe
        if not tensors or tensors["scale_fwd"].is_meta:
            return None
        return dataclasses.replace(
            recipe,
            amax_history_len=len(tensors["amax_history_fwd"]),
            amax_compute_algo="max" if callable(recipe.amax_compute_algo) else recipe.amax_compute_algo,
            scaling_factor_compute_algo=None,
        )

    def _save_fp8_state(self, destination: dict[str, Any], prefix: str) -> None:
        """PyTorch has called `get_extra_state`."""

    def _record_recipe(self, recipe: Any) -> None:
        super()._record_recipe(recipes._as_one_of_these(recipe))

    def _read_fp8_state(self, entries: dict[str, Any]) -> _stored_state.Fp8State:
        state = super()._read_fp8_state(entries)
        if state.get("recipe") is None and isinstance(history := state.get("amax_history_fwd"), torch.Tensor):
            # narrowgauge's own entries have no recipe, and attention has them only if it was FP8.
            fp8_dpa = isinstance(self, Fp8AttentionModule) and "version" in state
            state["recipe"] = recipes.DelayedScaling(amax_history_len=len(history), fp8_dpa=fp8_dpa)
        return state

    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        """A delayed recipe that comes alone gets fresh scales, which vortex looks for."""
        super()._load_fp8_state(state, parameters)
        recipe = self.fp8_meta.get("recipe")
        if recipe is not None and recipe.delayed() and "scaling_fwd" not in self.fp8_meta:
            device = self._state_device()
            place = torch.device("cpu") if device.type == "meta" else device
            self._adopt_states(self._states_for_reduction(min(recipe.amax_history_len, _LONGEST_FRESH), place))
