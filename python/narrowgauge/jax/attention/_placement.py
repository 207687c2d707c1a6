"""How what describes attention's scores follows its batch and its heads over a mesh."""

from typing import Any

import jax

from narrowgauge.jax._mesh import MeshAxes, Placed
from narrowgauge.jax.attention._sequences import SequenceDescriptor


def placed_scores(array: Any, batch: MeshAxes, heads: MeshAxes, queries: MeshAxes = ()) -> Any:
    """Of an array that broadcasts to [batch, heads, queries, keys]. Anything else is left for the pass to judge."""
    if not 0 < getattr(array, "ndim", 0) <= 4:
        return array
    split = (batch, heads, queries, ())[-array.ndim :]
    return Placed(array, tuple(() if size == 1 else axes for size, axes in zip(array.shape, split, strict=True)))


def placed_sequences(given: Any, batch: MeshAxes, context: MeshAxes = ()) -> Any:
    """Of a `SequenceDescriptor`, or a mask in its place. Ids and positions lie as their tokens do."""
    if not isinstance(given, SequenceDescriptor):
        return placed_scores(given, batch, ())
    split = (batch, context) if given.segment_ids is not None else (batch,)
    return jax.tree.map(lambda array: Placed(array, split), given)
