"""Cuts attention among the devices of a context into parts, each of which is one call of the kernels.

In step `s`, a device's queries meet the keys of the device `s` places before it. Which parts a step has is the same on
every device, and is known while tracing. Where they lie follows on the device from its rank and the segments.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowgauge import _specs
from narrowgauge.jax.attention._sequences import Segments


class Order(enum.Enum):
    CONTIGUOUS = enum.auto()
    DUAL_CHUNKS = enum.auto()
    STRIPED = enum.auto()  # In stripes of one token.


class Piece(NamedTuple):
    """Rows from `first` on, whose positions in the whole row are `origin`, `origin + stride` and so on."""

    first: int
    rows: int
    origin: Any
    stride: int = 1

    @property
    def last(self) -> Any:
        return self.origin + (self.rows - 1) * self.stride


class Share(NamedTuple):
    """The tokens that each of `devices` has. Their positions rise."""

    order: Order
    devices: int
    rows: int

    def pieces(self, rank: Any) -> tuple[Piece, ...]:
        if self.order is Order.DUAL_CHUNKS:
            half = self.rows // 2
            return Piece(0, half, rank * half), Piece(half, half, (2 * self.devices - 1 - rank) * half)
        if self.order is Order.STRIPED:
            return (Piece(0, self.rows, rank, self.devices),)
        return (Piece(0, self.rows, rank * self.rows),)


class Part(NamedTuple):
    queries: range  # Of the pieces.
    keys: range
    window: _specs.Window  # In rows.
    # If the diagonal is shifted, a query's diagonal key comes so many positions before it.
    lag: int | None = None
    is_first: bool = False  # The parts that have this hold each real query once.


class Place(NamedTuple):
    queries: Segments
    keys: Segments
    shifts: jax.Array | None
    key_pieces: Sequence[Piece]
    most_queries: int

    def of_scores(self, scores: jax.Array) -> jax.Array:
        """From [batch, heads, the device's queries, all keys], of which any may be 1, to what the kernels index.

        They count from the start of each span, of which a row of the batch has one.
        """
        queries = self.queries.offsets + jnp.arange(self.most_queries)
        keys = _position(self.key_pieces, self.keys.offsets + jnp.arange(sum(each.rows for each in self.key_pieces)))
        first = jnp.zeros((1, 1), jnp.int32)
        rows, columns = (
            first if size == 1 else own for size, own in zip(scores.shape[2:], (queries, keys), strict=True)
        )
        batch, heads = map(jnp.arange, scores.shape[:2])
        indices = batch[:, None, None, None], heads[:, None, None], rows[:, None, :, None], columns[:, None, None]
        # What lies past a span's end is not read, and has a gradient of zero.
        return scores.at[indices].get(mode="fill", fill_value=0)


_ALL = _specs.Window(-1, -1, False)
_CAUSAL = _specs.Window(-1, 0, False)


class Geometry(NamedTuple):
    """A query sees the keys from `left` positions before its own to `right` after, and -1 is no bound.

    If either is one, queries and keys have the same segments. Gathered keys are the share of a single device.
    """

    queries: Share
    keys: Share
    left: int
    right: int

    @property
    def is_bounded(self) -> bool:
        return (self.left, self.right) != (-1, -1)

    def parts(self, step: int) -> tuple[Part, ...]:
        """cuDNN takes no shifted diagonal, so one is used only where cutting the spans cannot align a corner."""
        queries, keys = (range(len(share.pieces(0))) for share in (self.queries, self.keys))
        if not self.is_bounded:
            return (Part(queries, keys, _ALL, is_first=step == 0),)
        if self.queries.order is Order.STRIPED:
            return self._striped(step)
        if self.keys.devices == 1:
            window = _specs.Window(self.left, self.right, self.right == 0)
            return tuple(Part(queries[i : i + 1], keys, window, 0 if self.right else None, True) for i in queries)
        if (self.left, self.right) == (-1, 0):  # Of another device's keys, the queries that see any see the same.
            return (Part(queries, keys, _ALL if step else _CAUSAL, is_first=step == 0),)
        window = _specs.Window(self.left, self.right, False)
        return tuple(
            Part(queries[i : i + 1], keys[j : j + 1], window, None if (own := step == 0 and i == j) else 0, own)
            for i, j in itertools.product(queries, keys)
            if any(self._meet(rank, step, i, j) for rank in range(self.queries.devices))
        )

    def _striped(self, step: int) -> tuple[Part, ...]:
        """The keys lie `step` positions before the queries, give or take any multiple of the devices."""
        count = self.queries.devices
        lag = step if self.left == -1 or step <= self.left else step - count
        if 0 <= self.right < -lag:
            return ()
        left = -1 if self.left == -1 else (self.left - lag) // count
        right = -1 if self.right == -1 else (self.right + lag) // count
        is_aligned = step == 0 or self.right == 0
        return (Part(range(1), range(1), _specs.Window(left, right, False), None if is_aligned else lag, step == 0),)

    def _meet(self, rank: int, step: int, i: int, j: int) -> bool:
        queries, keys = self.queries.pieces(rank)[i], self.keys.pieces((rank - step) % self.keys.devices)[j]
        is_before = self.left >= 0 and keys.last < queries.origin - self.left
        return not (is_before or (self.right >= 0 and keys.origin > queries.last + self.right))

    def place(self, part: Part, rank: jax.Array, step: Any, segments: Sequence[Segments]) -> Place:
        """Under a window, the spans keep only the queries that see a key, and the keys that a query sees."""
        pieces = self.queries.pieces(rank), self.keys.pieces((rank - step) % self.keys.devices)
        queries, keys = (
            _Span.between([own[index] for index in taken], whole.offsets, whole.offsets + whole.lengths)
            for own, taken, whole in zip(pieces, (part.queries, part.keys), segments, strict=True)
        )
        if self.is_bounded:
            queries, keys = queries.near(keys, self.right, self.left), keys.near(queries, self.left, self.right)
        shifts = None
        if part.lag is not None:
            shifts = (queries.position(queries.first) - keys.position(keys.first) - part.lag) // keys.pieces[0].stride
        return Place(
            queries.segments(), keys.segments(), shifts, keys.pieces, sum(each.rows for each in queries.pieces)
        )


class _Span(NamedTuple):
    """For each segment, the rows from `first` up to `end` that it has in some neighbouring pieces."""

    pieces: Sequence[Piece]
    first: jax.Array
    end: jax.Array

    @staticmethod
    def between(pieces: Sequence[Piece], start: jax.Array, end: jax.Array) -> "_Span":
        return _Span(pieces, _row_at(pieces, start), _row_at(pieces, end))

    def position(self, row: jax.Array) -> jax.Array:
        return _position(self.pieces, row)

    def near(self, other: "_Span", before: int, after: int) -> "_Span":
        first, end = self.first, jnp.where(other.end > other.first, self.end, self.first)
        if before >= 0:
            first = jnp.maximum(first, _row_at(self.pieces, other.position(other.first) - before))
        if after >= 0:
            end = jnp.minimum(end, _row_at(self.pieces, other.position(other.end - 1) + after + 1))
        return self._replace(first=first, end=end)

    def segments(self) -> Segments:
        return Segments(self.first, jnp.maximum(self.end - self.first, 0))


def _position(pieces: Sequence[Piece], row: jax.Array) -> jax.Array:
    first, *others = pieces
    found: jax.Array = first.origin + (row - first.first) * first.stride
    for piece in others:
        found = jnp.where(row >= piece.first, piece.origin + (row - piece.first) * piece.stride, found)
    return found


def _row_at(pieces: Sequence[Piece], position: jax.Array) -> jax.Array:
    """The first row whose position is not less."""
    counts = [jnp.clip(-((piece.origin - position) // piece.stride), 0, piece.rows) for piece in pieces]
    return sum(counts[1:], counts[0]) + pieces[0].first
