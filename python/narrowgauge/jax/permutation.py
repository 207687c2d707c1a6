"""Moves tokens to their experts, and back. All axes but the last count as tokens."""

import math
from typing import Any

import jax

from narrowgauge import _arguments
from narrowgauge._specs.routing import PermutePass, UnpermutePass
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import as_array

__all__ = ["sort_chunks_by_index", "token_combine", "token_dispatch"]


def _add_by_token(call: Call, name: str, value: Any) -> int:
    array = as_array(call.op, name, value)
    return call.add(name, array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim > 2 else array)


def token_dispatch(
    inp: jax.Array, routing_map: jax.Array, num_out_tokens: int, probs: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """The tokens of each expert in turn, each row's value of `probs`, and the `row_id_map` for `token_combine`.

    `routing_map` and `probs` are [..., experts]. The result has `num_out_tokens` rows: later routes are dropped, and
    rows to spare are zero.
    """
    call = Call("token_dispatch")
    spec = PermutePass(
        call.add("inp", inp),
        None,
        None if probs is None else _add_by_token(call, "probs", probs),
        "mask",
        _add_by_token(call, "routing_map", routing_map),
        None,
        _arguments.count(call.op, "num_out_tokens", num_out_tokens),
    )
    out, *permuted_probs, row_id_map = call(spec)
    return out, permuted_probs[0] if permuted_probs else None, row_id_map


def token_combine(inp: jax.Array, row_id_map: jax.Array, merging_probs: jax.Array | None = None) -> jax.Array:
    """The sum of each token's rows, weighted by `merging_probs` [..., experts], as [tokens, width]."""
    call = Call("token_combine")
    slots = call.add("inp", inp), call.add("row_id_map", row_id_map)
    weights = None if merging_probs is None else _add_by_token(call, "merging_probs", merging_probs)
    return call(UnpermutePass(*slots, weights, -1))[0]


def sort_chunks_by_index(
    inp: jax.Array, split_sizes: jax.Array, sorted_indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Cuts the tokens into chunks of `split_sizes`, and joins those in the order `sorted_indices`.

    The second result is the row that each token went to, with which `token_combine` undoes it.
    """
    call = Call("sort_chunks_by_index")
    x = call.add("inp", inp)
    slots = call.add("split_sizes", split_sizes), call.add("sorted_indices", sorted_indices)
    out, row_id_map = call(PermutePass(x, None, None, "chunks", *slots, -1))
    return out, row_id_map
