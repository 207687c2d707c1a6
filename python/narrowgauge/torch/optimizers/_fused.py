"""The base whose step is one native pass for each device."""

import copy
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from narrowgauge._specs import optimizer as specs
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._data_parallel.layouts import is_dtensor, layouts_of
from narrowgauge.torch._pipeline import pipelines_of
from narrowgauge.torch._plans import Description, plain
from narrowgauge.torch.optimizers import _rules, _states
from narrowgauge.torch.optimizers._across_ranks import Direction, GradientNorm, ShardedClip, local_gradient
from narrowgauge.torch.optimizers._numbers import DeviceNumbers
from narrowgauge.torch.optimizers._stateful import Group, StatefulOptimizer
from narrowgauge.torch.optimizers._states import MASTER, REMAINDER


class _Member(NamedTuple):
    """A parameter that has a gradient."""

    name: str
    param: torch.Tensor
    row: int  # Its group's number.
    place: int  # Its gradient's, among all.


class StepDescription(Description):
    """One device's step. Its inputs are the gradients at `places`."""

    def __init__(self, op: str, members: Sequence[_Member]) -> None:
        super().__init__(op, [f"the gradient of {member.name}" for member in members])
        self.device = members[0].param.device
        self.places = [member.place for member in members]
        self.changed = [member.param for member in members]
        self.layouts = layouts_of(self.changed)
        self.sharded = any(is_dtensor(layout.param) or layout.split for layout in self.layouts)
        self.norm: GradientNorm | None = None  # If other ranks have parts of it.
        self.directions: list[Direction] = []  # Of Muon's sharded matrices.
        self.momenta: Description | None = None  # The pass that writes those.
        self.clips: list[ShardedClip] = []
        self.quantized: dict[torch.Tensor, _states.State] = {}  # To be written from their masters.


