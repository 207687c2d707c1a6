"""How attention learns of positions: RoPE's angles, and T5's biases."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from narrowgauge import _arguments
from narrowgauge.jax.flax._attention_stage import Rotation
from narrowgauge.jax.flax._parameters import Axes, Initializer, parameter


def rotation(op: str, windows: Any, group_method: Any, size: int, length: int, starts: jax.Array | None) -> Rotation:
    """A pair of channels turns by a radian in a number of positions that rises geometrically through `windows`."""
    method = group_method.lower().strip().replace("-", "").replace("_", "") if isinstance(group_method, str) else None
    if method not in ("consecutive", "alternate"):
        _arguments.choose(op, "rotary_pos_emb_group_method", group_method, ("consecutive", "alternate"))
    if not isinstance(windows, tuple | list) or len(windows) != 2:
        raise ValueError(f"{op}: rotary_pos_emb_windows is {windows!r}. Pass the least and the greatest timescale.")
    if size % 2:
        raise ValueError(f"{op}: head_dim is {size}, but RoPE turns pairs of channels. Make it even.")
    least, most = (_arguments.number(op, f"rotary_pos_emb_windows[{i}]", windows[i], least=1e-30) for i in (0, 1))
    frequencies = (1 / (least * (most / least) ** (np.arange(0, size, 2) / size))).astype(np.float32)
    interleaved = method == "consecutive"
    paired = np.repeat(frequencies, 2) if interleaved else np.tile(frequencies, 2)
    return Rotation(jnp.arange(length, dtype=jnp.float32)[:, None, None, None] * paired, interleaved, starts)


class RelativePositionBiases(nn.Module):
    """T5's biases of attention's scores: `rel_embedding`, [heads, buckets], has one for each range of distances.

    Half of a direction's buckets hold one distance each, and the others grow geometrically to `max_distance`.
    """

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Initializer = nn.linear.default_embed_init
    embedding_axes: Axes = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        """[1, heads, q_seqlen, k_seqlen]. Unless `bidirectional`, later keys count as being at no distance."""
        op = "RelativePositionBiases"
        queries, keys = _arguments.count(op, "q_seqlen", q_seqlen), _arguments.count(op, "k_seqlen", k_seqlen)
        heads = _arguments.count(op, "num_attention_heads", self.num_attention_heads, least=1)
        period = queries + keys + 1
        buckets = self._buckets(np.arange(period) - queries, bidirectional)
        shape = heads, self.num_buckets
        diagonals = parameter(self, "rel_embedding", self.embedding_init, shape, self.embedding_axes, self.dtype)
        # Repeats of the diagonals' values, cut into rows that are one shorter, shift by one in each row. So the
        # gradient is a sum in a fixed order, where that of a gather would scatter every score.
        repeated = jnp.tile(diagonals[:, buckets], queries)[:, : queries * (period - 1)]
        return repeated.reshape(1, heads, queries, period - 1)[..., queries:]

    @nn.nowrap
    def _buckets(self, ahead: np.ndarray, bidirectional: bool) -> np.ndarray:
        """For keys that lie so far ahead of their query."""
        op, directions = "RelativePositionBiases", 2 if bidirectional else 1
        count = _arguments.count(op, "num_buckets", self.num_buckets, least=2 * directions) // directions
        exact = count // 2
        farthest = _arguments.count(op, "max_distance", self.max_distance, least=exact + 1)
        distance = np.abs(ahead) if bidirectional else np.maximum(-ahead, 0)
        # A distance that is just at a bucket's start must not round to the one before.
        steps = np.log(np.maximum(distance, exact) / exact) / np.log(farthest / exact) * (count - exact) + 1e-9
        buckets = np.where(distance < exact, distance, np.minimum(exact + steps.astype(np.int64), count - 1))
        return np.asarray(buckets + count * (ahead > 0) * bidirectional, np.int32)
