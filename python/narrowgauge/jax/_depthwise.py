"""Shares out a depthwise function's batch and channels, which needs no collective but for the filters' gradients."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax

from narrowgauge.jax import _mesh, sharding
from narrowgauge.jax._mesh import Mesh, Placed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A letter for each of an array's last axes: "b" is the batch, "c" the channels or their groups, "t" three for each
# channel, and "." any other. A function chooses them from the call's arguments.
Layout = str | Callable[[Mapping[str, Any]], str]


def sharded(result: Layout, **layouts: Layout) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """The first of `layouts` decides. A state that follows the result is [batch, channels, ...]."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (mesh := Mesh.of(function.__name__, args, kwargs)) is None:
                return function(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            of_result, *others = (each(given) if callable(each) else each for each in (result, *layouts.values()))
            found: Result = _run(mesh, function, given, of_result, dict(zip(layouts, others, strict=True)))
            return found

        return wrapper

    return decorate


def _lettered(array: Any, layout: str) -> list[tuple[str, int]]:
    shape = getattr(array, "shape", ())
    return list(zip(layout.rjust(len(shape), ".")[max(len(layout) - len(shape), 0) :], shape, strict=True))


def _run(mesh: Mesh, function: Any, given: dict[str, Any], of_result: str, layouts: Mapping[str, str]) -> Any:
    name, layout = next(iter(layouts.items()))
    if not hasattr(first := given[name], "shape"):
        return function(**given)
    letters = [letter for letter, _ in _lettered(first, layout)]
    logical = {"b": sharding.BATCH_AXES, "c": sharding.HIDDEN_TP_AXES, "t": sharding.HIDDEN_TP_AXES}
    usual = mesh.named(first.shape, [logical.get(letter) for letter in letters])
    axes = dict(zip(letters, mesh.split(first, None, usual), strict=True))

    # A device has whole groups, unless there is only one.
    counts = [
        size // 3 if letter == "t" else size
        for name, layout in layouts.items()
        for leaf in jax.tree.leaves(given.get(name))
        for letter, size in _lettered(leaf, layout)
        if letter in "ct" and size > 1
    ]
    (channels,) = mesh.fit([math.gcd(*counts)], (axes.get("c") or axes.get("t", ()),))
    splits = {"b": axes.get("b", ()), "c": channels, "t": channels, ".": ()}

    def placed(layout: str, leaf: Any) -> Any:
        split: _mesh.Split = tuple(splits[letter] if size > 1 else () for letter, size in _lettered(leaf, layout))
        return Placed(leaf, split) if split else leaf

    def on_a_device(own: dict[str, Any]) -> list[Any]:
        found = function(**own)
        return [found[0], found[1:]] if isinstance(found, tuple) else [found, ()]

    arguments = {
        name: jax.tree.map(functools.partial(placed, layouts.get(name, "")), each) for name, each in given.items()
    }
    results = tuple(splits[letter] for letter in of_result), (splits["b"], channels)
    y, states = mesh.run(on_a_device, [arguments], results)
    return (y, *states) if states else y
