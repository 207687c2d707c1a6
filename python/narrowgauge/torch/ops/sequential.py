"""Sequential."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch

from narrowgauge.torch.ops._fuser import Fuser

__all__ = ["Sequential"]


class Sequential(Fuser, torch.nn.Sequential):
    """A `torch.nn.Sequential` in which neighbouring fusible operations run as one native pass.

    It takes the input and then the operations' extra inputs. It returns the output, followed by their extra outputs if
    they have any. Other modules, and operations that have hooks, are called in between.
    """

    _op = "Sequential"

    def __init__(self, *args: torch.nn.Module | Mapping[str, torch.nn.Module]) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in named:
            if not isinstance(module, torch.nn.Module):
                raise TypeError(
                    f"Sequential: entry {name} is of type {type(module).__name__}. Pass modules one by one, or one "
                    "dictionary of them."
                )
            self.add_module(str(name), module)

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor) -> Any:
        return self._run_container(self, input, extra_inputs)

    def __getitem__(self, idx: slice | int) -> Any:
        """A slice numbers its modules from zero."""
        return Sequential(*list(self)[idx]) if isinstance(idx, slice) else super().__getitem__(idx)

    def __add__(self, other: Iterable[torch.nn.Module]) -> "Sequential":
        return Sequential(*self, *other)

    def __iadd__(self, other: Iterable[torch.nn.Module]) -> Self:
        return self.extend(list(other))

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other))
