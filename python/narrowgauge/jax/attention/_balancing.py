"""The orders in which context parallelism deals out a sequence's tokens, so that a causal mask loads devices alike."""

import enum
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from narrowgauge import _arguments
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.attention._options import chosen


class ReorderStrategy(enum.Enum):
    DualChunkSwap = 0  # Of twice as many chunks as devices, each has one and its mirror image.
    Striped = 1  # Stripes go to the devices in turn.


def _reordered(op: str, given: Any, strategy: Any, cp_size: Any, seq_dim: Any, stripe: Any, back: bool) -> jax.Array:
    tensor, count = as_array(op, "tensor", given), _arguments.count(op, "cp_size", cp_size, least=1)
    is_striped = chosen(op, "strategy", strategy, ReorderStrategy) is ReorderStrategy.Striped
    _arguments.choose(op, "seq_dim", seq_dim, range(-tensor.ndim, tensor.ndim))
    if not is_striped and stripe is not None:
        raise ValueError(f"{op}: stripe_size is {stripe!r}, but DualChunkSwap has no stripes. Pass None, or Striped.")
    size = _arguments.count(op, "stripe_size", 1 if stripe is None else stripe, least=1) if is_striped else 2
    axis = seq_dim % tensor.ndim
    before, (length, *after) = tensor.shape[:axis], tensor.shape[axis:]
    if count == 1:
        return tensor
    if length % (count * size):
        raise ValueError(
            f"{op}: tensor has length {length} along seq_dim {seq_dim}. Pad it to a multiple of {count * size}: "
            f"cp_size times {'stripe_size' if is_striped else 2}."
        )
    each = length // (count * size)
    if is_striped:
        stripes = tensor.reshape(*before, *((count, each) if back else (each, count)), size, *after)
        return stripes.swapaxes(axis, axis + 1).reshape(tensor.shape)
    order = np.stack([np.arange(count), 2 * count - 1 - np.arange(count)], 1).ravel()
    chunks = jnp.split(tensor, 2 * count, axis)
    return jnp.concatenate([chunks[index] for index in (np.argsort(order) if back else order)], axis)


def reorder_causal_load_balancing(
    tensor: jax.Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> jax.Array:
    """Reorders axis `seq_dim` so that its `cp_size` equal parts are the devices' shares. Stripes are of 1 by default.

    For two devices, `DualChunkSwap` turns the chunks 0 1 2 3 into 0 3 1 2, and `Striped` such stripes into 0 2 1 3.
    """
    return _reordered("reorder_causal_load_balancing", tensor, strategy, cp_size, seq_dim, stripe_size, False)


def inverse_reorder_causal_load_balancing(
    tensor: jax.Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> jax.Array:
    """Undoes `reorder_causal_load_balancing` with the same arguments."""
    return _reordered("inverse_reorder_causal_load_balancing", tensor, strategy, cp_size, seq_dim, stripe_size, True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def restripe(x: jax.Array, axis: Hashable, size: int, back: bool = False) -> jax.Array:
    """Inside `shard_map`: from a share of [batch, length, ...] in stripes of `size` to one in stripes of 1, or `back`.

    Either way a device has `size` tokens of each round of stripes, and `width` at most come from any one device.
    """
    count, rank = jax.lax.axis_size(axis), jax.lax.axis_index(axis)
    width, peers, rows = -(-size // count), jnp.arange(count)[:, None], jnp.arange(size)
    wide, narrow = (peers, rank) if back else (rank, peers)
    # Of the stripe on the device `wide`, the tokens that are on `narrow` in stripes of 1. The last may be a filler.
    sent = jnp.minimum((narrow - wide * size) % count + count * jnp.arange(width), size - 1)
    if back:
        sent, received = (wide * size + sent) // count, (rank * size + rows) % count * width + rows // count
    else:
        stripe, token = jnp.divmod(rows * count + rank, size)
        received = stripe * width + token // count
    rounds = x.reshape(len(x), x.shape[1] // size, size, *x.shape[2:])
    exchanged = jax.lax.all_to_all(jnp.take(rounds, sent.ravel(), 2, mode="clip"), axis, 2, 2, tiled=True)
    return jnp.take(exchanged, received, 2, mode="clip").reshape(x.shape)


restripe.defvjp(
    lambda x, axis, size, back: (restripe(x, axis, size, back), None),
    lambda axis, size, back, _, gradient: (restripe(gradient, axis, size, not back),),
)
