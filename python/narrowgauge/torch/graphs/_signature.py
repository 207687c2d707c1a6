"""The arguments that a graph was captured with, and the checks on those that it is called with."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from narrowgauge import _arguments
from narrowgauge.torch._plans import plain

MICROBATCH = "is_first_microbatch"

_REMEDY = "or capture another graph"


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """For each of its named parameters, in order."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function may have none.
        return {}
    return {each.name: each.default for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


class Signature:
    """A sample's tensors are the graph's inputs. Its other values, at any depth, are frozen into the graph."""

    def __init__(self, op: str, defaults: Mapping[str, Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._op, self._count, self._defaults, names = op, len(args), defaults, list(defaults)
        self._keywords = [name for name in kwargs if name != MICROBATCH]
        self._unchecked = {MICROBATCH: kwargs[MICROBATCH]} if MICROBATCH in kwargs else {}
        self._labels = [*(names[i] if i < len(names) else f"args[{i}]" for i in range(len(args))), *self._keywords]
        values = [*args, *(kwargs[name] for name in self._keywords)]
        located, self._tree = _pytree.tree_flatten_with_path(values)
        self._names = [self._labels[path[0].idx] + _pytree.keystr(path[1:]) for path, _ in located]  # type: ignore[attr-defined]
        self._leaves = [_Expected(leaf) if isinstance(leaf, torch.Tensor) else leaf for _, leaf in located]
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, _Expected)]
        self.names = [name for name, leaf in zip(self._names, self._leaves, strict=True) if isinstance(leaf, _Expected)]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The sample's positional and keyword arguments, with these in place of its tensors."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, _Expected) else leaf for leaf in self._leaves]
        values = _pytree.tree_unflatten(leaves, self._tree)
        return values[: self._count], dict(zip(self._keywords, values[self._count :], strict=True)) | self._unchecked

    def read(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors of a call, if the graph can stand for it."""
        tensors = []
        for name, expected, given in zip(self._names, self._leaves, self._flatten(args, kwargs), strict=True):
            if type(expected) is _Expected:
                tensors.append(expected.check(self._op, name, plain(self._op, name, given)))
            elif given is not expected and not _equal(given, expected):
                raise ValueError(
                    f"{self._op}: {name} is {_arguments.show(given)}, but the graph was captured with {expected!r}. "
                    f"Pass that, {_REMEDY}. Only a tensor's values may change."
                )
        return tensors

    def check_apart(self, tensors: Sequence[torch.Tensor], changed: Sequence[int]) -> None:
        """The graph has a copy of each argument, so a change to one would not show in another."""
        for index in changed:
            for other, tensor in enumerate(tensors):
                if other != index and tensor.numel() and tensor.data_ptr() == tensors[index].data_ptr():
                    raise ValueError(
                        f"{self._op}: {self.names[index]} is changed in place, and shares its memory with "
                        f"{self.names[other]}. Pass a copy as one of them."
                    )

    def _flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        op = self._op
        if len(args) != self._count:
            raise TypeError(
                f"{op}: it has {len(args)} positional arguments, but was captured with {self._count}. "
                "Pass them as in sample_args."
            )
        for name, value in kwargs.items():
            if value is None or name == MICROBATCH or name in self._keywords:
                continue
            if name in self._labels or not _equal(value, self._defaults.get(name)):
                raise TypeError(
                    f"{op}: {name} is {_arguments.show(value)}, but the graph was captured without it. "
                    "Add it to sample_kwargs, or leave it out."
                )
        try:
            values = [*args, *[kwargs[name] for name in self._keywords]]
        except KeyError as error:
            raise TypeError(f"{op}: {error.args[0]} is missing, but sample_kwargs has it. Pass it.") from None
        leaves = []
        for label, tree, value in zip(self._labels, self._tree.children(), values, strict=True):
            if tree.is_leaf():
                leaves.append(value)
                continue
            parts, found = _pytree.tree_flatten(value)
            if found != tree:
                raise ValueError(
                    f"{op}: {label} is a {type(value).__name__} with {len(parts)} values, which is not laid out as the "
                    f"sample's {tree.num_leaves} are. Pass it as in the sample, {_REMEDY}."
                )
            leaves += parts
        return leaves


def _equal(given: Any, expected: Any) -> bool:
    """An object that may change, and so has no hash, must be the very one."""
    return isinstance(given, Hashable) and not isinstance(given, torch.Tensor) and bool(given == expected)


class _Expected:
    def __init__(self, sample: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = sample.shape, sample.dtype, sample.device
        self.requires_grad = sample.requires_grad

    def check(self, op: str, name: str, given: torch.Tensor) -> torch.Tensor:
        if given.shape != self.shape:
            raise ValueError(
                f"{op}: {name} has shape {list(given.shape)}, but the graph was captured with {list(self.shape)}. "
                f"Pad it to that, {_REMEDY}."
            )
        if given.dtype is not self.dtype or given.device != self.device:
            raise ValueError(
                f"{op}: {name} is {given.dtype} on {given.device}, but the graph was captured with {self.dtype} on "
                f"{self.device}. Convert it, {_REMEDY}."
            )
        if given.requires_grad and not self.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{op}: {name} requires a gradient, but its sample did not, so the graph computes none. "
                "Set requires_grad on the sample, or detach it."
            )
        return given
