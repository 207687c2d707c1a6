"""Linear."""

from collections.abc import Iterator, MutableMapping
from typing import Any, Self

import torch

from narrowgauge.compat._missing import missing
from narrowgauge.torch import ops

from .basic import BasicLinear, Bias

__all__ = ["Linear"]
__getattr__ = missing(__name__)


class _PartsParameters(MutableMapping[str, Any]):
    """A view, so that a parameter which is replaced under either name is replaced under both."""

    def __init__(self, parts: torch.nn.ModuleList) -> None:
        self._owners = dict(zip(("weight", "bias"), parts, strict=False))

    def __getitem__(self, name: str) -> Any:
        return self._owners[name]._parameters[name]

    def __setitem__(self, name: str, parameter: Any) -> None:
        self._owners[name]._parameters[name] = parameter

    def __delitem__(self, name: str) -> None:
        delattr(self._owners[name], name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, owner in self._owners.items() if name in owner._parameters)

    def __len__(self) -> int:
        return len([*iter(self)])


class Linear(ops.Linear):
    """Its parameters are named `weight` and `bias`, but a state dict has them only under its parts' names."""

    _child_classes = BasicLinear, Bias

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        vars(self)["_parameters"] = _PartsParameters(self.basic_ops)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.basic_ops._apply(fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The parts save everything."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, [], *rest)  # The parts say what they miss.
