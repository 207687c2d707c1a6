"""The generators that graphs draw from. A replay takes the numbers that an eager pass would."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from narrowgauge.torch import _rng
from narrowgauge.torch.graphs._schedule import OP

_DRAWS_KEYS = torch.ops.aten.randint.default


def tracked_generators(modules: Iterable[torch.nn.Module], device: torch.device) -> list[torch.Generator]:
    """The streams of the modules' trackers, and of the latest one."""
    getters = {getattr(module, "get_rng_state_tracker", None) for module in modules}
    tables = [_rng.get_all_rng_states(), *(getattr(get(), "states_", {}) for get in getters if get)]
    found = {id(each): each for table in tables for each in table.values() if isinstance(each, torch.Generator)}
    return [
        each for each in found.values() if each.device.type == device.type and each.device.index in (None, device.index)
    ]


@contextlib.contextmanager
def preserved(generators: list[torch.Generator], device: torch.device) -> Iterator[None]:
    """Puts these and the default ones back."""
    states = [generator.get_state() for generator in generators]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class RefusingRedraws(TorchDispatchMode):
    """Watches a backward pass for a checkpoint that repeats one of PyTorch's random operators.

    A checkpoint rewinds the generator for that, but a graph can rewind only to its own start, and the first draw was in
    the forward graph. Our own passes keep their keys.
    """

    supports_higher_order_operators = True

    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name = name

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or else a compiled module would be recomputed uncompiled.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and torch.is_grad_enabled():
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            is_attention = any(each.name == "dropout_p" for each in func._schema.arguments)
            if given.get("dropout_p") if is_attention else func is not _DRAWS_KEYS:
                raise NotImplementedError(
                    f"{OP}: a checkpoint in {self._name} recomputes {func}, which a backward graph cannot give the "
                    "forward graph's random numbers. Move it out of the checkpoint, or use our modules' own dropout."
                )
        return func(*args, **kwargs)
