"""Cuts a container's modules into runs, each of which can be one native pass, and modules that have to be called."""

from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from narrowgauge import _native
from narrowgauge.torch._compiler import is_dynamo_compiling
from narrowgauge.torch._module import is_fusable

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class Piece(NamedTuple):
    members: tuple[Any, ...]  # A module that has to be called is alone.
    is_run: bool
    first_extra_input: int
    extra_inputs: int
    extra_outputs: int


def extra_inputs(module: Any) -> int:
    return module.num_extra_inputs if hasattr(type(module), "is_fused_op") else 0


def extra_outputs(module: Any) -> int:
    return module.num_extra_outputs if hasattr(type(module), "is_fused_op") else 0


def _may_stand_in_for(module: Any) -> bool:
    """Whether its work may be done without calling it: its class names the `forward` for which that holds."""
    kind = type(module)
    return getattr(kind, "_fusable_forward", None) is kind.forward and is_fusable(module, kind)


class Layout:
    """The pieces of a container, in which a fused operation's parts take its place."""

    def __init__(self, container: torch.nn.Module) -> None:
        self.pieces: list[Piece] = []
        self.extra_inputs = 0
        self._container = container._modules
        self._generation = -1 if is_dynamo_compiling() else _native.generation
        self._contents: list[tuple[dict[str, Any], tuple[Any, ...]]] = []
        self._hooks: list[Any] = []
        self._run: list[Any] = []
        self._visit(container)
        self._end_run()
        if torch_module._has_any_global_hook() or any(self._hooks):
            self._generation = -1  # Nothing tells when a hook is removed.

    def is_current(self, container: torch.nn.Module) -> bool:
        if self._generation != _native.generation or self._container is not container._modules:
            return False
        if any(self._hooks) or torch_module._has_any_global_hook():
            return False
        return all(tuple(modules.values()) == were for modules, were in self._contents)

    def _visit(self, container: torch.nn.Module) -> None:
        modules: tuple[Any, ...] = tuple(container._modules.values())
        self._contents.append((container._modules, modules))
        for module in modules:
            if hasattr(type(module), "_fusable_forward"):
                self._hooks += [getattr(module, name) for name in _HOOKS]
            if not _may_stand_in_for(module):
                self._end_run()
                self._add((module,), False)
            elif getattr(module, "is_fused_op", False):
                self._visit(module.basic_ops)
            else:
                self._run.append(module)
                if extra_inputs(module) and module.in_place:
                    self._end_run()

    def _end_run(self) -> None:
        if self._run:
            self._add(tuple(self._run), True)
            self._run = []

    def _add(self, members: tuple[Any, ...], is_run: bool) -> None:
        inputs = sum([extra_inputs(member) for member in members])
        outputs = sum([extra_outputs(member) for member in members])
        self.pieces.append(Piece(members, is_run, self.extra_inputs, inputs, outputs))
        self.extra_inputs += inputs
