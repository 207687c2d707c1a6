"""The pass of every module that has products: src/layers/block.h, and the bookkeeping around it."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge import _specs
from narrowgauge.torch import _autocast, _inspection, _recorder, _repeats, _rng, _scaling
from narrowgauge.torch._call import (
    ForwardDescription,
    RandomStates,
    add_random_state,
    connect,
    describe_backward,
)
from narrowgauge.torch._data_parallel.layouts import parameters_of
from narrowgauge.torch._main_grad import ADDED_TO_MAIN_GRAD, main_grad_of
from narrowgauge.torch._plans import Description, Plan, Slots
from narrowgauge.torch._scaling import ScalingState


class Product(NamedTuple):
    """One linear stage. It refers to parts of its module, since the module itself would close a cycle."""

    weights: tuple[_specs.Slot, ...]
    backward_state: ScalingState | None
    store_cache: Callable[[torch.Tensor], None] | None
    rounds_gradient_stochastically: bool
    to_main_grad: bool
    owed_gradients: "deque[OwedGradients] | None"  # Where to leave its weight gradient, if that is delayed.
    logs: tuple[_inspection.Log, ...] = ()

    def describe_logs(self, description: Description) -> tuple[_specs.Slot, ...]:
        return tuple(log.describe(description) for log in self.logs)


class OwedGradients(NamedTuple):
    """Calling it computes the weight gradients that a backward pass has put off, from the tensors that it `kept`."""

    blocks: "Blocks"
    weights: list[list[Any]]  # By product.
    plan: Plan
    kept: Slots
    versions: list[int]

    def __call__(self) -> None:
        self.blocks._pay_gradients(self.weights, self.plan, self.kept, self.versions)


class Outdated(Exception):
    """A weight's format is not the one described. `functional_call`, for one, swaps parameters unseen."""


