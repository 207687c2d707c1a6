"""Checks on an optimizer's state dict that need no optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._formats import OPTIMIZER_STATE

_SWITCHES = "bias_correction", "decoupled_weight_decay", "nesterov", "use_muon"
_PASS_A_STATE_DICT = "Pass what an optimizer's state_dict gave."


def step(op: str, stored: Any) -> int:
    """torch.optim keeps it as a float in a tensor."""
    is_scalar = isinstance(stored, torch.Tensor) and stored.numel() == 1 and not stored.is_meta
    count = stored.item() if is_scalar else stored
    return _arguments.count(op, "step", int(count) if isinstance(count, float) and count.is_integer() else count)


def check_type(op: str, saved: object) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{op}: state_dict is of type {type(saved).__name__}. {_PASS_A_STATE_DICT}")


def check_layout(op: str, saved: dict[str, Any]) -> None:
    """The version comes first, since a later one may have any layout. Other optimizers' state dicts have none."""
    OPTIMIZER_STATE.check(saved.get("version", OPTIMIZER_STATE.version), f"{op}: the state dict's version")

    def require(value: Any, kind: Any, name: str) -> None:
        if not isinstance(value, kind):
            raise ValueError(f"{op}: {name} in the state dict is {_arguments.show(value)[:80]}. {_PASS_A_STATE_DICT}")

    for key, kind in (("state", Mapping), ("param_groups", Sequence)):
        if key not in saved:
            raise ValueError(f"{op}: the state dict has no {key!r}. {_PASS_A_STATE_DICT}")
        require(saved[key], kind, repr(key))
    for number, group in enumerate(saved["param_groups"]):
        require(group, dict, f"group {number}")
        require(group.get("params"), Sequence, f"'params' of group {number}")
        for index in group["params"]:
            require(index, int | str | torch.Tensor, f"a parameter of group {number}")
            require(saved["state"].get(index, {}), Mapping, f"the state of parameter {index!r}")
        for name in _SWITCHES:
            if getattr(group.get(name), "shape", ()):
                require(group[name], bool, f"{name!r} of group {number}")
