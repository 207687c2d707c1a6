"""Attention on a mesh: its batch and its heads are shared out, and under context parallelism its sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from narrowgauge import _arguments
from narrowgauge.jax import _mesh, sharding
from narrowgauge.jax._mesh import Mesh, Placed, without
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.attention._balancing import ReorderStrategy
from narrowgauge.jax.attention._context import Context
from narrowgauge.jax.attention._options import CPStrategy, chosen
from narrowgauge.jax.attention._placement import placed_scores, placed_sequences
from narrowgauge.jax.quantize import AttentionQuantizerSet


class Arrays(NamedTuple):
    """Those that `fused_attn` is given."""

    qkv: Sequence[jax.Array]
    sequences: Any
    bias: jax.Array | None
    mask: jax.Array | None
    softmax_offset: jax.Array | None  # [heads]
    seed: jax.Array | None  # If anything is dropped.
    quantizer_set: AttentionQuantizerSet | None


def checked_context(
    op: str, arrays: Arrays, is_packed: bool, axis: Any, strategy: Any, is_balanced: bool, stripe_size: Any
) -> Context | None:
    """None unless several devices share the sequences."""
    is_ring = chosen(op, "context_parallel_strategy", strategy, CPStrategy) is CPStrategy.RING
    if stripe_size is not None:
        stripe_size = _arguments.count(op, "stripe_size", stripe_size, least=1)
        if axis and not is_balanced:
            raise ValueError(
                f"{op}: stripe_size is {stripe_size}, but context_parallel_causal_load_balanced is False. Set that, or "
                "pass None."
            )
    mesh = _mesh.current(arrays) if axis else None
    if not axis or (mesh is None and not is_balanced):
        return None
    if mesh is None or axis not in mesh.shape:
        found = "there is no mesh" if mesh is None else f"the mesh has {list(mesh.axis_names)}"
        raise ValueError(
            f"{op}: context_parallel_axis is {axis!r}, but {found}. Run under jax.set_mesh, with that axis."
        )
    if mesh.shape[axis] == 1:
        return None
    if mesh.manual_axes and axis not in mesh.manual_axes:
        raise NotImplementedError(
            f"{op}: context_parallel_axis is {axis!r}, but the enclosing shard_map is over {list(mesh.manual_axes)}. "
            "Add it to that one's axis_names."
        )
    _check_given(op, arrays, is_packed, mesh.shape[axis] if axis in mesh.manual_axes else 1)
    is_striped = is_packed or stripe_size is not None
    balancing = ReorderStrategy.Striped if is_striped else ReorderStrategy.DualChunkSwap
    unit = 1 if not is_balanced else (stripe_size or 1) if is_striped else 2
    unit *= 1 if axis in mesh.manual_axes else mesh.shape[axis]
    for index, array in enumerate(arrays.qkv):
        if array.shape[1] % unit or not array.shape[1]:
            raise ValueError(
                f"{op}: qkv[{index}] has length {array.shape[1]}, which cannot be dealt out to {mesh.shape[axis]} "
                f"devices in this order. Pad it to a positive multiple of {unit}."
            )
    return Context(axis, is_ring, balancing if is_balanced else None, stripe_size)


def _check_given(op: str, arrays: Arrays, is_packed: bool, shares: int) -> None:
    """All keys are so many `shares` like that of `arrays`."""
    if arrays.quantizer_set is not None:
        raise NotImplementedError(
            f"{op}: quantizer_set is given, but context parallelism has no FP8 attention. Leave it out."
        )
    if hasattr(arrays.sequences, "ndim"):
        raise NotImplementedError(
            f"{op}: sequence_descriptor is {_arguments.show(arrays.sequences)}, but context parallelism takes no mask "
            "array there. Describe padding with a SequenceDescriptor."
        )
    query, key = arrays.qkv[0], arrays.qkv[-1]
    scores = [len(query), query.shape[-2], query.shape[1], shares * key.shape[1]]
    for name, given in (("bias", arrays.bias), ("mask", arrays.mask)):
        if given is None:
            continue
        if is_packed:
            raise NotImplementedError(
                f"{op}: {name} is {_arguments.show(given)}, but the layout is packed and context_parallel_axis is "
                "set. Use a layout that is not packed."
            )
        shape = as_array(op, name, given).shape
        if len(shape) > 4 or any(
            size not in (1, whole) for size, whole in zip(shape[::-1], scores[::-1], strict=False)
        ):
            raise ValueError(
                f"{op}: {name} has shape {list(shape)}. Pass one that broadcasts to {scores}: [batch, heads, queries, "
                "all keys]."
            )


def run(mesh: Mesh, arrays: Arrays, context: Context | None, attend: Callable[[Arrays], jax.Array]) -> jax.Array:
    query, key = arrays.qkv[0], arrays.qkv[-1]
    usual = _mesh.usual_tokens(query.ndim, channels=(*[None] * (query.ndim - 3), sharding.HEAD_AXES, None))
    time = mesh.fit(query.shape[1:2], ((context.axis,) if context else (),))[0]
    split = without(mesh.split(query, None, usual), time)
    # One head of keys serves every device. Otherwise a device has whole groups.
    is_shared = key.shape[-2] == 1
    batch, heads = mesh.fit((len(query), (query if is_shared else key).shape[-2]), (split[0], split[-2]))

    def placed(array: jax.Array) -> Any:
        return Placed(array, (batch, time, *[()] * (array.ndim - 4), () if array.shape[-2] == 1 else heads))

    def on_a_device(own: Arrays) -> list[jax.Array]:
        if own.seed is not None:
            own = own._replace(seed=_mesh.own_key(own.seed, batch + heads))
        return [attend(own)]

    offset: Any = None if arrays.softmax_offset is None else Placed(arrays.softmax_offset, (heads,))
    given = arrays._replace(
        qkv=list(map(placed, arrays.qkv)),
        sequences=placed_sequences(arrays.sequences, batch, time),
        bias=placed_scores(arrays.bias, batch, heads, time),
        mask=placed_scores(arrays.mask, batch, heads, time),
        softmax_offset=offset,
    )
    return mesh.run(on_a_device, [given], [(batch, time, heads)])[0]