class _Attributes:
    """Looks up a tensor that is no parameter: a parametrization or a hook computes it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.proxy(module)

    def __getitem__(self, name: str) -> Any:
        if (tensor := vars(self._module).get("_computed_in_graph", {}).get(name)) is None:
            tensor = getattr(self._module, name)
        return tensor.dequantize() if hasattr(tensor, "_is_encoded") else tensor


def _versions(tensors: Slots) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None and not tensor.is_inference()]


class Blocks(ForwardDescription):
    """A module's pass under one set of conditions. `inputs` name x and then any further tensors of the call."""

    def __init__(self, op: str, inputs: Sequence[str], device: torch.device, is_first_microbatch: bool | None) -> None:
        super().__init__(op, inputs)
        self.device = device
        self.mode = _autocast.current.mode
        recorder = _recorder.current.recorder
        self.is_first_microbatch = recorder.begin_pass(self) if recorder else is_first_microbatch
        self.products: list[Product] = []
        self.attention_states: list[ScalingState] = []  # For the gradients of FP8 attention.
        self.conditions: Any = None  # Under which it may be used again.
        # What a forward and a backward pass leave to be updated.
        self.forward_states: _scaling.Pending = {}
        self.backward_states: _scaling.Pending = {}
        self.repeats: dict[_specs.Slot, _repeats.Rule] = {}  # For recomputation. Other slots are looked up again.
        self.parameters: dict[_specs.Slot, tuple[Mapping[str, Any], str]] = {}  # Each one's module's, and its name.
        self.finish_input_gradient: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._needs_weights = False
        self._stand_ins: dict[_specs.Slot, tuple[Mapping[str, Any], str]] = {}
        self._cache_stores: list[Callable[[torch.Tensor], None]] = []
        self._backward: dict[bool, Description] = {}  # By whether it may update its scales.

    def add_parameter(self, module: torch.nn.Module, name: str) -> _specs.Slot:
        slot = self.add_held(name, parameters_of(module) if name in module._parameters else _Attributes(module), name)
        self.parameters[slot] = module._parameters, name
        return slot

    def add_stand_in(self, name: str, holder: Any, module: torch.nn.Module) -> _specs.Slot:
        """The pass reads `holder[name]`, and its gradient is that of the module's parameter."""
        slot = self.add_held(name, holder, name)
        self._stand_ins[slot] = parameters_of(module), name
        self.parameters[slot] = module._parameters, name
        return slot

    def repeating(self, rule: _repeats.Rule, slot: _specs.Slot) -> _specs.Slot:
        self.repeats[slot] = rule
        return slot

    def random_state(self, get_tracker: _rng.GetTracker | None = None) -> _specs.Slot:
        if get_tracker is None:
            return self.repeating(_repeats.drawn, super().random_state())
        keys = _rng.TrackedKeys(RandomStates(), get_tracker)
        return self.repeating(keys.drawn, self.add_held("the random state", keys, self.device))

    def look_ups(self) -> list[_repeats.LookUp]:
        """What `gather` does, slot by slot."""
        return [
            functools.partial(holder.__getitem__, key) for holder, key in zip(self._holders, self._keys, strict=True)
        ]

    def add_product(self, product: Product) -> None:
        self.products.append(product)
        self._needs_weights |= product.to_main_grad or product.owed_gradients is not None
        if product.store_cache:
            self._cache_stores.append(product.store_cache)

    def __call__(self, inputs: Sequence[torch.Tensor], differentiable: bool) -> tuple[torch.Tensor, ...]:
        plan, slots = self.run(self.gather(inputs), differentiable)
        return self.results(plan, slots, self.leave_state(plan, slots, plan.differentiated))

    def leave_state(self, plan: Plan, slots: Slots, has_backward: object) -> bool:
        """Stores the caches and notes the scales to update. Returns whether its backward pass is its region's last."""
        if self._cache_stores:
            for store, cache in zip(self._cache_stores, plan.weight_caches(slots), strict=True):
                store(cache)
        ends_region = False
        if self.forward_states:
            region = _autocast.current
            region.forward_states.update(self.forward_states)
            if has_backward and self.backward_states:
                ends_region, region.awaits_first_pass = region.awaits_first_pass, False
        return ends_region

    def results(
        self, plan: Plan, slots: Slots, ends_region: bool, run: _scaling.BackwardRun | None = None
    ) -> tuple[torch.Tensor, ...]:
        arguments = self._with_parameters(slots) if self._stand_ins else slots
        weights = None
        if self._needs_weights:
            weights = [[arguments[slot] for slot in product.weights] for product in self.products]
        backward = functools.partial(self._run_backward, ends_region, run, weights)
        return connect(self.op, plan, slots, backward, arguments)

    def _check(self, tensors: Slots) -> None:
        if any(hasattr(tensors[slot], "_codes") for product in self.products for slot in product.weights):
            raise Outdated
        super()._check(tensors)

    def _with_parameters(self, slots: Slots) -> Slots:
        arguments = list(slots)
        for slot, (parameters, name) in self._stand_ins.items():
            arguments[slot] = parameters[name]
        return tuple(arguments)

    def _run_backward(
        self,
        ends_region: bool,
        run: _scaling.BackwardRun | None,
        weights: list[list[Any]] | None,
        earlier: Plan,
        kept: Slots,
        upstream: Slots,
    ) -> list[torch.Tensor | None]:
        updates = ends_region and run is None and _scaling.is_alone()
        description = self._backward.get(updates) or self._describe_backward(len(upstream), weights, updates)
        plan, slots = description.run_after(earlier, kept, description.gather(upstream))
        gradients = plan.gradients(slots)
        if weights is not None:
            self._finish_weight_gradients(weights, plan, slots, gradients)
        if self.finish_input_gradient and 0 in earlier.differentiated:
            index = earlier.differentiated.index(0)
            if (gradient := gradients[index]) is not None:
                gradients[index] = self.finish_input_gradient(gradient)
        if self.backward_states and description.spec.update is None:
            _scaling.after_backward(self.backward_states, ends_region, run)
        return gradients

    def _describe_backward(self, results: int, weights: list[list[Any]] | None, updates: bool = False) -> Description:
        description = describe_backward(self.op, results)
        describe = functools.cache(functools.partial(ScalingState.describe, description=description))
        linears = []
        for index, product in enumerate(self.products):
            state = describe(product.backward_state) if product.backward_state else None
            main_grads: tuple[tuple[_specs.Slot | None, ...], bool] = (), False
            if weights and product.to_main_grad and product.owed_gradients is None:
                main_grads = self._describe_main_grads(description, weights[index])
            random_state = (
                add_random_state(description, self.device) if product.rounds_gradient_stochastically else None
            )
            linears.append(_specs.LinearBackward(state, *main_grads, random_state, product.describe_logs(description)))
        attention_states = tuple(map(describe, self.attention_states))
        update = None
        if updates and not self.finish_input_gradient:  # That would still need the old scales.
            update = _scaling.describe_closing_update(self.backward_states, describe)
        description.spec = _specs.BackwardPass(description.spec.gradients, tuple(linears), attention_states, update)
        if weights is None:  # A main_grad may be another tensor each time.
            self._backward[updates] = description
        return description

    def _describe_main_grads(
        self, description: Description, weights: list[Any]
    ) -> tuple[tuple[_specs.Slot | None, ...], bool]:
        slots = []
        overwrites = [
            bool(self.is_first_microbatch or getattr(weight, "overwrite_main_grad", False)) for weight in weights
        ]
        for weight, overwrite in zip(weights, overwrites, strict=True):
            main_grad = main_grad_of(weight)
            if main_grad is None and weight.requires_grad:
                raise ValueError(
                    f"{self.op}: fuse_wgrad_accumulation is True, but a weight has no main_grad. "
                    f"Set weight.main_grad to a tensor of shape {list(weight.shape)}."
                )
            slots.append(description.add_optional("main_grad", main_grad if weight.requires_grad else None))
            if overwrite and not all(overwrites) and main_grad is not None and weight.requires_grad:
                main_grad.zero_()  # A product has one flag for all its parts.
        return tuple(slots), all(overwrites)

    def _finish_weight_gradients(
        self, weights: list[list[Any]], plan: Plan, slots: Slots, gradients: list[torch.Tensor | None]
    ) -> None:
        if plan.plan_follower is not None and (owed := self.products[0].owed_gradients) is not None:
            kept = plan.kept(slots)
            owed.append(OwedGradients(self, weights, plan, kept, _versions(kept)))
        for product, parts in zip(self.products, weights, strict=True):
            for slot, weight in zip(product.weights, parts, strict=True):
                if product.to_main_grad and slot in plan.differentiated and hasattr(weight, ADDED_TO_MAIN_GRAD):
                    # Megatron's hooks wait for a gradient, and add it to main_grad if `zero_out_wgrad` is set.
                    weight.grad_added_to_main_grad = True
                    make = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
                    gradients[plan.differentiated.index(slot)] = make(weight)

    def _pay_gradients(self, weights: list[list[Any]], earlier: Plan, kept: Slots, versions: list[int]) -> None:
        if _versions(kept) != versions:
            raise RuntimeError(
                f"{self.op}: the input or the incoming gradient was changed in place before backward_dw(), which "
                "reads them. Call backward_dw() first, or pass copies."
            )
        description = Description(self.op)
        linears = []
        for product, parts in zip(self.products, weights, strict=True):
            logs = product.describe_logs(description)
            if product.to_main_grad:
                linears.append(_specs.LinearBackward(None, *self._describe_main_grads(description, parts), None, logs))
                continue
            trained = [weight for weight in parts if weight.requires_grad]
            fresh = all(weight.grad is None for weight in trained)
            for weight in trained:
                if weight.grad is None:
                    weight.grad = torch.empty_like(weight) if fresh else torch.zeros_like(weight)
            grads = [
                description.add_optional("grad", weight.grad if weight.requires_grad else None) for weight in parts
            ]
            linears.append(_specs.LinearBackward(None, tuple(grads), fresh, None, logs))
        description.spec = _specs.BackwardPass((), tuple(linears))
        description.run_after(earlier, kept, description.gather())
