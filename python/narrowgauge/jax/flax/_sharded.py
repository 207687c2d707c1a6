"""Lays blocks out on a mesh. _passes.py then runs each device's share of them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType

from narrowgauge.jax import _cuts, _mesh, sharding
from narrowgauge.jax._cuts import Cut
from narrowgauge.jax._mesh import Mesh, MeshAxes, Placed, Split, axes_in, only, without
from narrowgauge.jax.attention._context import Context
from narrowgauge.jax.attention._placement import placed_scores, placed_sequences
from narrowgauge.jax.flax._attention_stage import Attention
from narrowgauge.jax.flax._cache import Cache
from narrowgauge.jax.flax._stages import Block, Outputs, Product, Weights


def run(mesh: Mesh, x: jax.Array, blocks: Sequence[Block], on_a_device: Callable[..., Outputs]) -> Outputs:
    """`on_a_device(x, blocks)` gets a device's share, and blocks that have their cuts."""
    first = blocks[0]
    axes = first.input_axes or (first.products[0].input_axes if first.products else None)
    tokens = _cuts.tokens_of(mesh, x, axes, first.sequence_first)
    tensor = [_tensor_split(mesh, block, tokens) for block in blocks]
    if attentions := [block.middle for block in blocks if isinstance(block.middle, Attention)]:
        # Attention needs whole sequences, unless a cut gathers them or their keys go round a ring.
        time = _time(attentions[0])
        kept = set(tokens[time]).intersection(
            *[rows for block, (_, rows) in zip(blocks, tensor, strict=True) if isinstance(block.middle, Attention)]
        )
        context = _context_axes(mesh, tokens[time]) if all(each.can_share_sequences for each in attentions) else ()
        split = list(without(tokens, context))
        split[time] = context + only(tokens, kept)[time]
        tokens = mesh.fit(x.shape[:-1], tuple(split))
    tokens = Cut.of(tokens, axes_in(tensor[0][0]), (), tokens).tokens
    laid_out = [_lay_out(mesh, block, x.shape, tokens, *split) for block, split in zip(blocks, tensor, strict=True)]
    cuts: list[Any] = [block.cut for block in laid_out]

    results = [cuts[-1].results + (() if blocks[-1].middle else tensor[-1][0])]
    if first.return_norm_output:
        results.append(cuts[0].tokens)
    cache = first.middle.cache if isinstance(first.middle, Attention) else None
    if cache:
        results += [_of_cache(cache, tokens, cuts[0].columns)] * 2

    def own_share(x: jax.Array, blocks: Sequence[Block]) -> list[jax.Array]:
        kept: list[jax.Array] = []
        y, normed = on_a_device(x, [_localize(block, kept.extend) for block in blocks])
        return [y, *([] if normed is None else [normed]), *kept]

    found = mesh.run(own_share, (Placed(x, (*cuts[0].tokens, () if first.middle else cuts[0].rows)), laid_out), results)
    if cache:
        cache.store(found)
    return found[0], found[1] if first.return_norm_output else None


def _time(attention: Attention) -> int:
    return 0 if attention.scores.sequence_first else 1


def _context_axes(mesh: Mesh, typed: MeshAxes) -> MeshAxes:
    """An explicit axis counts only if the input's type has the sequence on it."""
    named = sharding._as_axes(sharding.global_mesh_resource().cp_resource)
    return tuple(axis for axis in named if axis in typed or axis not in mesh.axes(AxisType.Explicit))


def _of_cache(cache: Cache, tokens: Split, heads: MeshAxes) -> Split:
    return ((), tokens[1], heads) if cache.sequence_first else (tokens[0], (), heads)


def _stored(mesh: Mesh, weights: Weights) -> Split:
    """Flax takes logical axes that are too few as those of the leading axes."""
    axes = weights.kernel_axes
    return mesh.split(weights.kernel, (*axes, *[None] * (weights.kernel.ndim - len(axes))) if axes else None)


