"""The keys and values that decoding keeps in the collection "cache"."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from narrowgauge import _specs
from narrowgauge.jax._operands import Operands, Role

COLLECTION = "cache"
_KEYS, _VALUES, _INDEX = "cached_key", "cached_value", "cache_index"


class Cache(NamedTuple):
    """A step of decoding. The pass appends to the cache where it lies."""

    held: tuple[jax.Array, ...]  # The keys and the values.
    keep: Callable[[Sequence[jax.Array]], None]  # Takes the two after the step.
    sequence_first: bool
    start: jax.Array  # How many tokens it holds before the step.
    batch: int
    tokens: int  # Those of the step, in each sequence.
    capacity: int

    def own_rows(self, scores: jax.Array) -> jax.Array:
        """Of a mask or a bias that has a row for every position."""
        if scores.ndim < 2 or scores.shape[-2] != self.capacity:
            return scores
        return jax.lax.dynamic_slice_in_dim(scores, self.start, self.tokens, scores.ndim - 2)

    def describe(self, call: Operands) -> _specs.CachedStep:
        axes = (1, 0, 2, 3) if self.sequence_first else None
        keys, values = (
            call.add(name, held, axes, Role.STATE) for name, held in zip((_KEYS, _VALUES), self.held, strict=True)
        )
        each = jnp.stack([jnp.int32(self.tokens), self.start + self.tokens])[:, None]
        sequences = jnp.arange(self.batch + 1, dtype=jnp.int32)
        lengths = call.add(_INDEX, jnp.concatenate([each * sequences, each * jnp.ones_like(sequences)]))
        return _specs.CachedStep(_specs.KvCache(keys, values, None), lengths, self.batch, self.tokens, True)

    def store(self, results: Sequence[jax.Array]) -> None:
        """From all that the call returned, which ends with its states."""
        self.keep(results[-2:])


def capacity_of(module: nn.Module, sequence_first: bool) -> int | None:
    """None if the module has no cache yet."""
    keys: jax.Array | None = module.get_variable(COLLECTION, _KEYS)
    return None if keys is None else int(keys.shape[0 if sequence_first else 1])


def step_of(
    module: nn.Module, x: Any, heads: tuple[int, int], sequence_first: bool, capacity: int | None
) -> Cache | None:
    """The first call makes an empty cache, as long as `capacity` or else `x`, and is no step."""
    op, time = type(module).__name__, 0 if sequence_first else 1
    if not module.is_mutable_collection(COLLECTION):
        raise ValueError(f"{op}: decode is True, but the cache cannot change. Pass mutable=['{COLLECTION}'] to apply.")
    batch, count, held = x.shape[1 - time], x.shape[time], capacity_of(module, sequence_first)
    length = held or capacity or count
    shape = (length, batch, *heads) if sequence_first else (batch, length, *heads)
    keys, values = (module.variable(COLLECTION, name, jnp.zeros, shape, x.dtype).value for name in (_KEYS, _VALUES))
    index = module.variable(COLLECTION, _INDEX, jnp.zeros, (), jnp.int32).value
    if held is None:
        return None
    if (keys.shape, keys.dtype) != (shape, x.dtype):
        raise ValueError(
            f"{op}: the input is {x.dtype} of shape {list(x.shape)}, but {_KEYS} is {keys.dtype} of shape "
            f"{list(keys.shape)}. Make the cache from an input of the same dtype and batch size."
        )
    if capacity not in (None, held):
        raise ValueError(
            f"{op}: max_decode_length is {capacity}, but the cache has room for {held}. Pass that, or None."
        )
    used = 0 if isinstance(index, jax.core.Tracer) else int(index)
    if used + count > held:
        raise ValueError(
            f"{op}: the length after the step is {used + count}, but the cache has room for {held}. Make it longer."
        )
    start = jnp.asarray(index, jnp.int32)

    def keep(arrays: Sequence[jax.Array]) -> None:
        for name, value in zip((_KEYS, _VALUES, _INDEX), (*arrays, start + count), strict=True):
            module.put_variable(COLLECTION, name, value)

    return Cache((keys, values), keep, sequence_first, start, batch, count, held)
