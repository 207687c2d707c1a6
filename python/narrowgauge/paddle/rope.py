"""Rotary position embeddings. Paddle's models pass cosines and sines, and the kernels take angles."""

from typing import Any

import paddle

from narrowgauge import _arguments, _specs
from narrowgauge.paddle._call import Call
from narrowgauge.paddle._plans import plain
from narrowgauge.paddle._settings import without_amp

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]

# A (cos, sin) pair of [1, positions, 1, channels] or [positions, channels].
Tables = tuple[paddle.Tensor, paddle.Tensor]

# Tables that were rounded to BF16 lie this close to the unit circle.
_TOLERANCE = 2**-6


class RotaryPositionEmbedding(paddle.nn.Layer):
    """Makes the tables that attention takes as `rotary_pos_emb`. The first `dim` channels of a head rotate."""

    def __init__(self, dim: int, max_position_embeddings: int, *, rotary_base: float = 10000.0) -> None:
        super().__init__()
        op = "RotaryPositionEmbedding"
        self.dim = _arguments.count(op, "dim", dim, least=2)
        if self.dim % 2:
            raise ValueError(f"{op}: dim is {dim}, but channels rotate in pairs. Pass an even number.")
        self.max_position_embeddings = _arguments.count(op, "max_position_embeddings", max_position_embeddings)
        self.rotary_base = _arguments.number(op, "rotary_base", rotary_base, least=1)

    def forward(self, max_seq_len: int) -> Tables:
        """FP32 cosines and sines, each [1, max_seq_len, 1, dim], on the current device.

        The layer has no buffer, so casting a model to 16 bits cannot put far positions radians off.
        """
        op = "RotaryPositionEmbedding"
        if _arguments.count(op, "max_seq_len", max_seq_len) > self.max_position_embeddings:
            raise ValueError(
                f"{op}: max_seq_len is {max_seq_len}, but max_position_embeddings is {self.max_position_embeddings}. "
                "Build it with a larger one."
            )
        with without_amp():
            exponents = paddle.arange(0, self.dim, 2, dtype=paddle.float32) / self.dim
            frequencies = paddle.pow(paddle.full_like(exponents, self.rotary_base), exponents).reciprocal()
            angles = (paddle.arange(max_seq_len, dtype=paddle.float32)[:, None] * frequencies).tile([1, 2])
            cos, sin = angles.cos()[None, :, None, :], angles.sin()[None, :, None, :]
        cos._made_from = angles, sin, (cos.inplace_version, sin.inplace_version)
        return cos, sin

    def extra_repr(self) -> str:
        return f"{self.dim}, max_position_embeddings={self.max_position_embeddings}"


def angles_of(op: str, tables: Any) -> paddle.Tensor:
    """FP32 [positions, channels]. Tables that are as `RotaryPositionEmbedding` left them cost nothing."""
    if not isinstance(tables, tuple | list) or len(tables) != 2:
        found = f"a sequence of {len(tables)}" if isinstance(tables, tuple | list) else _arguments.show(tables)
        raise ValueError(f"{op}: rotary_pos_emb is {found}. Pass a (cos, sin) pair.")
    cos, sin = plain(op, "rotary_pos_emb's cos", tables[0]), plain(op, "rotary_pos_emb's sin", tables[1])
    angles, own_sin, versions = getattr(cos, "_made_from", (None, None, None))
    if versions == (cos.inplace_version, sin.inplace_version) and own_sin is sin:
        return angles
    if cos.shape != sin.shape or not (cos.ndim == 2 or (cos.ndim == 4 and cos.shape[0] == cos.shape[2] == 1)):
        raise ValueError(
            f"{op}: rotary_pos_emb has shapes {list(cos.shape)} and {list(sin.shape)}. Pass two tables of "
            "[1, positions, 1, channels] or [positions, channels]."
        )
    with paddle.no_grad(), without_amp():
        shape = [cos.shape[cos.ndim // 4], cos.shape[-1]]
        cos, sin = (table.astype(paddle.float32).reshape(shape) for table in (cos, sin))
        angles, is_rotation = paddle.atan2(sin, cos), (cos * cos + sin * sin - 1).abs() <= _TOLERANCE
        if angles.place.is_gpu_place():  # It is not waited for.
            return paddle.where(is_rotation, angles, paddle.full_like(angles, float("nan")))
        if not is_rotation.all():
            raise ValueError(
                f"{op}: rotary_pos_emb has a cos and a sin whose squares do not sum to 1. Pass tables without a factor."
            )
        return angles


def rotate(op: str, name: str, heads: paddle.Tensor, angles: paddle.Tensor) -> paddle.Tensor:
    call = Call(op, name, heads)
    return call(_specs.RopePass(0, _specs.Rope(call.add("rotary_pos_emb", angles), None, False, False)))[0]


def apply_rotary_pos_emb(
    q: paddle.Tensor, k: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Rotates queries and keys of [batch, length, heads, size], in FP32. Channel `i` pairs with `i + channels / 2`."""
    op = "apply_rotary_pos_emb"
    angles = angles_of(op, (cos, sin))
    return rotate(op, "q", q, angles), rotate(op, "k", k, angles)


paddle.jit.marker.force_dynamic(RotaryPositionEmbedding)
paddle.jit.marker.force_dynamic(apply_rotary_pos_emb)
