"""`checkpoint`: PyTorch's, with what Transformer Engine adds to it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils import checkpoint as torch_checkpoint

from narrowgauge import _arguments
from narrowgauge.torch import _autocast, _ranks, _rng
from narrowgauge.torch._compiler import run_eagerly
from narrowgauge.torch._shared_saving import SharedSaving

_OP = "checkpoint"

Contexts = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    tp_group: Any = None,
    get_rng_state_tracker: _rng.GetTracker | None = None,
    context_fn: Contexts | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns `function(*args, **kwargs)`, keeps only the arguments, and calls it again in backward.

    The second call has the first one's `autocast`, scales and random streams, those of `get_rng_state_tracker()`
    among them. `context_fn` returns a context for each of the two. `determinism_check` and `debug` are those of
    `torch.utils.checkpoint`, and need `use_reentrant=False`. With `distribute_saved_activations`, the first tensor must
    be the same on all ranks of `tp_group`, and each keeps only a part of it.
    """
    if not callable(function):
        raise TypeError(f"{_OP}: function is {_arguments.show(function)}. Pass a module or a function.")
    _rng.check_tracker(_OP, get_rng_state_tracker)
    _arguments.functions(_OP, context_fn=context_fn)
    _arguments.choose(_OP, "determinism_check", determinism_check, ("default", "none"))
    # The group is looked up again below, since PyTorch 2.12 cannot carry the default one over a graph break.
    distributes = distribute_saved_activations and _sharing_group(tp_group) is not None
    if use_reentrant and debug:
        raise ValueError(f"{_OP}: debug is True, but so is use_reentrant. Pass use_reentrant=False.")
    options: dict[str, Any] = {"use_reentrant": False, "determinism_check": determinism_check, "debug": debug}
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and not distributes:  # It traces the function once, and repeats the operators that it finds.
        if context_fn is not None:
            options["context_fn"] = context_fn
        return torch_checkpoint.checkpoint(lambda *args: function(*args, **kwargs), *args, **options)

    def eagerly() -> Any:
        region = _Region(function, args, kwargs, context_fn or torch_checkpoint.noop_context_fn, get_rng_state_tracker)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        saving = SharedSaving(tensors[0], _sharing_group(tp_group)) if distributes and tensors else None
        with saving or contextlib.nullcontext():
            # A reentrant node with no such input would never run, and the parameters would get no gradient.
            if use_reentrant and any(tensor.requires_grad for tensor in tensors):
                return region.unflatten(torch_checkpoint.checkpoint(region.flattened, *tensors, use_reentrant=True))
            return _not_reentrantly(region, tensors, options)

    # A graph chooses for itself what it saves.
    return run_eagerly(eagerly, {}, f"{_OP}: distribute_saved_activations is True") if is_compiling else eagerly()


def _sharing_group(tp_group: Any) -> Any:
    """None if it has no other rank."""
    group = _ranks.group_or_world(_OP, "tp_group", tp_group)
    return group if group is not None and group.size() >= _ranks.LEAST_RANKS else None


def _not_reentrantly(region: "_Region", tensors: list[torch.Tensor], options: dict[str, Any]) -> Any:
    """If the first run raised through it, PyTorch's would keep its hooks on for as long as the exception lives."""
    errors: list[BaseException] = []

    def run(*tensors: torch.Tensor) -> Any:
        if region.has_run():
            return region(*tensors)
        try:
            return region(*tensors)
        except BaseException as error:
            errors.append(error)

    result = torch_checkpoint.checkpoint(run, *tensors, **options)
    if errors:
        raise errors.pop()
    return result


def _refuse_hidden_tensors(result: Any) -> None:
    """A reentrant node would return them without a gradient, and whatever they depend on would not be trained."""
    if not dataclasses.is_dataclass(result):
        return
    for field in dataclasses.fields(result):
        for leaf in pytree.tree_leaves(getattr(result, field.name, None)):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                raise TypeError(
                    f"{_OP}: function returns a {type(result).__name__}, whose {field.name} a reentrant checkpoint "
                    "cannot differentiate. Return a tuple or a dict, or pass use_reentrant=False."
                )


class _Region:
    """The function, as one of its tensors alone: autograd sees none that is a keyword or lies in a container."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context_fn: Contexts,
        get_tracker: _rng.GetTracker | None,
    ) -> None:
        self._function, self._get_tracker = function, get_tracker
        # The first run gets the caller's own containers, which it may change. Later ones get copies.
        self._given: tuple[tuple[Any, ...], dict[str, Any]] | None = args, kwargs
        leaves, self._structure = pytree.tree_flatten(self._given)
        self._leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._context_fn = context_fn
        self._second_context: AbstractContextManager[Any] | None = None
        self._mode = _autocast.current.mode
        self._streams = _rng.Snapshot(get_tracker()) if get_tracker else None

    def __call__(self, *tensors: torch.Tensor) -> Any:
        if self._given is not None:
            (args, kwargs), self._given = self._given, None
            context, self._second_context = self._context_fn()
            with context:
                return self._function(*args, **kwargs)
        leaves = list(self._leaves)
        for index, tensor in zip(self._places, tensors, strict=True):
            leaves[index] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with self._as_before():
            return self._function(*args, **kwargs)

    def has_run(self) -> bool:
        return self._given is None

    def flattened(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        results, self._result_structure = pytree.tree_flatten(self(*tensors))
        for result in results:
            _refuse_hidden_tensors(result)
        return tuple(results)

    def unflatten(self, results: tuple[Any, ...]) -> Any:
        return pytree.tree_unflatten(results, self._result_structure)

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        # A context may be good for one use, and a retained graph runs this more often.
        context, self._second_context = self._second_context or self._context_fn()[1], None
        with contextlib.ExitStack() as stack:
            if self._get_tracker and self._streams:
                stack.callback(_rng.Snapshot(self._get_tracker()).restore)
                self._streams.restore()
            stack.callback(setattr, _autocast.current, "mode", _autocast.current.mode)
            _autocast.current.mode = self._mode
            with context:
                yield
