"""Says which tokens are real, and which belong together. The lengths stay on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from narrowgauge import _arguments, _specs
from narrowgauge.jax import _mesh
from narrowgauge.jax._operands import Operands, as_array

_NAME = "sequence_descriptor"

# The queries' array, and the keys' unless they have the same.
Pair = tuple[jax.Array, jax.Array | None]


def _pair(name: str, value: Any) -> Pair:
    op = "SequenceDescriptor"
    if not isinstance(value, tuple | list):
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{op}: {name} has {len(value)} items. Pass one array, or the queries' and the keys'.")
    queries, keys = (as_array(op, name, each) for each in value)
    if not all(jnp.issubdtype(each.dtype, jnp.integer) or each.dtype == bool for each in (queries, keys)):
        raise ValueError(f"{op}: {name} has dtypes {queries.dtype} and {keys.dtype}. Pass integers.")
    return queries.astype(jnp.int32), None if value[0] is value[1] else keys.astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceDescriptor:
    """A pytree. Each constructor takes one array for self-attention, or a pair for the queries and the keys."""

    seqlens: Pair | None = None
    seq_offsets: Pair | None = None
    segment_ids: Pair | None = None
    segment_pos: Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> Self:
        """[batch], with padding on the right. Packed sequences have [batch, segments], and no gaps."""
        return cls(seqlens=_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> Self:
        """For packed sequences: [batch, segments], and rising offsets with as many columns or one more.

        A segment that is not used has a length or an offset of -1.
        """
        return cls(seqlens=_pair("seqlens", seqlens), seq_offsets=_pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None) -> Self:
        """[batch, length]. A segment is a run of one id, 0 is padding, and positions rise by 1 within a segment."""
        positions = None if segment_pos is None else _pair("segment_pos", segment_pos)
        return cls(segment_ids=_pair("segment_ids", segment_ids), segment_pos=positions)


class Segments(NamedTuple):
    """Both are [batch, segments]."""

    offsets: jax.Array
    lengths: jax.Array


def require(holds: jax.Array, message: str) -> None:
    """Values cannot raise in a compiled program, unless it runs under `checkify`."""
    if isinstance(holds, jax.core.Tracer):
        checkify.debug_check(holds, message)
    elif not holds:
        raise ValueError(message)


def _both(op: str, name: str, pair: Pair, *shapes: tuple[int | None, ...]) -> list[jax.Array]:
    """The two arrays, which have these shapes. None is any size."""
    arrays = [pair[0], pair[0] if pair[1] is None else pair[1]]
    for side, array, shape in zip(("queries", "keys"), arrays, shapes, strict=True):
        if array.ndim != len(shape) or any(
            size not in (None, own) for size, own in zip(shape, array.shape, strict=True)
        ):
            wanted = ", ".join("segments" if size is None else str(size) for size in shape)
            raise ValueError(f"{op}: {name} of the {side} has shape {list(array.shape)}. Pass one of [{wanted}].")
    return arrays


def _segment_ids(
    op: str, given: SequenceDescriptor, ids: Pair, batch: int, lengths: tuple[int, int]
) -> list[jax.Array]:
    shapes = [(batch, length) for length in lengths]
    both = _both(op, "segment_ids", ids, *shapes)
    if given.segment_pos is not None:
        for own, positions in zip(both, _both(op, "segment_pos", given.segment_pos, *shapes), strict=True):
            continues = (own[:, 1:] == own[:, :-1]) & (own[:, 1:] != 0)
            require(
                (~continues | (jnp.diff(positions) == 1)).all(),
                f"{op}: segment_pos does not rise by 1 within a segment. Pass the tokens in order.",
            )
    return both


def _spans(members: jax.Array) -> Segments:
    """From booleans of [batch, segments, length]."""
    return Segments(members.argmax(-1).astype(jnp.int32), members.sum(-1, dtype=jnp.int32))


def _segments_by_id(op: str, queries: jax.Array, keys: jax.Array | None, most: int) -> list[Segments]:
    is_real = queries != 0
    runs = jnp.cumsum(is_real & (queries != jnp.pad(queries, ((0, 0), (1, 0)))[:, :-1]), axis=1)
    require(
        (runs <= most).all(),
        f"{op}: max_segments_per_seq is {most}, but segment_ids has more segments in a row. Raise it.",
    )
    own = _spans(is_real[:, None] & (runs[:, None] == jnp.arange(1, most + 1)[:, None]))
    if keys is None:
        return [own, own]
    ids = jnp.take_along_axis(queries, own.offsets, axis=1)
    return [own, _spans((keys[:, None] == ids[..., None]) & (own.lengths > 0)[..., None])]


def _segments_by_length(op: str, given: SequenceDescriptor, seqlens: Pair, batch: int) -> list[Segments]:
    count = seqlens[0].shape[-1] if seqlens[0].ndim == 2 else None
    lengths = [each.clip(0) for each in _both(op, "seqlens", seqlens, (batch, count), (batch, count))]
    if given.seq_offsets is None:
        return [Segments(jax.lax.cumsum(each, 1) - each, each) for each in lengths]
    count = lengths[0].shape[1]
    columns = count if given.seq_offsets[0].shape[1:] == (count,) else count + 1
    offsets = [each[:, :count] for each in _both(op, "seq_offsets", given.seq_offsets, *[(batch, columns)] * 2)]
    return [Segments(first, jnp.where(first < 0, 0, own)) for first, own in zip(offsets, lengths, strict=True)]


def extents_of(call: Operands, segments: Segments, length: int) -> _specs.Extents:
    """The rows of the batch are one row to the kernels. An empty segment starts where the next one does."""
    offsets, lengths = segments
    offsets = jax.lax.cummin(jnp.where(lengths > 0, offsets.clip(0, length), length), axis=1, reverse=True)
    starts = (offsets + length * jnp.arange(len(offsets), dtype=jnp.int32)[:, None]).ravel()
    return _specs.Extents(
        lengths=call.add("seqlens", jnp.minimum(lengths, length - offsets).ravel()),
        starts=call.add("seq_offsets", jnp.append(starts, jnp.int32(length * len(offsets)))),
        longest=length,
    )


def packed_segments(
    op: str, given: Any, batch: int, lengths: tuple[int, int], most_segments: int
) -> tuple[list[Segments], bool]:
    """Those of the queries and of the keys, and whether the descriptor makes them the same."""
    if isinstance(given, SequenceDescriptor) and given.segment_ids is not None:
        queries, keys = _segment_ids(op, given, given.segment_ids, batch, lengths)
        is_self = given.segment_ids[1] is None
        sides = _segments_by_id(op, queries, None if is_self else keys, most_segments)
    elif isinstance(given, SequenceDescriptor) and given.seqlens is not None:
        sides = _segments_by_length(op, given, given.seqlens, batch)
        is_self = all(pair is None or pair[1] is None for pair in (given.seqlens, given.seq_offsets))
    else:
        raise ValueError(
            f"{op}: {_NAME} is {_arguments.show(given)}, but the layout is packed. Pass a SequenceDescriptor."
        )
    return sides, is_self


def describe_packed(
    call: Operands, given: Any, batch: int, lengths: tuple[int, int], most_segments: int
) -> tuple[_specs.Extents, _specs.Extents]:
    """The extents of queries and keys whose batch and length are merged into one axis of tokens."""
    sides, is_self = packed_segments(call.op, given, batch, lengths, most_segments)
    first = extents_of(call, sides[0], lengths[0])
    return first, first if is_self and lengths[0] == lengths[1] else extents_of(call, sides[1], lengths[1])


def padded_segments(
    op: str, given: SequenceDescriptor | None, batch: int, lengths: tuple[int, int]
) -> tuple[list[Segments], bool]:
    """Like `packed_segments`, with one sequence in each row."""
    if given is None:
        whole = [jnp.full((batch, 1), length, jnp.int32) for length in lengths]
        return [Segments(jnp.zeros_like(each), each) for each in whole], lengths[0] == lengths[1]
    if given.segment_ids is not None:
        both = _segment_ids(op, given, given.segment_ids, batch, lengths)
        return [_segments_by_id(op, ids, None, 1)[0] for ids in both], given.segment_ids[1] is None
    seqlens = _padded_lengths(op, given, batch)
    sides = [Segments(jnp.zeros((batch, 1), jnp.int32), each.clip(0)[:, None]) for each in seqlens]
    return sides, seqlens[0] is seqlens[1]


def _padded_lengths(op: str, given: SequenceDescriptor, batch: int) -> list[jax.Array]:
    if given.seqlens is None or given.seq_offsets is not None:
        raise ValueError(f"{op}: {_NAME} has offsets or nothing, but the layout is not packed. Use from_seqlens.")
    return _both(op, "seqlens", given.seqlens, (batch,), (batch,))


def _has_one_segment(ids: jax.Array) -> jax.Array:
    return ((ids == 0) | (ids == ids.max(1, keepdims=True, initial=0))).all(1)


def unless_packed(y: jax.Array, given: Any, batch_axis: int = 0) -> jax.Array:
    """For a pass that took one sequence a row, and could not raise: NaN in the rows that have several."""
    if isinstance(given, SequenceDescriptor):
        for ids in jax.tree.leaves(given.segment_ids):
            others = [axis for axis in range(y.ndim) if axis != batch_axis]
            y = jnp.where(jnp.expand_dims(_has_one_segment(_mesh.whole(ids)), others), y, jnp.nan)
    return y


def describe_padded(
    call: Operands, given: Any, batch: int, lengths: tuple[int, int]
) -> tuple[_specs.Extents, _specs.Extents]:
    """The extents of queries and keys that have one sequence in each row. `given` may also be a mask."""
    op = call.op
    if not isinstance(given, SequenceDescriptor):
        field, is_self = "padding", False
        mask, whole = as_array(op, _NAME, given), (batch, 1, *lengths)
        if mask.ndim != 4 or any(size not in (1, wanted) for size, wanted in zip(mask.shape, whole, strict=True)):
            raise ValueError(
                f"{op}: {_NAME} is {_arguments.show(mask)}. Pass a SequenceDescriptor, or a mask that broadcasts to "
                f"{list(whole)}."
            )
        arrays = [jnp.broadcast_to(mask, whole).all(axis)[:, None] for axis in (3, 2)]
    elif given.segment_ids is not None:
        field, is_self = "padding", given.segment_ids[1] is None
        both = _segment_ids(op, given, given.segment_ids, batch, lengths)
        for ids in both:
            require(
                _has_one_segment(ids).all(),
                f"{op}: segment_ids has several segments in a row, but the layout is not packed. Pass a THD one.",
            )
        arrays = [(ids == 0)[:, None, None] for ids in both]
    else:
        field, arrays = "lengths", _padded_lengths(op, given, batch)
        is_self = arrays[0] is arrays[1]
    first = _specs.Extents(**{field: call.add(_NAME, arrays[0])})
    return first, first if is_self else _specs.Extents(**{field: call.add(_NAME, arrays[1])})
