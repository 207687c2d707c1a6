"""The base that makes, saves and loads an optimizer's state."""

import itertools
from typing import Any

import torch

from narrowgauge import _arguments, _formats
from narrowgauge._formats import OPTIMIZER_STATE
from narrowgauge.torch.optimizers import _saved, _states
from narrowgauge.torch.optimizers._rules import Method
from narrowgauge.torch.optimizers._states import MASTER, REMAINDER, SCALES, State

Group = dict[str, Any]


class StatefulOptimizer(torch.optim.Optimizer):
    """Subclasses define `_method`, and `_dtype_of` if a state is not FP32."""

    _op: str
    master_weights = False
    capturable = False

    def _method(self, group: Group) -> Method:
        raise NotImplementedError

    def _dtype_of(self, param: torch.Tensor, name: str) -> torch.dtype:
        return torch.float32

    def _state_names(self, param: torch.Tensor, group: Group) -> tuple[str, ...]:
        names = self._method(group)[0].states
        return (*names, MASTER) if self._has_master(param) else names

    def _has_master(self, param: torch.Tensor) -> bool:
        wanted = self.master_weights or _states.is_gathered_quantized(param)
        return _states.is_quantized(param) or (wanted and param.dtype != torch.float32)

    def _group_of(self, param: torch.Tensor) -> Group:
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return group
        raise ValueError(f"{self._op}: param is {_arguments.show(param)} that it does not hold. Pass one of its own.")

    def _state_of(self, param: torch.Tensor, group: Group) -> State:
        """With the entries that it lacked."""
        state: State = self.state[param]
        for name in self._state_names(param, group):
            if name not in state:
                entries = _states.zeros(param, name, self._dtype_of(param, name))
                if name == MASTER and entries[name].dtype != REMAINDER:
                    _states.write(self._op, entries, name, _states.initial_master(param))
                state.update(entries)
        return state

    def _settle(self, group: Group) -> None:
        """Checks a new or loaded group, and puts its rate and step where this optimizer keeps them."""
        _arguments.refuse(self._op, amsgrad=group.get("amsgrad"), maximize=group.get("maximize"))
        counts_steps = self._method(group)[0].method == "adam"
        if counts_steps:
            group["step"] = _saved.step(self._op, group.get("step", 0))
        device = group["params"][0].device if group["params"] else "cpu"
        if isinstance(lr := group["lr"], torch.Tensor) and (lr.numel() != 1 or lr.is_complex()):
            raise ValueError(f"{self._op}: lr is {_arguments.show(lr)}. Pass a number, or a tensor that holds one.")
        if self.capturable or isinstance(lr, torch.Tensor):
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)
        if self.capturable and counts_steps:
            group["step"] = torch.tensor([group["step"]], dtype=torch.int32, device=device)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._settle(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """With the options that are attributes, and without what a scheduler has wrapped `step` in."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "step"}
        return _formats.stamped(public)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_formats.unstamped(self, state))

    def _checked(self, owner: str, param: torch.Tensor, name: str, values: Any) -> torch.Tensor:
        shapes = param.shape, _states.local(param).shape
        if not isinstance(values, torch.Tensor) or values.shape not in shapes or values.is_meta:
            raise ValueError(
                f"{self._op}: the {name} of {owner} is {_arguments.show(values)}. "
                f"Pass values of the parameter's shape, {list(param.shape)}."
            )
        if _states.local(values).layout != torch.strided:
            raise ValueError(f"{self._op}: the {name} of {owner} has layout {values.layout}. Pass a dense tensor.")
        wants_remainders = self._dtype_of(param, name) == REMAINDER
        if values.dtype != REMAINDER if wants_remainders else not values.is_floating_point():
            raise ValueError(
                f"{self._op}: the {name} of {owner} has dtype {values.dtype}. Pass "
                f"{'int16 remainders' if wants_remainders else 'floating-point values'}, or build the optimizer with "
                "the store_param_remainders that it was saved with."
            )
        return values

    def state_dict(self) -> dict[str, Any]:
        """It has a "version", and holds the values of scaled states in FP32."""

        def unscale(_: Any, saved: dict[str, Any]) -> None:
            saved["version"] = OPTIMIZER_STATE.version
            saved["state"] = {
                index: {name: _states.read(self._op, state, name) for name in state if not name.endswith(SCALES)}
                for index, state in saved["state"].items()
            }

        with self.register_state_dict_post_hook(unscale, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes those of Transformer Engine and torch.optim. If it raises, nothing has changed."""
        _saved.check_type(self._op, state_dict)
        states: dict[torch.Tensor, State] = {}

        # PyTorch would round every state to its parameter's dtype, so it is shown none.
        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return {"state": {}, "param_groups": self._read_saved(saved, states)}

        def put_states(_: Any) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _read_saved(self, saved: dict[str, Any], states: dict[torch.Tensor, State]) -> list[Group]:
        """Fills `states`, and returns the groups."""
        op = self._op
        _saved.check_layout(op, saved)
        ours, theirs = ([len(g["params"]) for g in groups] for groups in (self.param_groups, saved["param_groups"]))
        if ours != theirs:
            raise ValueError(
                f"{op}: the state dict has groups of {theirs} parameters, and the optimizer of {ours}. "
                "Build it as it was built then."
            )
        groups = []
        numbers = itertools.count()
        for own, given in zip(self.param_groups, saved["param_groups"], strict=True):
            entries = [saved["state"].get(index, {}) for index in given["params"]]
            group = self.defaults | given | {"params": own["params"]}
            # torch.optim keeps the step with each parameter.
            if steps := [_saved.step(op, entry["step"]) for entry in entries if "step" in entry]:
                group["step"] = max(steps)
            self._settle(group)
            decoupled = self._method(group)[0].decoupled_decay
            if group["weight_decay"] and group.pop("decoupled_weight_decay", decoupled) != decoupled:
                raise ValueError(
                    f"{op}: the state dict has decoupled_weight_decay={not decoupled}. "
                    f"Load it into a FusedAdam with adam_w_mode={not decoupled}."
                )
            for param, entry, number in zip(own["params"], entries, numbers, strict=False):
                if entry:
                    states[param] = self._read_state(f"parameter {number}", param, group, entry)
            groups.append(group | {"params": given["params"]})
        return groups

    def _read_state(self, owner: str, param: torch.Tensor, group: Group, entry: State) -> State:
        state: State = {}
        for name in self._state_names(param, group):
            if name != MASTER or name in entry:  # A missing master is made from the parameter.
                state |= _states.zeros(param, name, self._dtype_of(param, name))
                _states.write(self._op, state, name, self._checked(owner, param, name, entry.get(name)))
        return state
