"""How a graph refers to the modules and objects of this process."""

import weakref
from typing import Any

import torch

from narrowgauge._specs.outline import Local

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_objects: list[Any] = []


def make_handle(module: torch.nn.Module) -> torch.Tensor:
    """A tensor is an input of a graph and not a constant in it, so all modules of one kind share their graphs."""
    _modules[id(module)] = module
    with torch.inference_mode(False):
        return torch.tensor([id(module)], dtype=torch.int64, device="cpu")


def module_of(handle: torch.Tensor) -> Any:
    return _modules[int(handle)]


def refer_to(value: Any) -> Local:
    if not any(known is value for known in _objects):
        _objects.append(value)
    return Local(next(position for position, known in enumerate(_objects) if known is value))


def object_of(reference: Local) -> Any:
    return _objects[reference.position]