def _tensor_split(mesh: Mesh, block: Block, tokens: Split) -> tuple[Split, MeshAxes]:
    """How the first product's features are shared out, and the last one's inputs."""
    if not block.products:
        return (), ()
    weights, data = block.products[0].parts[0], _cuts.data_axes(tokens)
    rows, *features = without(_stored(mesh, weights), data)
    if block.middle is None:
        if weights.adapter:
            features[:-1] = [()] * (len(features) - 1)
        return tuple(features), () if block.norm or block.return_norm_output else rows
    size = block.middle.scores.heads.keys if isinstance(block.middle, Attention) else weights.kernel.shape[-1]
    named = mesh.named([size], (block.products[-1].input_axes or [None])[-1:])
    (shared,) = mesh.fit([size], (features[-1] or without(named, data)[0],))
    return (*[()] * (len(features) - 1), shared), shared


def _lay_out(mesh: Mesh, block: Block, shape: Sequence[int], tokens: Split, features: Split, rows: MeshAxes) -> Block:
    columns, wanted = axes_in(features), tokens
    if block.middle is None:  # A product alone is not told how its result should lie.
        wanted = _mesh.usual_tokens(len(shape), block.sequence_first)[:-1]
    cut = Cut.of(tokens, columns, rows, wanted).fitted(mesh, shape)

    def placed(weights: Weights, inputs: MeshAxes, outputs: Split) -> Weights:
        outputs = (*[()] * (weights.kernel.ndim - 1 - len(outputs)), *outputs)
        adapter: Any = weights.adapter
        if adapter:
            adapter = adapter._replace(
                down=Placed(adapter.down, (inputs,)), up=Placed(adapter.up, ((), (), outputs[-1]))
            )
        bias: Any = None if weights.bias is None else Placed(weights.bias, outputs)
        kernel = cut.kernel(weights.kernel, _stored(mesh, weights), (inputs, *outputs))
        return Weights(kernel, bias, adapter, None)

    def product(index: int, given: Product) -> Product:
        split = rows, features
        if block.middle:
            split = (rows, ()) if index == len(block.products) - 1 else ((), (columns,))
        return Product(tuple(placed(part, *split) for part in given.parts), given.quantizer_set, None)

    middle = block.middle
    inner = (*cut.inner, columns)
    return block._replace(
        products=tuple(map(product, range(len(block.products)), block.products)),
        input_axes=None,
        middle=_placed_attention(mesh, middle, cut) if isinstance(middle, Attention) else middle,
        inner_dropout=block.inner_dropout and block.inner_dropout._replace(split=inner),
        dropout=block.dropout and block.dropout._replace(split=cut.results),
        cut=cut,
    )


def _placed_attention(mesh: Mesh, attention: Attention, cut: Cut) -> Attention:
    scores, rotation, cache = attention.scores, attention.rotation, attention.cache
    time, batch, heads = cut.inner[_time(attention)], cut.inner[1 - _time(attention)], cut.columns
    count, sequences = mesh.size(heads), attention.batch // mesh.size(batch)

    def placed(array: Any, split: Split) -> Any:
        return None if array is None else Placed(array, split)

    arrays: dict[str, Any] = {
        name: placed_scores(getattr(scores, name), batch, heads) for name in ("hidden", "bias", "softmax_offset")
    }
    if cache:
        held = (placed(each, _of_cache(cache, cut.inner, heads)) for each in cache.held)
        cache = cache._replace(held=tuple(held), batch=sequences)
    return attention._replace(
        scores=scores._replace(
            heads=scores.heads._replace(queries=scores.heads.queries // count, keys=scores.heads.keys // count),
            sequences=placed_sequences(scores.sequences, batch, time),
            dropout=scores.dropout and scores.dropout._replace(split=(batch, heads)),
            **arrays,
        ),
        batch=sequences,
        encoded=placed(attention.encoded, cut.inner),
        rotation=rotation and rotation._replace(starts=placed(rotation.starts, (batch,))),
        cache=cache,
        context=Context(time[0], True, None, None) if time else None,
    )


def _localize(block: Block, keep: Callable[[Sequence[jax.Array]], None]) -> Block:
    cut, middle = block.cut, block.middle
    if isinstance(middle, Attention) and middle.cache:
        middle = middle._replace(cache=middle.cache._replace(keep=keep))
    products = (each._replace(quantizer_set=cut.quantizers(each.quantizer_set)) for each in block.products if cut)
    return block._replace(products=tuple(products), middle=middle)
