"""Rotary position embeddings."""

import jax

from narrowgauge import _attention, _specs
from narrowgauge.jax._call import Call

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
    call = Call("apply_rotary_pos_emb")
    slot = call.add("t", t)
    positions = _attention.describe_positions(call, t, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    angles = call.add_constant("freqs", freqs)
    return call(
        _specs.RopePass(slot, _specs.Rope(angles, None, bool(interleaved), tensor_format == "sbhd", positions))
    )[0]
