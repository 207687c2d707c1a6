"""The `autocast` context."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax

from narrowgauge._modes import checked_recipe
from narrowgauge.jax.sharding import MeshResource, global_shard_guard
from narrowgauge.recipe import DelayedScaling, Recipe

NVTE_FP8_COLLECTION_NAME = "fp8_metas"

# It is part of the key of JAX's caches, so no function that was traced under one recipe runs under another.
_recipe = jax.make_user_context(None)


def current_recipe() -> Recipe | None:
    """That of the innermost `autocast`, if it is enabled."""
    recipe: Recipe | None = _recipe.value
    return recipe


@contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Sets the recipe of the modules, and of the quantizer sets, that this thread traces inside it.

    The default recipe is `DelayedScaling()`. Without `mesh_resource`, the present one stays.
    """
    if isinstance(enabled, Recipe):
        raise TypeError("autocast: enabled is a recipe. Pass it by name, as recipe=, with enabled=True.")
    recipe = checked_recipe("autocast", "recipe", DelayedScaling() if recipe is None else recipe)
    if not isinstance(mesh_resource, MeshResource | None):
        raise TypeError(f"autocast: mesh_resource is {mesh_resource!r}. Pass a MeshResource.")
    with _recipe(recipe if enabled else None), global_shard_guard(mesh_resource) if mesh_resource else nullcontext():
        yield


def fp8_autocast(
    enabled: bool = False, fp8_recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> AbstractContextManager[None]:
    """The older name of `autocast`."""
    warnings.warn("fp8_autocast is deprecated. Use autocast(enabled, recipe).", DeprecationWarning, stacklevel=2)
    return autocast(enabled, fp8_recipe, mesh_resource)


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """`original`, in its own type, with the collections of `new` in place of its own."""
    for name, value in (("new", new), ("original", original)):
        if not isinstance(value, Mapping):
            raise TypeError(f"update_collections: {name} is of type {type(value).__name__}. Pass a dict or FrozenDict.")
    rebuild: Any = type(original)
    return rebuild({**original, **new})
