"""The base of the modules that have matrix products, and the pass that runs them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _autocast, _scaling, _stored_state
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import Device, Module
from narrowgauge.torch._plans import Arguments, Plan, Slots
from narrowgauge.torch._scaling import ScalingState

# Delayed scaling's slots for each product.
_SLOTS = {"fwd": 3, "bwd": 2}


class ProductModule(Module):
    """A module with FP8 state, a weight cache, and the options of weight gradients."""

    layer_norm_weight: torch.Tensor
    layer_norm_bias: torch.Tensor | None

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
        self.fp8_meta: dict[str, Any] = {"num_gemms": products, "fp8_checkpoint": False}
        self._mode = _autocast.PLAIN
        # By product: the weight's quantizer, and the weight as it quantized it.
        self._weight_caches: dict[int, tuple[_specs.Quantizer, torch.Tensor]] = {}
        self._owed_gradients: deque[Callable[[], None]] = deque()

    @not_compiled
    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest backward pass that `delay_wgrad_compute` put off."""
        if self._owed_gradients:
            self._owed_gradients[0]()
            self._owed_gradients.popleft()  # Only now, so that the call can be repeated after an error.

    def __getstate__(self) -> dict[str, Any]:
        """Owed gradients belong to this module's own weights, so a copy has none."""
        return {**super().__getstate__(), "_owed_gradients": deque()}  # type: ignore[no-untyped-call]

    def _enter(self, mode: _autocast.Mode, device: torch.device) -> None:
        """Readies the state for a pass in `mode`."""
        if mode is not self._mode:
            if self.fp8 and _autocast.current.depth == 0 and torch._C._current_graph_task_id() != -1:
                raise NotImplementedError(
                    f"{self._op}: it ran in FP8, and is being recomputed outside autocast, which would give the "
                    "gradients of an unquantized layer. Do not checkpoint quantized layers."
                )
            self._mode = mode
            self.fp8 = mode.spec is not None
            self.fp8_calibration = mode.calibrating
            self.fp8_meta["fp8_checkpoint"] = mode.recipe is not None
            if mode.recipe is not None:
                self._record_recipe(mode.recipe)
                _autocast.log_path(device)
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
        _autocast.current.forward_updates.add(self.fp8_meta["scaling_fwd"], mode.delayed)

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
            _stored_state.write(tensors, destination, prefix)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._weight_caches.clear()
        super()._load_from_state_dict(*args, **kwargs)

    @torch.no_grad()
    def _load_fp8_state(self, state: _stored_state.Fp8State) -> None:
        if any(name in state for name in _stored_state.TENSOR_NAMES):
            pairs = {way: self._checked_pair(state, way) for way in _SLOTS}
            device = next(self.parameters()).device
            for way, (scale, history) in pairs.items():
                self._set_state(way, scale, history, scale.device if device.type == "meta" else device)
        if isinstance(state.get("recipe"), Recipe):
            self._record_recipe(state["recipe"])
            self._mode = _autocast.Mode()  # Unlike any other, so the next pass records its own.

    def _checked_pair(self, state: _stored_state.Fp8State, way: str) -> tuple[torch.Tensor, torch.Tensor]:
        width = _SLOTS[way] * self.fp8_meta["num_gemms"]
        scale, history = state.get("scale_" + way), state.get("amax_history_" + way)
        if (
            isinstance(scale, torch.Tensor)
            and isinstance(history, torch.Tensor)
            and scale.shape == history.shape[1:] == (width,)
            and len(history) > 0
        ):
            return scale, history
        found = [list(tensor.shape) if isinstance(tensor, torch.Tensor) else None for tensor in (scale, history)]
        raise ValueError(
            f"scale_{way} and amax_history_{way} have shapes {found[0]} and {found[1]}, but this module needs "
            f"[{width}] and [length, {width}]. Load the state of a module of the same kind."
        )

    def _add_layer_norm(self, size: int, eps: float, normalization: str, zero_centered_gamma: bool) -> None:
        """For the modules that begin with a norm."""
        _arguments.choose(self._op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = _arguments.number(self._op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered_gamma
        self._add_norm_parameters("layer_norm_", (size,), zero_centered_gamma, normalization == "RMSNorm")

    def _describe_layer_norm(self, call: Call) -> _specs.Norm:
        return _specs.Norm(
            self.normalization == "RMSNorm",
            call.add("layer_norm_weight", self.layer_norm_weight),
            call.add_optional("layer_norm_bias", self.layer_norm_bias),
            self.eps,
            bool(self.zero_centered_gamma),
        )

    def _describe_product(
        self, call: "BlocksCall", index: int, weight_names: Sequence[str], bias_names: Sequence[str]
    ) -> _specs.Linear:
        mode = call.mode
        if index == 0:
            self._enter(mode, call.device)
        weights = [getattr(self, name) for name in weight_names]
        slots = tuple(map(call.add, weight_names, weights))
        biases = tuple([call.add(name, getattr(self, name)) for name in bias_names])
        state = self.fp8_meta["scaling_fwd"].describe(call) if mode.delayed else None

        fills, cache = False, None
        if mode.spec is not None and call.is_first_microbatch is not None:
            quantizer, cached = self._weight_caches.get(index, (None, None))
            fills = (
                bool(call.is_first_microbatch)
                or cached is None
                or quantizer != mode.spec.weight
                or cached.device != call.device
                or (cached.is_inference() and torch.is_grad_enabled())
            )
            cache = call.add_optional("the weight cache", None if fills else cached)
        elif call.is_first_microbatch:
            self._weight_caches.pop(index, None)  # The weight has changed since.
        call.products.append(_Product(self, index, weights, slots, fills))
        return _specs.Linear(
            slots, biases, state, index, fills, cache, bool(self.save_original_input), bool(self.delay_wgrad_compute)
        )


class _Product(NamedTuple):
    module: ProductModule
    position: int
    weights: list[Any]
    slots: tuple[_specs.Slot, ...]
    fills_cache: bool


class BlocksCall(Call):
    """A pass of blocks, as src/layers/block.h has them."""

    def __init__(self, op: str, x: torch.Tensor, is_first_microbatch: bool | None) -> None:
        super().__init__(op, "the input", x)
        self.mode = _autocast.current.mode
        self.is_first_microbatch = is_first_microbatch
        self.products: list[_Product] = []
        self._ends_region = False

    def run_blocks(self, *blocks: _specs.Block) -> tuple[torch.Tensor, ...]:
        x, dtype = self.tensors[0], self.autocast_dtype()
        tf32 = dtype is None and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return self(_specs.BlocksPass(0, blocks, self.mode.spec, dtype, tf32))

    def finish_forward(self, plan: Plan, slots: Slots, differentiated: bool) -> tuple[torch.Tensor, ...]:
        if self.mode.spec is not None:
            if plan.weight_caches:
                filled = (product for product in self.products if product.fills_cache)
                for product, slot in zip(filled, plan.weight_caches, strict=True):
                    product.module._weight_caches[product.position] = self.mode.spec.weight, slots[slot]
            if differentiated:
                self._ends_region, _autocast.current.awaits_first_pass = (_autocast.current.awaits_first_pass, False)
        return super().finish_forward(plan, slots, differentiated)

    def describe_backward(self, arguments: Arguments) -> tuple[_specs.LinearBackward, ...]:
        recipe = self.mode.delayed if self.mode.spec is not None else None
        described = []
        for product in self.products:
            state = product.module.fp8_meta["scaling_bwd"].describe(arguments) if recipe else None
            if product.module.fuse_wgrad_accumulation and not product.module.delay_wgrad_compute:
                described.append(_specs.LinearBackward(state, *self._describe_main_grads(product, arguments)))
            else:
                described.append(_specs.LinearBackward(state, (), False))
        return tuple(described)

    def _describe_main_grads(
        self, product: _Product, arguments: Arguments
    ) -> tuple[tuple[_specs.Slot | None, ...], bool]:
        slots = []
        overwrites = [
            bool(self.is_first_microbatch or getattr(weight, "overwrite_main_grad", False))
            for weight in product.weights
        ]
        for weight, overwrite in zip(product.weights, overwrites, strict=True):
            main_grad = (
                weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)
            )
            if main_grad is None and weight.requires_grad:
                raise ValueError(
                    f"{self.op}: fuse_wgrad_accumulation is True, but a weight has no main_grad. "
                    f"Set weight.main_grad to a tensor of shape {list(weight.shape)}."
                )
            slots.append(arguments.add_optional("main_grad", main_grad if weight.requires_grad else None))
            if overwrite and not all(overwrites) and main_grad is not None and weight.requires_grad:
                main_grad.zero_()  # A product has one flag for all its parts.
        return tuple(slots), all(overwrites)

    def finish_backward(self, plan: Plan, slots: Slots, gradients: dict[int, torch.Tensor]) -> None:
        if plan.has_follower:
            kept = [slots[slot] for slot in plan.kept]
            self.products[0].module._owed_gradients.append(lambda: self._pay_gradients(plan, kept))
        for product in self.products:
            if not product.module.fuse_wgrad_accumulation:
                continue
            for slot, weight in zip(product.slots, product.weights, strict=True):
                if weight.requires_grad and hasattr(weight, "grad_added_to_main_grad"):
                    # Megatron's hooks wait for a gradient, and add it to main_grad if `zero_out_wgrad` is set.
                    weight.grad_added_to_main_grad = True
                    make = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
                    gradients[slot] = make(weight)
        if self.mode.spec is not None and (recipe := self.mode.delayed):
            updates = _scaling.backward_updates(self._ends_region)
            for product in self.products:
                updates.add(product.module.fp8_meta["scaling_bwd"], recipe)
            if self._ends_region:
                updates.flush()

    def _pay_gradients(self, plan: Plan, kept: Slots) -> None:
        arguments = Arguments(self.op)
        described = []
        for product in self.products:
            if product.module.fuse_wgrad_accumulation:
                described.append(_specs.LinearBackward(None, *self._describe_main_grads(product, arguments)))
                continue
            trained = [weight for weight in product.weights if weight.requires_grad]
            fresh = all(weight.grad is None for weight in trained)
            for weight in trained:
                if weight.grad is None:
                    weight.grad = torch.empty_like(weight) if fresh else torch.zeros_like(weight)
            grads = [weight.grad if weight.requires_grad else None for weight in product.weights]
            described.append(
                _specs.LinearBackward(None, tuple([arguments.add_optional("grad", grad) for grad in grads]), fresh)
            )
        plan.run_follower(_specs.BackwardPass((), tuple(described)), kept, arguments)


def with_bias(results: Sequence[torch.Tensor], bias: torch.Tensor | None) -> Any:
    """What a module returns: its output, then the bias if there is one to return, then its other results."""
    if bias is not None:
        return results[0], bias, *results[1:]
    return tuple(results) if len(results) > 1 else results[0]
