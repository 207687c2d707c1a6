"""The base of the modules that follow a recipe: products, and attention."""

import weakref
from typing import Any

import torch

from narrowgauge import _arguments, _native, _specs
from narrowgauge._delayed_scaling import SLOTS
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _amax_reduction, _autocast, _recorder, _repeats, _stored_state
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import Device, Module, WatchedDict
from narrowgauge.torch._scaling import ScalingState

_REMEDY = "Recompute it with narrowgauge.torch.checkpoint or torch.utils.checkpoint, and call it as in the first run."


class RecipeModule(Module):
    """A module that records its recipe, and has delayed scaling's state for so many `products`."""

    fp8_meta_version = _stored_state.Attribute()
    fp8_meta_scale_fwd = _stored_state.Attribute()
    fp8_meta_amax_history_fwd = _stored_state.Attribute()
    fp8_meta_scale_bwd = _stored_state.Attribute()
    fp8_meta_amax_history_bwd = _stored_state.Attribute()
    _serial = -1  # Its number in _amax_reduction.py.
    _pipeline_stage: int | None = None

    def __init__(self, products: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        # As of the last forward pass.
        self.fp8 = False
        self.fp8_calibration = False
        self.fp8_meta: dict[str, Any] = WatchedDict(num_gemms=products, fp8_checkpoint=False)
        self._mode = _autocast.PLAIN
        self._trained_recipe: Recipe | None = None  # Of the last pass that may be recomputed.
        self._delayed_mode: _autocast.Mode | None = None  # The last that had state.
        self._spare_states: dict[str, ScalingState] = {}  # By direction, while only other ranks may have run it.
        _amax_reduction.enrol(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_delayed_mode": None})
        _amax_reduction.enrol(self)

    def _join_stage(self, stage: int) -> None:
        if stage != self._pipeline_stage:
            self._pipeline_stage = stage
            _amax_reduction.enrol(self)

    def _sharing_ranks(self) -> int:
        """The number that run it together, and may read each other's codes under one scale."""
        return self._parallelism.size

    def init_fp8_metadata(self, num_gemms: int | None = None) -> None:
        """Makes the state of the enclosing `autocast`'s recipe now, and not in the first forward pass.

        The state dict then has its final keys and shapes, which a distributed checkpoint needs to load into it.
        """
        if num_gemms is not None:
            _arguments.choose(self._op, "num_gemms", num_gemms, (self.fp8_meta["num_gemms"],))
        self._enter(self._own_mode(_autocast.current.mode), self._state_device())

    def _own_mode(self, mode: _autocast.Mode) -> _autocast.Mode:
        """What a context's mode means for this module."""
        return mode

    def _state_device(self) -> torch.device:
        raise NotImplementedError

    def _stored_scales(self, scale: torch.Tensor) -> torch.Tensor:
        """What a state dict holds for these forward scales."""
        return scale

    def _enter(self, mode: _autocast.Mode, device: torch.device) -> None:
        """Readies the state for a pass in `mode`."""
        if mode is not self._mode:
            self._mode = mode
            self.fp8 = mode.spec is not None
            self.fp8_calibration = mode.calibrating
            self.fp8_meta["fp8_checkpoint"] = mode.recipe is not None
            if mode.recipe is not None:
                self._record_recipe(mode.recipe)
                _autocast.log_path(None if mode.recipe.custom() else mode.spec, device)
        if mode.delayed is None:
            return
        self._delayed_mode = mode
        if "scaling_fwd" not in self.fp8_meta:
            self._adopt_states(self._states_for_reduction(mode.delayed.amax_history_len, device))
        for way in SLOTS:
            self.fp8_meta["scaling_" + way].fit(mode.delayed.amax_history_len, device)

    def _states_for_reduction(self, length: int, device: torch.device) -> dict[str, ScalingState]:
        """Its own, or else spare ones. Those stay out of its state dict until some rank has run it."""
        if "scaling_fwd" in self.fp8_meta:
            return {way: self.fp8_meta["scaling_" + way] for way in SLOTS}
        with torch.inference_mode(False):
            for way in (way for way in SLOTS if way not in self._spare_states):
                scale = torch.ones(SLOTS[way] * self.fp8_meta["num_gemms"], dtype=torch.float32, device=device)
                self._spare_states[way] = ScalingState(scale, scale.new_zeros(length, len(scale)))
        return self._spare_states

    def _adopt_states(self, states: dict[str, ScalingState]) -> None:
        self.fp8_meta.update({"scaling_" + way: state for way, state in states.items()})
        self._spare_states.clear()

    def _describe_states(
        self, blocks: Blocks, mode: _autocast.Mode
    ) -> tuple[_specs.ScaleState | None, ScalingState | None]:
        """Those that a forward and a backward pass use. They are updated after them."""
        if mode.delayed is None:
            return None, None
        forward, backward = self.fp8_meta["scaling_fwd"], self.fp8_meta["scaling_bwd"] if mode.spec else None
        if recorder := _recorder.current.recorder:
            for way in SLOTS:
                recorder.add_state(self.fp8_meta["scaling_" + way])
        blocks.forward_states[weakref.ref(forward)] = mode
        if backward is not None and mode.amax_group is None:
            blocks.backward_states[weakref.ref(backward)] = mode
        state = forward.describe(blocks)
        blocks.repeats |= {state.scale: _repeats.copied, state.amax_history: _repeats.discarded}
        return state, backward

    def _check_recomputation(self, mode: _autocast.Mode) -> None:
        """A pass inside `backward()` that no checkpoint pairs with a first one is refused, unless it needs none."""
        recipe = mode.recipe if mode.spec else None
        if torch._C._current_graph_task_id() == -1:
            # A reentrant checkpoint's first pass has both kinds of gradient off, which no_grad does not.
            if torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
                self._trained_recipe = recipe
        elif torch._guards.TracingContext.try_get():  # It is only being outlined for a graph.
            return
        elif recipe != self._trained_recipe:
            raise NotImplementedError(
                f"{self._op}: it is being recomputed outside autocast, or under another recipe than it ran with, "
                f"which would give wrong gradients. {_REMEDY}"
            )
        elif mode.spec is not None and mode.delayed is not None:
            raise NotImplementedError(
                f"{self._op}: it is being recomputed under DelayedScaling, whose scales have moved on. {_REMEDY}"
            )

    def _record_recipe(self, recipe: Recipe) -> None:
        largest = recipe.fp8_format.value
        self.fp8_meta.update(recipe=recipe, fp8_max_fwd=largest.max_fwd, fp8_max_bwd=largest.max_bwd)

    def _set_state(self, way: str, scale: torch.Tensor, history: torch.Tensor, device: torch.device) -> ScalingState:
        state: ScalingState | None = self.fp8_meta.get("scaling_" + way)
        if state is not None and state.amax_history.shape == history.shape and state.scale.device == device:
            state.scale.copy_(scale)  # In place, for whoever holds these tensors.
            state.amax_history.copy_(history)
            return state
        with torch.inference_mode(False):
            copies = (
                t.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format) for t in (scale, history)
            )
            state = self.fp8_meta["scaling_" + way] = ScalingState(*copies)
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._save_fp8_state(destination, prefix)

    def _save_fp8_state(self, destination: dict[str, Any], prefix: str) -> None:
        if tensors := self._fp8_tensors():
            _stored_state.write(tensors, destination, prefix)

    def _fp8_tensors(self) -> dict[str, torch.Tensor]:
        """Delayed scaling's state as a checkpoint holds it, if there is any."""
        if any(state.amax_history.any() for state in self._spare_states.values()):
            self._adopt_states(self._spare_states)
        if "scaling_fwd" not in self.fp8_meta:
            return {}
        tensors = {}
        for way in SLOTS:
            state = self.fp8_meta["scaling_" + way]
            tensors["scale_" + way] = self._stored_scales(state.scale) if way == "fwd" else state.scale
            tensors["amax_history_" + way] = _stored_state.without_nans(state.amax_history)
        return tensors

    def _check_fp8_state(self, state: _stored_state.Fp8State) -> None:
        if _stored_state.has_scales(state):
            for way, slots in SLOTS.items():
                _stored_state.check_scales(state, way, slots * self.fp8_meta["num_gemms"])

    @torch.no_grad()
    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        _native.outdate_descriptions()
        if _stored_state.has_scales(state):
            self._spare_states.clear()
            device = self._state_device()
            for way in SLOTS:
                scale, history = state["scale_" + way], state["amax_history_" + way]
                self._set_state(way, scale, history, scale.device if device.type == "meta" else device)
        if isinstance(state.get("recipe"), Recipe):
            self._record_recipe(state["recipe"])
            self._mode = _autocast.Mode()  # Unlike any other, so the next pass records its own.
