"""The base of the modules that have matrix products."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _native, _specs
from narrowgauge.recipe import CustomRecipe, Recipe
from narrowgauge.torch import _autocast, _custom, _stored_state, _weight_slots
from narrowgauge.torch._blocks import Blocks, BlocksModule, Product
from narrowgauge.torch._call import add_random_state
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import Device, WatchedDict
from narrowgauge.torch._scaling import ScalingState
from narrowgauge.torch._weights import WeightsModule

# Delayed scaling's slots for each product.
_SLOTS = {"fwd": 3, "bwd": 2}


class ProductModule(WeightsModule, BlocksModule):
    """A module with FP8 state, a weight cache, and the options of weight gradients."""

    use_bias: bool
    layer_norm_weight: torch.Tensor
    layer_norm_bias: torch.Tensor | None

    fp8_meta_version = _stored_state.Attribute()
    fp8_meta_scale_fwd = _stored_state.Attribute()
    fp8_meta_amax_history_fwd = _stored_state.Attribute()
    fp8_meta_scale_bwd = _stored_state.Attribute()
    fp8_meta_amax_history_bwd = _stored_state.Attribute()

    def __init__(
        self,
        products: int,
        device: Device,
        dtype: torch.dtype | None,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        name: str | None,
    ) -> None:
        super().__init__(device, dtype)
        self.name = name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.save_original_input = False
        self.tp_size = 1
        # As of the last forward pass.
        self.fp8 = False
        self.fp8_calibration = False
        self.fp8_meta: dict[str, Any] = WatchedDict(num_gemms=products, fp8_checkpoint=False)
        self._mode = _autocast.PLAIN
        self._trained_recipe: Recipe | None = None  # Of the last pass that may be recomputed.
        self._custom_recipes: dict[int, tuple[CustomRecipe, _specs.Recipe]] = {}  # By product.
        # By product: the quantized weight, and the quantizer that it is from.
        self._weight_caches: dict[int, torch.Tensor] = {}
        self._cache_quantizers: dict[int, _specs.Quantizer] = {}
        self._owed_gradients: deque[Callable[[], None]] = deque()

    @not_compiled
    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest backward pass that `delay_wgrad_compute` put off."""
        if self._owed_gradients:
            self._owed_gradients[0]()
            self._owed_gradients.popleft()  # Only now, so that the call can be repeated after an error.

    def init_fp8_metadata(self, num_gemms: int | None = None) -> None:
        """Makes the state of the enclosing `autocast`'s recipe now, and not in the first forward pass.

        The state dict then has its final keys and shapes, which a distributed checkpoint needs to load into it.
        """
        if num_gemms is not None:
            _arguments.choose(self._op, "num_gemms", num_gemms, (self.fp8_meta["num_gemms"],))
        self._enter(_autocast.current.mode, next(self.parameters()).device)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name.endswith("bias") and param is not None and name != "layer_norm_bias" and not self.use_bias:
            raise ValueError(f"{self._op}: {name} is being set, but would not be added. Build it with bias=True.")
        if param is not self._parameters.get(name):
            self._weight_caches.clear()
        super().register_parameter(name, param)

    def __getstate__(self) -> dict[str, Any]:
        """Owed gradients belong to this module's own weights, so a copy has none."""
        return {**super().__getstate__(), "_owed_gradients": deque()}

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
        for way, slots in _SLOTS.items():
            state = self.fp8_meta.get("scaling_" + way)
            if state is None:
                width = slots * self.fp8_meta["num_gemms"]
                state = self._set_state(
                    way, torch.ones(width, device="cpu"), torch.zeros(1, width, device="cpu"), device
                )
            state.fit(mode.delayed.amax_history_len, device)

    def _check_recomputation(self, mode: _autocast.Mode) -> None:
        """Refuses a pass inside `backward()` unless it is sure to repeat the first one."""
        recipe = mode.recipe if mode.spec else None
        if torch._C._current_graph_task_id() == -1:
            # A reentrant checkpoint's first pass has both kinds of gradient off, which no_grad does not.
            if torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
                self._trained_recipe = recipe
        elif recipe != self._trained_recipe:
            raise NotImplementedError(
                f"{self._op}: it is being recomputed outside autocast, or under another recipe than it ran with, "
                "which would give wrong gradients. Enter autocast inside the checkpointed function."
            )
        elif mode.spec is not None and mode.delayed is not None:
            raise NotImplementedError(
                f"{self._op}: it is being recomputed under DelayedScaling, whose scales have moved on. "
                "Use Float8CurrentScaling, or a block recipe, for checkpointed layers."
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
        if "scaling_fwd" in self.fp8_meta:
            states = {way: vars(self.fp8_meta["scaling_" + way]) for way in _SLOTS}
            tensors = {f"{name}_{way}": tensor for way in _SLOTS for name, tensor in states[way].items()}
            tensors["scale_fwd"] = self._with_weight_scales(tensors["scale_fwd"])
            _stored_state.write(tensors, destination, prefix)

    def _check_fp8_state(self, state: _stored_state.Fp8State) -> None:
        if _stored_state.has_scales(state):
            for way, slots in _SLOTS.items():
                _stored_state.check_scales(state, way, slots * self.fp8_meta["num_gemms"])

    @torch.no_grad()
    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        self._load_weights(parameters, state)
        self._weight_caches.clear()
        _native.outdate_descriptions()
        if _stored_state.has_scales(state):
            device = next(self.parameters()).device
            for way in _SLOTS:
                scale, history = state["scale_" + way], state["amax_history_" + way]
                self._set_state(way, scale, history, scale.device if device.type == "meta" else device)
        if isinstance(state.get("recipe"), Recipe):
            self._record_recipe(state["recipe"])
            self._mode = _autocast.Mode()  # Unlike any other, so the next pass records its own.

    def _add_layer_norm(self, size: int, eps: float, normalization: str, zero_centered_gamma: bool) -> None:
        """For the modules that begin with a norm."""
        _arguments.choose(self._op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = _arguments.number(self._op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered_gamma
        self._add_norm_parameters("layer_norm_", (size,), zero_centered_gamma, normalization == "RMSNorm")

    def _describe_layer_norm(self, blocks: Blocks) -> _specs.Norm:
        return _specs.Norm(
            self.normalization == "RMSNorm",
            blocks.add_parameter(self, "layer_norm_weight"),
            None if self.layer_norm_bias is None else blocks.add_parameter(self, "layer_norm_bias"),
            self.eps,
            bool(self.zero_centered_gamma),
        )

    def _describe_product(
        self, blocks: Blocks, index: int, weight_names: Sequence[str], bias_names: Sequence[str]
    ) -> _specs.Linear:
        mode = blocks.mode
        self._check_recomputation(mode)
        self._enter(mode, blocks.device)
        self._quantize_materialized()
        own_recipe = (
            self._describe_custom(index, mode.recipe) if mode.spec and isinstance(mode.recipe, CustomRecipe) else None
        )
        recipe = own_recipe or mode.spec
        parts = tuple(_weight_slots.add_weight(blocks, self, name) for name in weight_names)
        biases = tuple(blocks.add_parameter(self, name) for name in bias_names)
        state = backward_state = None
        if mode.delayed:
            state = self.fp8_meta["scaling_fwd"].describe(blocks)
            blocks.forward_states[weakref.ref(self.fp8_meta["scaling_fwd"])] = mode
        if mode.delayed and mode.spec:
            backward_state = self.fp8_meta["scaling_bwd"]
            blocks.backward_states[weakref.ref(backward_state)] = mode

        # A weight that is kept quantized needs no cache.
        caches = recipe and recipe.weight != _specs.UNQUANTIZED and not any(part.stored for part in parts)
        store_cache, cache = self._describe_cache(blocks, index, recipe.weight if recipe and caches else None)
        weight = _specs.Weight(parts, self._transposed, bool(store_cache), cache)

        delays = bool(self.delay_wgrad_compute)
        blocks.add_product(
            Product(
                tuple(part.tensor for part in parts),
                backward_state,
                store_cache,
                bool(recipe and recipe.grad_output.stochastic),
                bool(self.fuse_wgrad_accumulation),
                self._owed_gradients if delays else None,
            )
        )
        stochastic = recipe and (recipe.input.stochastic or recipe.weight.stochastic)
        noise = add_random_state(blocks, blocks.device) if stochastic else None
        return _specs.Linear(weight, biases, state, index, bool(self.save_original_input), delays, noise, own_recipe)

    def _describe_custom(self, index: int, recipe: CustomRecipe) -> _specs.Recipe:
        """A product keeps its quantizers, which may have state, for as long as the recipe is the same."""
        if index not in self._custom_recipes or self._custom_recipes[index][0] != recipe:
            self._custom_recipes[index] = recipe, _custom.describe(recipe)
        return self._custom_recipes[index][1]

    def _describe_cache(
        self, blocks: Blocks, index: int, quantizer: _specs.Quantizer | None
    ) -> tuple[Callable[[torch.Tensor], None] | None, _specs.Slot | None]:
        """Where to leave the quantized weight, or else where to find it, if it is cached."""
        if quantizer is None or blocks.is_first_microbatch is None:
            if blocks.is_first_microbatch:
                self._weight_caches.pop(index, None)  # The weight has changed since.
            return None, None
        if not blocks.is_first_microbatch and self._has_cache(index, quantizer, blocks.device):
            return None, blocks.add_held("the weight cache", self._weight_caches, index)
        if self._cache_quantizers.get(index) != quantizer:
            self._weight_caches.pop(index, None)
        self._cache_quantizers[index] = quantizer
        return functools.partial(self._weight_caches.__setitem__, index), None

    def _has_cache(self, index: int, quantizer: _specs.Quantizer, device: torch.device) -> bool:
        cache = self._weight_caches.get(index)
        if cache is None or (cache.is_inference() and torch.is_grad_enabled()):
            return False
        return cache.device == device and self._cache_quantizers[index] == quantizer


def with_bias(results: Sequence[torch.Tensor], bias: torch.Tensor | None) -> Any:
    """What a module returns: its output, then the bias if there is one to return, then its other results."""
    if bias is not None:
        return results[0], bias, *results[1:]
    return tuple(results) if len(results) > 1 else results[0]