class FusedOptimizer(StatefulOptimizer):
    use_decoupled_grad = False
    set_grad_none: bool | None = None
    max_grad_norm: float | None = None
    # With `max_grad_norm`: the norm of the last step's gradients as they were in memory, on their device.
    grad_norm: torch.Tensor | None = None

    def __init__(self, params: Any, defaults: Group, max_grad_norm: float | None) -> None:
        self._forget()
        if max_grad_norm is not None:
            self.max_grad_norm = _rules.amount(self._op, "max_grad_norm", max_grad_norm)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def _forget(self) -> None:
        self._described_for: Any = None
        self._descriptions: list[StepDescription] = []
        self._numbers: dict[torch.device, DeviceNumbers] = {}
        # SGD starts a momentum buffer from the first gradient. These have not had one.
        self._unstarted: set[torch.Tensor] = set()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is None:
            set_to_none = self.set_grad_none is not False
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.decoupled_grad = None
                elif getattr(param, "decoupled_grad", None) is not None:
                    param.decoupled_grad.zero_()

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients, without waiting for the device."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        op = self._op
        attribute = "decoupled_grad" if self.use_decoupled_grad else "grad"
        limit = 0.0 if self.max_grad_norm is None else _rules.amount(op, "max_grad_norm", self.max_grad_norm)
        gradients: list[Any] = []
        rows, counted = [], []
        conditions = [self._conditions()]
        for group in self.param_groups:
            rule, numbers = self._method(group)
            params = group["params"]
            found = [getattr(param, attribute, None) for param in params]
            present = [gradient is not None for gradient in found]
            gradients += compress(found, present)
            step = group.get("step", 0)
            counts = rule.method == "adam" and not isinstance(step, torch.Tensor)
            rows.append(specs.StepNumbers(*numbers[:6], step + 1 if counts else 0, 1.0, limit))
            if counts and any(present):
                counted.append(group)
            conditions += [*map(id, params)], present, rule, id(group), counts, isinstance(group["lr"], torch.Tensor)
        if not gradients:
            return
        if (conditions, self._held_states()) != self._described_for:
            self._descriptions = self._describe(attribute)
            self._described_for = conditions, self._held_states()
        self._before_step()
        for description in self._descriptions:
            self._run(description, gradients, rows)
        for group in counted:
            group["step"] = group.get("step", 0) + 1
        if self._unstarted:
            self._unstarted -= {param for description in self._descriptions for param in description.changed}
            self._described_for = None
        self._after_step()

    def _held_states(self) -> Any:
        """Changes when a parameter's state is replaced, or gains or loses an entry."""
        states = self.state.values()
        return [*map(id, states)], [*map(len, states)]

    def _conditions(self) -> Any:
        """What the descriptions depend on, apart from the groups. GradScaler sets the last two for each step."""
        own = vars(self)
        return self.max_grad_norm is None, own.get("found_inf") is None, own.get("grad_scale") is None

    def _before_step(self) -> None:
        pass

    def _after_step(self) -> None:
        pass

    def _run(self, description: StepDescription, gradients: list[Any], rows: list[specs.StepNumbers]) -> None:
        op = self._op
        gradients = [gradients[place] for place in description.places]
        if description.sharded:
            gradients = [*map(local_gradient, gradients, [layout.param for layout in description.layouts])]
        self._numbers[description.device].set(op, rows)
        tensors = description.gather([plain(op, "a gradient", gradient) for gradient in gradients])
        if description.norm and self.grad_norm is not None:
            self.grad_norm.copy_(description.norm(tensors))
        if description.momenta:
            description.momenta.run(tensors)
            for direction in description.directions:
                direction.orthogonalize(op)
        description.run(tensors)
        for clip in description.clips:
            clip.run(op)
        torch.autograd.graph.increment_version(description.changed)
        for param, state in description.quantized.items():
            _states.local(param).quantize_(_states.local(_states.read(op, state, MASTER)))

    def _describe(self, attribute: str) -> list[StepDescription]:
        by_device: dict[torch.device, list[_Member]] = {}
        number = place = 0
        for row, group in enumerate(self.param_groups):
            for index, param in enumerate(group["params"]):
                if getattr(param, attribute, None) is not None:
                    name = group["param_names"][index] if "param_names" in group else f"parameter {number}"
                    by_device.setdefault(param.device, []).append(_Member(name, param, row, place))
                    place += 1
                number += 1
        descriptions = [self._describe_device(members) for members in by_device.values()]
        if self.max_grad_norm is not None and len(descriptions) > 1:
            raise NotImplementedError(
                f"{self._op}: max_grad_norm is {self.max_grad_norm}, but the parameters are on several devices. "
                "Leave it out, and call torch.nn.utils.clip_grad_norm_."
            )
        return descriptions

    def _describe_device(self, members: Sequence[_Member]) -> StepDescription:
        description = StepDescription(self._op, members)
        device, rows = description.device, len(self.param_groups)
        if device not in self._numbers or len(self._numbers[device].tensor) != rows:
            self._numbers[device] = DeviceNumbers(rows, device)
        parts: dict[tuple[int, bool], tuple[list[specs.Weights], list[specs.MatrixShard]]] = {}
        for slot, member in enumerate(members):
            weights = self._describe_weights(description, member, slot)
            listed, shards = parts.setdefault((member.row, member.param in self._unstarted), ([], []))
            iteration, layout = self._method(self.param_groups[member.row])[0].iteration, description.layouts[slot]
            if iteration and layout.groups:
                values = torch.zeros(_states.local(member.param).shape, dtype=torch.bfloat16, device=device)
                description.directions.append(Direction(values, layout, iteration))
                shards.append(specs.MatrixShard(weights, description.add("a direction", values), *layout.whole_shape))
            else:
                listed.append(weights)
        groups = []
        for (row, first_run), (listed, shards) in parts.items():
            group = self.param_groups[row]
            lr, step = (_add_if_tensor(description, group, name) for name in ("lr", "step"))
            rule = self._method(group)[0]
            groups.append(specs.Group(rule, tuple(listed), row, lr, step, step is not None, first_run, tuple(shards)))
        if self.max_grad_norm is not None:
            pipelines = pipelines_of(description.changed)
            if pipelines or any(layout.groups or layout.experts for layout in description.layouts):
                description.norm = GradientNorm(self._op, description.layouts, pipelines)
        if self.max_grad_norm is not None and (self.grad_norm is None or self.grad_norm.device != device):
            self.grad_norm = torch.zeros((), dtype=torch.float32, device=device)
        description.spec = specs.OptimizerStepPass(
            description.add("the numbers", self._numbers[device].tensor),
            tuple(groups),
            skip=_add_if_tensor(description, _Attributes(self), "found_inf"),
            loss_scale=_add_if_tensor(description, _Attributes(self), "grad_scale"),
            gradient_norm=None if self.max_grad_norm is None else description.add_optional("grad_norm", self.grad_norm),
            qk_clip=self._describe_qk_clip(description),
            knows_norm=description.norm is not None,
        )
        if description.directions:
            description.momenta = copy.copy(description)
            description.momenta.spec = description.spec._replace(only_momenta=True, qk_clip=None)
        return description

    def _describe_weights(self, description: StepDescription, member: _Member, gradient: int) -> specs.Weights:
        name, param, group = member.name, member.param, self.param_groups[member.row]
        if _states.is_quantized(param) and not hasattr(_states.local(param), "quantize_"):
            raise NotImplementedError(
                f"{self._op}: {name} is a view of a quantized tensor, whose scale depends on the rest of it. Pass the "
                "whole; or step a master weight of this part, and write it with cast_master_weights_to_fp8."
            )
        rule = self._method(group)[0]
        if rule.method == "sgd" and any(moment not in self.state[param] for moment in rule.states):
            self._unstarted.add(param)
        state = self._state_of(param, group)
        moments = (_states.describe(description, name, state, moment) for moment in rule.states)
        weights = specs.Weights(name, gradient, None, next(moments, None), next(moments, None))
        if _states.is_quantized(param):
            description.quantized[param] = state
        else:
            weights = weights._replace(parameter=_states.add_held(description, name, (param,), 0))
        if MASTER not in state:
            return weights
        master = _states.describe(description, name, state, MASTER)
        if state[MASTER].dtype == REMAINDER:
            return weights._replace(remainder=master.values)
        return weights._replace(master=master)

    def _describe_qk_clip(self, description: StepDescription) -> specs.QkClip | None:
        return None


class _Attributes:
    """An optimizer's attributes, without a cycle that would keep its states alive."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = weakref.proxy(optimizer)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def get(self, name: str) -> Any:
        return getattr(self._optimizer, name, None)


def _add_if_tensor(description: Description, holder: Any, name: str) -> int | None:
    return description.add_held(name, holder, name) if isinstance(holder.get(name), torch.Tensor) else None
