"""Rotary position embeddings."""

from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _attention, _specs
from narrowgauge.jax import _mesh, sharding
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import as_array

__all__ = ["apply_rotary_pos_emb"]


def apply_rotary_pos_emb(
    t: jax.Array,
    freqs: jax.Array,
    tensor_format: str = "sbhd",
    start_positions: jax.Array | None = None,
    interleaved: bool = False,
    *,
    cu_seqlens: jax.Array | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> jax.Array:
    """Rotates the heads of `t` by the FP32 angles `freqs`, [positions, 1, 1, channels], which have no gradient.

    `interleaved` pairs neighbouring channels, and not those of the two halves. `start_positions` shifts each sequence.
    With "thd", positions restart at each of `cu_seqlens`. With `cp_size` ranks, `t` holds chunk `cp_rank` of the
    `2 * cp_size` of each sequence, and its mirror image.
    """
    op, is_sequence_first = "apply_rotary_pos_emb", tensor_format == "sbhd"

    def rotate(t: jax.Array, freqs: jax.Array, starts: jax.Array | None, cu_seqlens: jax.Array | None) -> jax.Array:
        call = Call(op)
        slot = call.add("t", t)
        positions = _attention.describe_positions(call, t, tensor_format, starts, cu_seqlens, cp_size, cp_rank)
        angles = call.add_constant("freqs", freqs)
        return call(_specs.RopePass(slot, _specs.Rope(angles, None, bool(interleaved), is_sequence_first, positions)))[
            0
        ]

    t = as_array(op, "t", t)
    if (mesh := _mesh.Mesh.of(op, t)) is None or t.ndim != (3 if tensor_format == "thd" else 4):
        return rotate(t, freqs, start_positions, cu_seqlens)
    usual = _mesh.usual_tokens(t.ndim, is_sequence_first, (sharding.HEAD_AXES, None))
    *tokens, heads, _ = mesh.split(t, None, usual)
    time, batch = ((), ()) if t.ndim == 3 else tokens if is_sequence_first else tokens[::-1]
    time = time if cp_size == 1 else ()
    split = ((), heads) if t.ndim == 3 else (time, batch, heads) if is_sequence_first else (batch, time, heads)

    def on_a_device(t: jax.Array, freqs: jax.Array, starts: Any, cu_seqlens: Any) -> list[jax.Array]:
        if time:
            length, sequences = t.shape[:2] if is_sequence_first else t.shape[1::-1]
            starts = jnp.full(sequences, jax.lax.axis_index(time) * length) + (0 if starts is None else starts)
        return [rotate(t, freqs, starts, cu_seqlens)]

    starts = (
        None if start_positions is None else _mesh.Placed(as_array(op, "start_positions", start_positions), (batch,))
    )
    return mesh.run(on_a_device, (_mesh.Placed(t, split), freqs, starts, cu_seqlens), [split])[0]
