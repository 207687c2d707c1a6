"""Causal attention in plain jax.numpy."""

import jax
import jax.numpy as jnp
import numpy as np


def causal_attention(query, key, value, sinks=None, *, ids=None, left=None, scale=1.0):
    """Within each segment of `ids`, and over `left` earlier tokens. Padding, whose id is 0, gets zeros."""
    at = np.arange(query.shape[1])
    ids = np.ones(query.shape[:2], int) if ids is None else ids
    behind = at[:, None] - at
    seen = (behind >= 0) & (behind <= (len(at) if left is None else left)) & (ids[:, :, None] == ids[:, None])
    key, value = (jnp.repeat(each, query.shape[2] // each.shape[2], 2) for each in (key, value))
    scores = jnp.where(seen[:, None], scale * jnp.einsum("bqhd,bkhd->bhqk", query, key), -jnp.inf)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks, (*scores.shape[:3], 1))], -1)
    weights = jax.nn.softmax(scores)[..., : len(at)]
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value) * (ids != 0)[..., None, None]
